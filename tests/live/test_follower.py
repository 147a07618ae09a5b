"""A follower's tensors are always one published version, bit for bit."""

import copy
import os
import shutil
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import ALL_TYPES, assert_same, damage_chunk, random_bits, weights
from support.live import blank, publish, publisher_of, state_at
from tensorstore_ckpt.codecs import sparse, sparse_numpy
from tensorstore_ckpt.live.folder import Listed
from tensorstore_ckpt.reading import update
from tensorstore_ckpt.storage.local import files as local_files
from tensorstore_ckpt.storage.remote import requests


@pytest.fixture
def publisher(tmp_path):
    with publisher_of(tmp_path, full_every=4, keep_last=6) as opened:
        yield opened


@pytest.fixture
def opened_by(monkeypatch):
    """The versions' files that a call opens."""

    def watch(call):
        names, original = [], local_files.LocalFile.__init__

        def noting(self, path, *rest, **more):
            names.append(os.path.basename(path).removesuffix(".tsckpt").replace("-0000000", " "))
            original(self, path, *rest, **more)

        with monkeypatch.context() as patch:
            patch.setattr(local_files.LocalFile, "__init__", noting)
            call()
        return sorted(set(names))

    return watch


def test_in_step_it_reads_each_delta_and_nothing_else(tmp_path, publisher, opened_by):
    live = blank()
    follower, addresses = tc.Follower(tmp_path, into=live), [values.ctypes.data for values in live.values()]
    assert (follower.update(), follower.version, follower.metadata) == (None, None, {})
    for version in range(1, 10):
        publish(publisher)
        assert opened_by(follower.update) == ["full 1" if version == 1 else f"delta {version}"]
        assert (follower.version, follower.metadata, follower.update()) == (version, {"step": 10 * version}, None)
        assert_same(live, state_at(version))
    assert [values.ctypes.data for values in live.values()] == addresses


def test_in_a_bucket_it_downloads_each_byte_of_a_delta_once(s3, monkeypatch):
    state, downloaded, get = {"w": weights(3_000_000)}, [], requests.get

    def counting(*arguments):
        downloaded.append(len((found := get(*arguments))[0]))
        return found

    live = {"w": np.zeros_like(state["w"])}
    follower = tc.Follower(f"{s3.url}/live", live)
    with tc.Publisher(f"{s3.url}/live", full_every=2) as publisher:
        for version in (1, 2, 3):
            state["w"][::17] *= 1.001
            publisher.publish(state)
            downloaded.clear()
            with monkeypatch.context() as patch:
                patch.setattr(requests, "get", counting)
                assert follower.update() == version
    size = s3.client().head_object(Bucket=s3.name, Key="live/delta-00000003.tsckpt")["ContentLength"]
    assert 200_000 < sum(downloaded) <= size
    assert_same(live, state)


def test_late_behind_and_far_behind(tmp_path, publisher, opened_by):
    live = blank()
    follower = tc.Follower(tmp_path, live)
    publish(publisher, 3)
    assert opened_by(follower.update) == ["delta 2", "delta 3", "full 1"]
    assert_same(live, state_at(3))
    publish(publisher, 3)
    assert opened_by(follower.update) == ["delta 4", "delta 5", "delta 6"]
    assert_same(live, state_at(6))
    publish(publisher, 20)
    assert follower.update() == 26
    assert_same(live, state_at(26))


def test_a_full_version_is_read_where_it_is_less_than_the_deltas(tmp_path, opened_by):
    live = {"w": np.zeros(50_000, "f4")}
    follower = tc.Follower(tmp_path, live)
    with tc.Publisher(tmp_path, full_every=3) as publisher:
        publisher.publish({"w": weights(50_000)})
        follower.update()
        for seed in (1, 2, 3):
            publisher.publish(state := {"w": weights(50_000) + 1e-4 * weights(50_000, seed=seed)})
    assert "full 4" in opened_by(follower.update)
    assert_same(live, state)


def test_it_does_not_read_the_chunks_that_it_has(tmp_path, publisher, bytes_read):
    publish(publisher)
    live = state_at(1)
    bytes_read.clear()
    assert tc.Follower(tmp_path, live).update() == 1
    assert sum(bytes_read) < 0.2 * (tmp_path / "full-00000001.tsckpt").stat().st_size


def test_a_damaged_delta_is_an_error_until_a_full_version_follows(tmp_path, publisher):
    live = blank()
    follower = tc.Follower(tmp_path, live)
    publish(publisher)
    follower.update()
    publish(publisher, 2)
    damage_chunk(tmp_path / "delta-00000003.tsckpt", "embed")
    with pytest.raises(tc.CorruptError, match="(?s)delta-00000003.*unchanged, at version 1"):
        follower.update(timeout=0.02)
    assert follower.version == 1
    assert_same(live, state_at(1))
    publish(publisher, 2)
    with pytest.warns(tc.CheckpointWarning, match="longer way.*delta-00000003"):
        assert follower.update() == 5
    assert_same(live, state_at(5))


def test_a_damaged_full_version_does_not_block_sound_deltas(tmp_path, publisher):
    publish(publisher, 5)
    damage_chunk(tmp_path / "full-00000005.tsckpt", "embed")
    follower = tc.Follower(tmp_path, live := blank())
    with pytest.warns(tc.CheckpointWarning, match="full-00000005"):
        assert follower.update() == 5
    assert_same(live, state_at(5))
    for kind in ("full", "delta"):
        os.truncate(tmp_path / f"{kind}-00000005.tsckpt", 99)
    assert follower.update() is None


def test_a_deleted_delta_is_passed_over(tmp_path, publisher):
    live = blank()
    follower = tc.Follower(tmp_path, live)
    publish(publisher)
    follower.update()
    publish(publisher, 5)
    (tmp_path / "delta-00000003.tsckpt").unlink()
    assert follower.update() == 6
    assert_same(live, state_at(6))


@pytest.mark.parametrize("name", ["frozen", "embed"])
@pytest.mark.parametrize("sliced", [False, True])
def test_tensors_that_are_not_as_it_left_them(tmp_path, publisher, name, sliced):
    index = np.s_[:, 5:20] if sliced else np.s_[:]
    live = {name: blank()[name][index].copy()}
    follower = tc.Follower(tmp_path, live, slices={name: index})
    publish(publisher)
    follower.update()
    live[name].view("u2")[-1, -1] ^= 1
    publish(publisher)
    with pytest.warns(tc.CheckpointWarning, match=f"'{name}' has been changed"):
        assert follower.update() == 2
    assert_same(live[name], state_at(2)[name][index])


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, 5:20]], ids=["whole", "slice"])
def test_a_write_between_fetch_and_update_is_mended_by_the_next_version(tmp_path, publisher, index):
    live = {"embed": blank()["embed"][index].copy()}
    follower = tc.Follower(tmp_path, live, slices={"embed": index})
    publish(publisher)
    follower.update()
    publish(publisher)
    follower.fetch()
    live["embed"][0] = 0
    follower.update()
    publish(publisher)
    with pytest.warns(tc.CheckpointWarning, match="has been changed"):
        follower.update()
    assert_same(live["embed"], state_at(3)["embed"][index])


def test_one_thread_fetches_while_another_updates(tmp_path, publisher, monkeypatch):
    live, list_now, stop = blank(), Listed.__init__, threading.Event()
    follower, fetcher = tc.Follower(tmp_path, live), ThreadPoolExecutor(1)

    def list_slowly(self, directory):
        list_now(self, directory)
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.03)

    def keep_fetching():
        while not stop.wait(0.001):
            follower.fetch()

    monkeypatch.setattr(Listed, "__init__", list_slowly)
    with fetcher:
        fetching = fetcher.submit(keep_fetching)
        try:
            for version in range(1, 12):
                publish(publisher)
                assert follower.update() == version
                assert_same(live, state_at(version))
        finally:
            stop.set()
    fetching.result()


def test_a_fetch_changes_nothing_and_the_update_after_it_reads_nothing(tmp_path, publisher, opened_by):
    live = blank()
    follower = tc.Follower(tmp_path, live)
    for version in (1, 3):
        before = copy.deepcopy(live)
        publish(publisher)
        assert follower.fetch() == version
        assert_same(live, before)
        publish(publisher)
        assert opened_by(follower.fetch) == []
        assert opened_by(follower.update) == []
        assert follower.version == version
        assert_same(live, state_at(version))


@pytest.mark.parametrize("replaced", [False, True])
def test_a_tensor_that_moves_between_fetch_and_update(tmp_path, replaced):
    trainer, worker = torch.nn.Linear(50, 40), torch.nn.Linear(50, 40)
    follower = tc.Follower(tmp_path, worker)
    with tc.Publisher(tmp_path) as publisher:
        for version in (1, 2):
            trainer.weight.data[0] += 1e-6
            publisher.publish(trainer)
            follower.fetch()
            if replaced:
                worker.weight = torch.nn.Parameter(worker.weight.data.clone())
            else:
                worker.weight.data = worker.weight.data.clone()
            assert follower.update() == version
            assert_same(worker.state_dict(), trainer.state_dict())


def test_up_to_holds_workers_at_one_version(tmp_path, publisher):
    live = blank()
    follower = tc.Follower(tmp_path, live)
    publish(publisher, 5)
    assert (follower.update(up_to=2), follower.update(None, up_to=2), follower.fetch()) == (2, None, 5)
    assert follower.update(up_to=4) == 4
    assert_same(live, state_at(4))
    publish(publisher, 15)
    with pytest.raises(tc.NotFoundError, match="no longer has version 5"):
        follower.update(timeout=None, up_to=5)


def test_it_waits_for_a_folder_that_does_not_exist_yet(tmp_path):
    def publish_one():
        with publisher_of(tmp_path / "later") as publisher:
            publish(publisher)

    follower, trainer = tc.Follower(tmp_path / "later", blank()), threading.Timer(0.05, publish_one)
    trainer.start()
    assert follower.update(timeout=None) == 1
    trainer.join()
    assert follower.update(timeout=0.02) is None


@pytest.mark.parametrize(("published", "count"), [(1, 1), (3, 3), (4, 3), (4, 4)])
def test_a_folder_that_was_emptied_and_published_into_again(tmp_path, published, count):
    live = blank()
    follower = tc.Follower(tmp_path / "live", live)
    with publisher_of(tmp_path / "live") as publisher:
        publish(publisher, 3)
    follower.update()
    shutil.rmtree(tmp_path / "live")
    with publisher_of(tmp_path / "live") as publisher:
        for version in range(published):
            publisher.publish(state_at(101 + version))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert follower.update(up_to=count) == count
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(live, state_at(100 + count))


@pytest.mark.parametrize("codec", [sparse.implementation, sparse_numpy], ids=["as built", "NumPy"])
@pytest.mark.parametrize("stride", [1, 3])
def test_every_type_and_odd_shape(tmp_path, monkeypatch, codec, stride):
    monkeypatch.setattr(sparse, "implementation", codec)
    state = {str(dtype): random_bits(dtype, (30, 40)).copy() for dtype in ALL_TYPES}
    state |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3)), "swapped": weights((30, 40)).astype(">f4")}
    live = {name: np.zeros_like(values, order="F" if stride > 1 else "C") for name, values in state.items()}
    follower = tc.Follower(tmp_path, live)
    with tc.Publisher(tmp_path, chunk_size=1000) as publisher:
        for version in range(1, 8):
            for dtype in ALL_TYPES:
                state[str(dtype)][version::9, ::7] = random_bits(dtype, (30, 40), version)[version::9, ::7]
            state["swapped"][version] += 1
            state["scalar"] += 1
            publisher.publish(state)
            if version % stride == 1 % stride:
                assert follower.update() == version
                assert {n: v.tobytes() for n, v in live.items()} == {n: v.tobytes() for n, v in state.items()}


@given(data=st.data())
@pytest.mark.slow
def test_any_slice_under_any_changes(tmp_path_factory, data):
    folder, shape = tmp_path_factory.mktemp("live"), data.draw(st.lists(st.integers(1, 24), min_size=1, max_size=3))
    index = tuple(slice(*sorted(data.draw(st.integers(0, n)) for _ in "ab")) for n in shape)
    rules = tc.Rule("*", chunks=[data.draw(st.integers(max(1, n // 3), n)) for n in shape])
    whole, random = random_bits("u2", shape).copy(), np.random.default_rng(0)
    live = np.zeros_like(whole[index], order=data.draw(st.sampled_from("CF")))
    follower = tc.Follower(folder, {"w": live}, slices={"w": index})
    with tc.Publisher(folder, rules=rules, full_every=32) as publisher:
        for share, follows in data.draw(st.lists(st.tuples(st.sampled_from([0, 0.02, 1]), st.booleans()), max_size=5)):
            moved = random.random(shape) < share
            whole[moved] += random.integers(1, 1 << 16, moved.sum(), "u2")
            version = publisher.publish({"w": whole})
            if follows:
                assert follower.update() == version
                assert live.tobytes() == whole[index].tobytes()


def test_a_slice_follows_with_no_full_version(tmp_path, publisher, opened_by):
    fused = np.zeros((150 + 64, 48), state_at(0)["embed"].dtype)
    slices = {"embed": np.s_[150:, 48:], "layer.weight": np.s_[:, -48:]}
    follower = tc.Follower(tmp_path, {"embed": fused[:150], "layer.weight": fused[150:]}, slices=slices)
    publish(publisher)
    follower.update()
    for first, count in ((2, 1), (3, 3)):
        publish(publisher, count)
        assert opened_by(follower.update) == [f"delta {first + n}" for n in range(count)]
        assert_same(fused, np.concatenate([state_at(follower.version)[n][at] for n, at in slices.items()]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_model_follows_its_trainer(tmp_path, dtype):
    trainer = torch.nn.Sequential(torch.nn.Embedding(90, 40), torch.nn.Linear(40, 90))
    trainer[1].weight = trainer[0].weight
    trainer.register_buffer("empty", torch.empty(0))
    worker, optimizer, loads = copy.deepcopy(trainer).to(dtype), torch.optim.AdamW(trainer.parameters()), []
    worker.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    follower = tc.Follower(tmp_path, torch.compile(worker, backend="eager"))
    with tc.Publisher(tmp_path, dtype) as publisher:
        for version in (1, 2, 3):
            trainer(torch.arange(20)).square().mean().backward()
            optimizer.step()
            # Untied on the way, as a user's own copies would be.
            publisher.publish({name: tensor.clone() for name, tensor in trainer.state_dict().items()})
            counter = worker[0].weight._version
            assert follower.update() == version == len(loads)
            assert worker[0].weight._version > counter
            assert_same(worker.state_dict(), copy.deepcopy(trainer).to(dtype).state_dict())


def _read_only(live):
    live["embed"].flags.writeable = False


@pytest.mark.parametrize(
    ("spoil", "slices", "message"),
    [
        (lambda live: live.update(embde=np.ones(3)), None, "has no 'embde'. Did you mean 'embed'"),
        (lambda live: live.update(frozen=np.zeros((50, 40))), None, "is float64, but bfloat16 is published"),
        (lambda live: live.update(frozen=live["frozen"][:5]), None, r"\(50, 40\) is published.*slices="),
        (lambda live: None, {"frozen": np.s_[:5]}, r"its slice has \(5, 40\)"),
        (lambda live: None, {"frozen": np.s_[::2]}, "with no step"),
        (lambda live: None, {"frozn": np.s_[:]}, "Did you mean 'frozen'"),
        (lambda live: live.update(step=jnp.array(1)), None, "JAX arrays cannot be changed"),
        (lambda live: live.update(frozen=live["embed"][:50, :40]), None, "overlap in memory"),
        (lambda live: live.clear(), None, "a state with tensors"),
        (_read_only, None, "read-only"),
    ],
)
def test_a_misfit_is_refused_with_nothing_changed(tmp_path, publisher, spoil, slices, message):
    publish(publisher)
    spoil(live := blank())
    before = {name: np.array(values) for name, values in live.items()}
    with pytest.raises(tc.CheckpointError, match=message):
        tc.Follower(tmp_path, live, slices=slices).update()
    assert_same({name: np.array(values) for name, values in live.items()}, before)


def test_copies_that_a_state_dict_makes_are_refused(tmp_path):
    model = torch.nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].double()))
    with pytest.raises(tc.UsageError, match="'weight' in place: state_dict"):
        tc.Follower(tmp_path, model)


def test_ctrl_c_in_the_pause_waits_for_its_end(tmp_path, publisher, monkeypatch):
    live, write, sent = blank(), update._write, []
    follower = tc.Follower(tmp_path, live, threads=1)
    publish(publisher)
    follower.update()
    publish(publisher)
    handled = threading.Event()

    def interrupt(*_):
        handled.set()
        raise KeyboardInterrupt

    def interrupted(*arguments):
        write(*arguments)
        if not sent:
            sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
            assert handled.wait(60)

    monkeypatch.setattr(update, "_write", interrupted)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            follower.update()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert follower.version == 2
    assert_same(live, state_at(2))


def test_a_write_that_fails_leaves_no_version_and_the_next_update_mends_it(tmp_path, publisher, monkeypatch):
    live, write, calls = blank(), update._write, []
    follower = tc.Follower(tmp_path, live)
    publish(publisher)
    follower.update()
    publish(publisher)

    def failing(*arguments):
        if calls:
            raise RuntimeError("the device is lost")
        calls.append(write(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(update, "_write", failing)
        with pytest.raises(RuntimeError, match="partly overwritten"):
            follower.update()
    assert (follower.version, follower.update()) == (None, 2)
    assert_same(live, state_at(2))
