"""Keras 3 models as sources, against the weights that Keras loads."""

import json
import pickle
import shutil
import warnings
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, flip_bit, run_python

SOURCES = ("model.keras", "model.weights.h5", "folder", "shards/model.weights.json", "shards", "deflated.keras")
NAMES = ["layers/dense/vars/0", "layers/dense/vars/1", "layers/dense_1/vars/0", "layers/dense_1/vars/1"]

# Keras chooses its back end once, as it is imported, and writes its settings to a home of its own.
_MAKE = """
    import os, pickle, sys, keras
    os.chdir(sys.argv[1])
    start = {"kernel_initializer": "normal", "bias_initializer": "normal"}
    layers = [keras.layers.Dense(40, dtype="bfloat16", **start), keras.layers.Dense(30, **start)]
    model = keras.Sequential([keras.Input((50,)), *layers])
    model.save("model.keras")
    model.save("folder", zipped=False)
    model.save_weights("model.weights.h5")
    os.mkdir("shards")
    model.save_weights("shards/model.weights.json", max_shard_size=4850 / 2**30)
    with open("expected", "wb") as file:
        pickle.dump(keras.saving.load_model("model.keras").get_weights(), file)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    run_python(_MAKE, folder, env={"KERAS_BACKEND": "numpy", "KERAS_HOME": str(folder / "home")})
    with (
        zipfile.ZipFile(folder / "model.keras") as stored,
        zipfile.ZipFile(folder / "deflated.keras", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    return folder


@pytest.fixture(scope="module")
def expected(saved):
    return dict(zip(NAMES, pickle.loads((saved / "expected").read_bytes()), strict=True))


def flat(source):
    with tc.open(source) as checkpoint:
        return dict(checkpoint.stream())


@pytest.mark.parametrize("name", SOURCES)
def test_the_weights_are_those_of_keras(saved, expected, tmp_path, name):
    assert expected[NAMES[0]].dtype == ml_dtypes.bfloat16
    tc.convert(saved / name, tmp_path / "x.tsckpt")
    for source in (saved / name, tmp_path / "x.tsckpt", pickle.loads(pickle.dumps(tc.open(saved / name)))):
        assert_same(dict(sorted(flat(source).items())), expected)
    assert_same(tc.open(saved / name)[NAMES[0]][3:9, ::-2], expected[NAMES[0]][3:9, ::-2])


def test_the_config_is_kept_and_assets_are_named(saved, tmp_path):
    path = shutil.copy(saved / "model.keras", tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/vocabulary.txt", "a")
    with pytest.warns(tc.CheckpointWarning, match="leaves out 'assets/vocabulary.txt'"):
        tc.convert(path, tmp_path / "x.tsckpt")
    assert json.loads(tc.open(tmp_path / "x.tsckpt").metadata["keras.config"])["class_name"] == "Sequential"


def test_only_opaque_bytes_are_taken_for_bfloat16(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("w", data=np.arange(3, dtype="u2")).attrs["dtype"] = "bfloat16"
    assert_same(tc.load(tmp_path / "x.h5"), {"w": np.arange(3, dtype="u2")})


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_cut_file(saved, name):
    data = (saved / name).read_bytes()
    for length in (*range(100, len(data), 997), len(data) - 1):
        with pytest.raises(tc.CorruptError, match="is cut short"):
            tc.load(data[:length])


def test_a_flipped_bit_in_an_archive_never_gives_other_values(saved, expected, tmp_path):
    path, refused = shutil.copy(saved / "model.keras", tmp_path), 0
    for offset in range(0, (saved / "model.keras").stat().st_size, 211):
        flip_bit(path, offset)
        try:
            with warnings.catch_warnings(action="error"):
                assert_same(flat(path), expected)
        except tc.CheckpointError:
            refused += 1
        flip_bit(path, offset)
    assert refused > 100


def test_shards_that_are_missing_or_mixed_up(saved, tmp_path):
    first, second, *_ = sorted(shutil.copytree(saved / "shards", tmp_path / "x").glob("*.h5"))
    first.unlink()
    with pytest.raises(tc.CorruptError, match="lacks 'model_00000.weights.h5'"):
        tc.open(tmp_path / "x")
    shutil.copy(second, first)
    with pytest.raises(tc.CorruptError, match="its index puts"):
        tc.open(tmp_path / "x")
