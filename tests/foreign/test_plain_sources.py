"""Zarr groups and HDF5 files that we did not write, as sources."""

import os
import pickle
import shutil
from pathlib import Path

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import zarr

import tensorstore_ckpt as tc
from support import assert_same, random_bits, run_python, weights

STATE = {
    "big": random_bits("f4", (700, 900)),
    "empty": np.ones((0, 3), "i2"),
    "model": {"flags": np.arange(9) > 4, "roots": weights((5, 6)).astype("c8")},
    "scalar": np.array(2.5),
}


def _fill(group, state, create):
    for key, value in state.items():
        _fill(group.create_group(key), value, create) if isinstance(value, dict) else create(group, key, value)


def _zarr_array(group, key, array):
    group.create_array(key, data=array, chunks=tuple(max(1, min(50, length)) for length in array.shape))


def _hdf5_dataset(group, key, array):
    filters = {"chunks": (700, 7), **hdf5plugin.Zstd()} if key == "big" else {}
    group.create_dataset(key, data=array.byteswap().view(array.dtype.newbyteorder(">")), **filters)


@pytest.fixture(params=["zarr 2", "zarr 3", "zarr in zip", "hdf5", "hdf5 with user block"])
def plain(request, tmp_path):
    path = tmp_path / "plain"
    if "hdf5" in request.param:
        with h5py.File(path, "w", userblock_size=1024 if "user" in request.param else 0) as file:
            file.attrs["epochs"] = [1, 2]
            _fill(file, STATE, _hdf5_dataset)
        return path
    group = zarr.create_group(path, zarr_format=2 if "2" in request.param else 3, attributes={"epochs": [1, 2]})
    _fill(group, STATE, _zarr_array)
    return shutil.make_archive(path, "zip", path) if "zip" in request.param else path


def test_open_load_convert_and_base(plain, tmp_path):
    assert_same(tc.load(plain), STATE)
    with tc.open(plain) as checkpoint:
        assert (checkpoint.id, checkpoint.metadata) == (None, {"epochs": [1, 2]})
        assert_same(checkpoint["big"][[3, 650], ::-9], STATE["big"][[3, 650], ::-9])
        with pickle.loads(pickle.dumps(checkpoint)) as copy:
            assert_same(copy["model/roots"][1], STATE["model"]["roots"][1])
    assert tc.convert(plain, tmp_path / "ours").id == tc.open(tc.dumps(STATE)).id
    report = tc.save(STATE, tmp_path / "delta", base=plain)
    assert report.same_bytes == report.raw_bytes
    assert_same(tc.load(tmp_path / "delta"), STATE)
    assert (tc.verify(plain).ok, tc.verify(plain).checksums) == (True, False)


def test_a_bare_zarr_array_and_our_own_type_attribute(tmp_path):
    array = weights(50, "bfloat16")
    zarr.create_array(tmp_path / "x", data=array.view("u2"), attributes={"tensorstore_ckpt": {"dtype": "bfloat16"}})
    assert_same(tc.load(tmp_path / "x"), array)


def test_a_zarr_array_with_a_pickle_codec_is_never_decoded(tmp_path):
    group = zarr.create_group(tmp_path / "x", zarr_format=2)
    group.create_array("w", shape=(3,), dtype="f4", compressors=numcodecs.Pickle())
    with pytest.warns(tc.CheckpointWarning, match="'w' .*as a pickle"):
        assert tc.load(tmp_path / "x") == {}
    with pytest.raises(tc.UnsupportedError, match="as a pickle"):
        tc.open(tmp_path / "x/w")


def test_a_damaged_plain_zarr_chunk(tmp_path):
    zarr.create_group(tmp_path / "x").create_array("w", data=weights(500))
    (tmp_path / "x/w/c/0").write_bytes(b"nonsense")
    with pytest.raises(tc.CorruptError, match="zarr-python cannot read it"):
        tc.load(tmp_path / "x")


def test_ours_is_never_taken_for_plain(tmp_path):
    tc.save(STATE, tmp_path / "x.zarr")
    with pytest.raises(tc.UsageError, match="is a part of the checkpoint.*prefix="):
        tc.open(tmp_path / "x.zarr/model")
    shutil.rmtree(tmp_path / "x.zarr/__tsckpt__")
    for source in (tmp_path / "x.zarr", shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x.zarr")):
        with pytest.raises(tc.CorruptError, match="manifest"):
            tc.open(source)


def test_hdf5_links_text_and_what_is_left_out(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = np.arange(3)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["a"] = weights(5)
        file["hard"], file["soft"], file["loop"] = file["a"], h5py.SoftLink("/a"), file["/"]
        file["names"] = np.array([b"x", b"y"])
        file["outside"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
        file["via"] = h5py.SoftLink("/outside/secret")
        file["records"] = np.zeros(2, "i4,f4")
    with pytest.warns(tc.CheckpointWarning, match="without 'loop'.*'outside'.*'records'.*'via'"):
        loaded = tc.load(tmp_path / "x.h5")
    assert_same(loaded, {"a": weights(5), "hard": weights(5), "names": [b"x", b"y"], "soft": weights(5)})
    assert loaded["a"] is loaded["hard"] is loaded["soft"]


def test_a_source_that_changes_while_it_is_open_is_never_misread(plain, tmp_path):
    with tc.open(plain) as checkpoint:
        assert_same(checkpoint["scalar"][...], STATE["scalar"])
        if os.path.isdir(plain):
            os.rename(plain, tmp_path / "elsewhere")
        else:
            Path(plain).write_bytes(bytes(os.path.getsize(plain) + 1))
        with pytest.raises(tc.ReplacedError):
            checkpoint["big"][0]
    with pytest.raises(tc.UsageError, match="is closed"):
        checkpoint["big"][0]


def test_forked_workers_share_a_source(plain):
    code = """
        import os, sys, tensorstore_ckpt as tc
        checkpoint = tc.open(sys.argv[1])
        expected = checkpoint["big"][:99].tobytes()
        child = os.fork()
        assert all(checkpoint["big"][:99].tobytes() == expected for _ in range(5))
        sys.exit(bool(child and os.waitpid(child, 0)[1]))
    """
    run_python(code, plain)


def test_a_foreign_file_is_not_converted_in_place_and_keeps_its_attributes(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("group/a", data=weights(5)).attrs["scale"] = 0.5
    with pytest.raises(tc.UsageError, match="in place"):
        tc.convert(tmp_path / "x.h5", tmp_path / "x.h5")
    tc.convert(tmp_path / "x.h5", tmp_path / "y.h5")
    assert tc.open(tmp_path / "y.h5").metadata == {"tensorstore_ckpt.attributes": {"group/a": {"scale": 0.5}}}


def test_a_safetensors_file_that_is_copied_over_while_it_is_open(tmp_path):
    safetensors.numpy.save_file({"a": weights(9)}, tmp_path / "x")
    with tc.open(tmp_path / "x") as checkpoint:
        (tmp_path / "x").write_bytes(safetensors.numpy.save({"a longer name": weights(9), "a": weights(9, seed=1)}))
        with pytest.raises(tc.ReplacedError):
            checkpoint["a"][...]
