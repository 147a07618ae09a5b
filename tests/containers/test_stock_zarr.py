"""Zarr and ZIP tools that we did not write, on our files; and our reader on what they repack."""

import contextlib
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import CODECS, as_stored, assert_same, every_stock_type, random_bits, strategies, weights
from tensorstore_ckpt.containers import zip_records, zip_writer
from tensorstore_ckpt.format import layout


@pytest.fixture(params=[".tsckpt", ".zarr"])
def path(request, tmp_path):
    return tmp_path / f"checkpoint{request.param}"


@contextlib.contextmanager
def zarr_group(path, **options):
    with zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path) as store:
        yield zarr.open_group(store, mode="r", **options)


def read_with_tensorstore(path, name, index=...):
    store = f"file://{path}/" if path.is_dir() else {"driver": "zip", "base": f"file://{path}"}
    return tensorstore.open({"driver": "zarr3", "kvstore": store, "path": name}).result()[index].read().result()


@pytest.mark.parametrize("codec", CODECS)
def test_stock_readers_return_every_type(path, codec):
    state = every_stock_type()
    tc.save(state, path, codec=codec, chunk_size=1000, rules=[tc.Rule("columns", chunks=(16, 7))])
    with zarr_group(path) as group:
        arrays = {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}
        assert arrays.keys() == state.keys()
        assert arrays["types/bfloat16"].attrs["tensorstore_ckpt"] == {"dtype": "bfloat16"}
        for name, array in state.items():
            assert_same(np.asarray(arrays[name][...]), as_stored(array))
            assert_same(read_with_tensorstore(path, name), as_stored(array))


@given(names=st.lists(strategies.names, unique=True, max_size=8))
@pytest.mark.slow
def test_zarr_python_finds_an_array_for_any_name(path, names):
    tc.save({name: np.array([place]) for place, name in enumerate(names)}, path)
    with zarr_group(path) as group:
        arrays = {name: node[0] for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}
    assert sorted(arrays.values()) == list(range(len(names)))
    assert len({name.lower() for name in arrays}) == len(names)


def test_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_SHARD_CHUNKS", 4)
    state, path = {"x": weights((45, 70))}, tmp_path / "x.zarr"
    tc.save(state, path, rules=[tc.Rule("x", chunks=(20, 10))])
    assert len(list(path.glob("x/c.*"))) == 6
    assert_same(tc.load(path), state)
    assert_same(read_with_tensorstore(path, "x"), state["x"])
    assert_same(zarr.open_array(path / "x", mode="r")[...], state["x"])
    assert tc.verify(path).ok


@pytest.mark.parametrize("codec", ["auto", "none"])
def test_zip64(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(zip_records, "ZIP64_SIZE", 3000)
    state, path = {"a": weights((50, 70)), "b": weights(1000), "c": np.arange(3)}, tmp_path / "x.tsckpt"
    tc.save(state, path, codec=codec, chunk_size=5000)
    assert b"PK\x06\x06" in path.read_bytes()
    assert_same(tc.load(path, mmap=True), state)
    assert_same({name: read_with_tensorstore(path, name) for name in state}, state)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


@pytest.mark.slow
def test_more_entries_than_plain_zip_can_count(tmp_path):
    array = random_bits("u1", 66_000)
    tc.save({"x": array}, tmp_path / "x.tsckpt", chunk_size=1)
    with zipfile.ZipFile(tmp_path / "x.tsckpt") as archive:
        assert len(archive.namelist()) > 66_000
    assert_same(tc.open(tmp_path / "x.tsckpt")["x"][-300:], array[-300:])


def test_an_entry_that_tensorstore_would_misread_warns(monkeypatch):
    monkeypatch.setattr(zip_writer, "_LARGEST_PORTABLE_ENTRY", 1000)
    with pytest.warns(tc.CheckpointWarning, match="'x' is uncompressed and above 2 GiB.*directory"):
        tc.dumps({"x": weights(300)}, codec="none")


@pytest.mark.parametrize("codec", ["auto", "none"])
def test_unzipping_gives_a_valid_directory(tmp_path, codec):
    state = {"model": {"w": weights((300, 200))}}
    report = tc.save(state, tmp_path / "x.zip", codec=codec, chunk_size=50_000)
    shutil.unpack_archive(tmp_path / "x.zip", tmp_path / "out")
    assert_same(tc.load(tmp_path / "out"), state)
    assert_same(zarr.open_group(tmp_path / "out", mode="r")["model/w"][...], state["model"]["w"])
    assert (tc.open(tmp_path / "out").id, tc.verify(tmp_path / "out").ok) == (report.id, True)
    tc.save({"replaced": True}, tmp_path / "out")


@pytest.mark.parametrize("codec", ["auto", "none"])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["", "x.zarr/"])
@pytest.mark.slow
def test_a_directory_zipped_by_another_tool_opens(tmp_path, codec, method, folder):
    state = {"w": random_bits("f8", (1500, 900), most=3), "b": np.arange(5)}
    tc.save(state, tmp_path / "x.zarr", codec=codec)
    with zipfile.ZipFile(tmp_path / "x.zip", "w", method, compresslevel=1) as archive:
        for file in (tmp_path / "x.zarr").rglob("*"):
            archive.write(file, f"{folder}{file.relative_to(tmp_path / 'x.zarr')}")
    assert_same(tc.open(tmp_path / "x.zip")["w"][::-400], state["w"][::-400])
    assert_same(tc.load(tmp_path / "x.zip", mmap=True), state)
    assert tc.verify(tmp_path / "x.zip").ok


def test_a_tool_that_edits_the_archive_and_keeps_the_comment(tmp_path):
    state = {"w": weights(900)}
    tc.save(state, tmp_path / "x.tsckpt")
    with zipfile.ZipFile(tmp_path / "x.tsckpt", "a") as archive:
        archive.writestr("README", "hello")
        assert archive.comment.startswith(b"tsckpt1")
    assert_same(tc.load(tmp_path / "x.tsckpt"), state)


def test_stock_readers_cannot_find_a_tensor_that_needs_its_base(path):
    old = {"same": weights(900), "moved": weights(900, seed=1), "partly": weights(900, seed=2)}
    new = {
        "same": old["same"].copy(),
        "moved": old["moved"] + 1e-6,
        "partly": old["partly"].copy(),
        "new": np.arange(99),
    }
    new["partly"][:600] = 0
    tc.save(new, path, base=old, chunk_size=1200)
    with zarr_group(path) as group:
        assert (list(group), group["new"][5], read_with_tensorstore(path, "new")[5]) == (["new"], 5, 5)
        for name in old:
            with pytest.raises(FileNotFoundError):
                zarr.open_array(group.store, path=name, mode="r")
            with pytest.raises(ValueError, match="NOT_FOUND"):
                read_with_tensorstore(path, name)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux")
@pytest.mark.slow
def test_stock_readers_fetch_little_for_one_row_of_500_mb(path):
    block = weights((256, 1024))
    with tc.Writer(path) as writer:
        writer.add("small", block)
        writer.add("large", np.broadcast_to(block, (480, 256, 1024)))
    assert writer.report.stored_bytes > 400e6

    def with_zarr(name, index):
        with zarr_group(path) as group:
            return group[name][index]

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    for read in (with_zarr, lambda name, index: read_with_tensorstore(path, name, index)):
        read("small", 0)  # Imports count as reads too.
        before = bytes_read()
        assert_same(read("large", (333, 7)), block[7])
        assert 500_000 < bytes_read() - before < 3e6
    shutil.rmtree(path) if path.is_dir() else path.unlink()
