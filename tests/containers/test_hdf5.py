"""HDF5 tools on our files, and our reader on what they rewrite."""

import json
import re
import subprocess

import h5py
import hdf5plugin
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import CODECS, as_stored, assert_same, every_stock_type, program, run_python, weights

STATE = {"model": {"w": weights((60, 70)), "b": np.arange(3)}, "scalar": np.array(1.5), "empty": np.ones(0), "step": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.h5"


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.slow
def test_h5py_and_h5dump_return_every_type(path, codec, monkeypatch):
    state = every_stock_type()
    tc.save(state, path, codec=codec, chunk_size=1000, rules=[tc.Rule("columns", chunks=(16, 7))])
    with h5py.File(path) as file:
        assert json.loads(file["types/bfloat16"].attrs["tensorstore_ckpt"]) == {"dtype": "bfloat16"}
        for name, array in state.items():
            assert_same(file[name][...], as_stored(array))
    if codec not in ("gzip", "none"):
        monkeypatch.setenv("HDF5_PLUGIN_PATH", hdf5plugin.PLUGIN_PATH)
    for name, array in state.items():
        if array.size:
            command = [program("h5dump"), "-d", name, "-b", "FILE", "-o", path.with_suffix(".raw"), path]
            assert subprocess.run(command, capture_output=True, check=True).stderr == b""
            assert path.with_suffix(".raw").read_bytes() == array.tobytes(), name


def test_gzip_and_none_need_no_plugin_and_we_need_no_h5py(path):
    tc.save(STATE, path, rules=[tc.Rule("*w", codec="gzip")], codec="none")
    code = """
        import sys, tensorstore_ckpt as tc
        ours = tc.load(sys.argv[1])["model"]["w"]
        print("h5py" in sys.modules)
        import h5py
        print((h5py.File(sys.argv[1])["model/w"][...] == ours).all(), "hdf5plugin" in sys.modules)
    """
    assert run_python(code, path).split() == ["False", "True", "False"]


def test_a_tensor_that_needs_its_base_has_no_dataset(path):
    new = {"w": STATE["model"]["w"] + 1e-6, "same": STATE["model"]["w"].copy(), "fresh": np.arange(500)}
    tc.save(new, path, base={"w": STATE["model"]["w"], "same": STATE["model"]["w"]}, codec="gzip")
    with h5py.File(path) as file:
        assert list(file) == ["__tsckpt__", "fresh"]
        assert_same(file["fresh"][...], new["fresh"])
    dumped = subprocess.run([program("h5dump"), "-d", "w", path], capture_output=True, text=True)
    assert (dumped.returncode != 0, "DATA {" in dumped.stdout) == (True, False)


def _repacked(path, *options):
    subprocess.run([program("h5repack"), *options, path, path.with_stem("repacked")], check=True, capture_output=True)
    return path.with_stem("repacked")


@pytest.mark.parametrize("codec", CODECS)
def test_a_plain_repack_reads_rightly(path, codec, monkeypatch):
    monkeypatch.setenv("HDF5_PLUGIN_PATH", hdf5plugin.PLUGIN_PATH)
    tc.save(STATE, path, codec=codec, chunk_size=5000)
    assert_same(tc.load(_repacked(path), mmap=True), STATE)
    assert tc.verify(path.with_stem("repacked")).problems == ()


def test_a_repacked_delta_with_a_blob_in_pieces(path):
    old = weights(3_000_000)
    new = np.concatenate([old[:500_000], old[500_000:] + weights(2_500_000, seed=1) / 50])
    tc.save([new], path, base=[old])
    with h5py.File(path) as file:
        assert len(file["__tsckpt__/blobs/0"]) == 2
    for source in (path, _repacked(path)):
        assert_same(tc.load(source, base=[old]), [new])


@pytest.mark.parametrize("codec", ["auto", "gzip", "none"])
@pytest.mark.parametrize(
    "options", ["-f model/w:GZIP=1", "-f NONE", "-f model/w:SHUF", "-l CONTI", "-l model/w:CHUNK=9x9", "-l COMPA"]
)
def test_any_other_repack_reads_rightly_or_is_refused_with_the_remedy(path, codec, options, monkeypatch):
    monkeypatch.setenv("HDF5_PLUGIN_PATH", hdf5plugin.PLUGIN_PATH)
    tc.save(STATE, path, codec=codec, chunk_size=5000)
    repacked = _repacked(path, *options.split())
    try:
        found = tc.load(repacked, mmap=True)
    except tc.CorruptError as error:
        found = str(error)
    if isinstance(found, str):
        assert re.search("changed by another tool.*Use the original|fails its checksum. Restore it", found)
    else:
        assert_same(found, STATE)


def test_edits_by_h5py(path):
    tc.save(STATE, path)
    with h5py.File(path, "r+") as file:
        file.attrs["note"] = "harmless"
    assert_same(tc.load(path), STATE)
    with h5py.File(path, "r+") as file:
        file["model/b"][0] = 9
    with pytest.raises(tc.CorruptError, match="'model/b'"):
        tc.load(path)
    with h5py.File(path, "r+") as file:
        del file["__tsckpt__"]
    with pytest.raises(tc.CorruptError, match="its manifest.*is missing"):
        tc.open(path)


def test_a_cut_file(path):
    tc.save(STATE, path)
    data = path.read_bytes()
    for length in range(100, len(data) - 200, 997):
        with pytest.raises(tc.CorruptError, match="cut short"):
            tc.loads(data[:length])
