"""What every store must do. The bucket is a real MinIO."""

import contextlib
import errno

import pytest

import tensorstore_ckpt as tc
from tensorstore_ckpt.storage.addresses import resolve, store_for

DATA = bytes(range(256)) * 2000


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    path = resolve(tmp_path / "root" if request.param == "disk" else f"{request.getfixturevalue('s3').url}/root")
    store_for(path).make_folders(path)
    return path


@pytest.fixture
def store(root):
    return store_for(root)


@pytest.fixture
def at(store, root):
    return lambda key: store.join(root, *key.split("/"))


def stage_folder(store, path):
    def refuse(folder):
        raise tc.UnsupportedError("It is not ours.")

    return store.stage_folder(path, "0" * 32, refuse, ("claim", b"ours"))


def test_paths_keep_their_store(store, root, at):
    assert store.split(at("a/b")) == (at("a"), "b")
    assert {store_for(path) for path in (at("a"), store.split(at("a"))[0], store.real(root))} == {store}
    store.put(at("a/b"), b"")
    assert (store.same(at("a/b"), at("a/../a/b")), store.same(at("a/b"), at("a"))) == (True, False)


@pytest.mark.parametrize("data", [b"", b"x", DATA], ids=len)
def test_what_is_put_is_read(store, at, data):
    store.put(at("a/b"), data)
    assert (store.read(at("a/b")), store.read(at("a/b"), 7)) == (data, data[7:])
    with contextlib.closing(store.open(at("a/b"))) as file:
        assert (file.size, file.is_remote) == (len(data), store.is_remote)
        for start, stop in ((0, len(data)), (len(data) // 3, len(data) // 2)):
            assert file.read(start, stop - start).tobytes() == data[start:stop]
        with pytest.raises(tc.CorruptError, match="cut short"):
            file.read(len(data), 1)


def test_what_is_not_there(store, at):
    store.put(at("file"), b"x")
    for path in (at("none"), at("fil"), at("none/deeper")):
        assert (store.version(path), store.exists(path), store.is_folder(path)) == (None, False, False)
        assert (store.listing(path), store.names(path), store.walk(path)) == ({}, [], [])
        for read in (store.open, store.read):
            with pytest.raises(tc.NotFoundError, match="does not exist"):
                read(path)
        with pytest.raises(tc.ReplacedError):
            store.open_pooled(path, lambda: tc.ReplacedError("The caller's reason."))
        for delete in (store.delete, store.discard, store.delete_folder):
            delete(path)
    assert store.read(at("file")) == b"x"


def test_listing(store, root, at):
    for key in ("b", "a/x/y", "c d?#%20é"):
        store.put(at(key), b"123")
    assert [(name, found and found.size) for name, found in store.listing(root).items()] == [
        ("a", None),
        ("b", 3),
        ("c d?#%20é", 3),
    ]
    assert store.names(root) == list(store.listing(root))
    assert (store.listing(root)["b"], store.version(at("a"))) == (store.version(at("b")), None)
    assert sorted(name for name in store.walk(root) if not name.endswith("/")) == ["a/x/y", "b", "c d?#%20é"]
    assert [(store.exists(at(key)), store.is_folder(at(key))) for key in "ab"] == [(True, True), (True, False)]


def test_an_open_file_never_gives_bytes_of_its_replacement(store, at):
    store.put(at("a"), DATA)
    before = store.version(at("a"))
    with contextlib.closing(store.open(at("a"))) as file:
        store.put(at("a"), DATA[::-1])
        assert store.version(at("a")) != before
        with contextlib.suppress(tc.ReplacedError):
            assert file.read(0, 100).tobytes() == DATA[:100]
    with pytest.raises(tc.UsageError, match="closed"):
        file.read(0, 1)


def test_a_file_appears_whole_or_not_at_all(store, root, at):
    store.put(at("a"), b"old")
    with contextlib.suppress(KeyboardInterrupt), store.stage(at("a")).publishing() as staged:
        staged.create().write(DATA)
        raise KeyboardInterrupt
    assert (store.names(root), store.read(at("a"))) == (["a"], b"old")
    with store.stage(at("a")).publishing() as staged:
        staged.create(len(DATA)).write(DATA)
        assert store.read(at("a")) == b"old"
    assert (store.names(root), store.read(at("a"))) == (["a"], DATA)


def test_the_last_file_of_a_folder_appears_last(store, at):
    with stage_folder(store, at("f")).publishing() as staged:
        staged.create()
        for key in ("x/y/z", "x/w", "last"):
            staged.begin(key, len(key)).write(key.encode())
        assert not store.exists(at("f/last"))
    with contextlib.closing(store.open_folder(at("f"))) as folder:
        assert [folder.file(key).read(0, 3).tobytes() for key in ("x/y/z", "x/w", "last")] == [b"x/y", b"x/w", b"las"]
        assert folder.size() == 12 + len(b"ours") * store.exists(at("f/claim"))
        with pytest.raises(tc.CorruptError, match="'none' is missing"):
            folder.file("none").read(0, 1)


def test_a_folder_that_fails_or_is_refused_changes_nothing(store, root, at):
    store.put(at("other/a"), b"x")
    with contextlib.suppress(KeyboardInterrupt), stage_folder(store, at("f")).publishing() as staged:
        staged.create()
        for key in ("x/y", "z"):
            staged.begin(key, 1).write(b"x")
        raise KeyboardInterrupt
    with pytest.raises(tc.UnsupportedError), stage_folder(store, at("other")).publishing() as staged:
        staged.create()
    assert (store.names(root), store.names(at("other"))) == (["other"], ["a"])


def test_copy_and_delete(store, root, at):
    store.put(at("f/a"), DATA)
    store.copy(at("f/a"), at("b"))
    store.delete_folder(at("f"))
    assert store.read(at("f/a")) == DATA
    store.delete(at("f/a"))
    store.delete_folder(at("f"))
    assert (store.names(root), store.read(at("b"))) == (["b"], DATA)


@pytest.mark.parametrize("root", ["disk"], indirect=True)
def test_append_and_rename(store, root, at):
    assert (store.can_append, store.can_rename) == (True, True)
    store.put(at("a"), b"1\ntorn")
    for line in (b"2\n", b"3\n"):
        store.append_line(at("a"), line, flush=True)
    assert [store.rename(at("a"), at("b")) for _ in range(2)] == [True, False]
    assert (store.names(root), store.read(at("b"))) == (["b"], b"1\ntorn\n2\n3\n")


def test_a_folder_has_one_writer(store, root):
    def assert_busy(call):
        with pytest.raises(tc.StorageError) as raised:
            call()
        assert raised.value.errno == errno.EBUSY

    holder = store.lock(root, take_over=False)
    assert_busy(lambda: store.lock(root, take_over=False))
    if store.has_locks:
        assert_busy(lambda: store.lock(root, take_over=True))
    else:
        first, holder = holder, store.lock(root, take_over=True)
        assert_busy(first.check)
        first.release()
    holder.check()
    holder.release()
    store.lock(root, take_over=False).release()
