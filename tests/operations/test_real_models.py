"""The main job, on real weights."""

import json
import os
import subprocess
import sys

import h5py
import hdf5plugin  # noqa: F401
import pytest
import safetensors.numpy
import zarr

import tensorstore_ckpt as tc
from support import DISTILBERT, ROOT, SMOLLM, assert_same, hub_weights


@pytest.mark.parametrize(
    ("repo", "embedding", "most"),
    [(SMOLLM, "model.embed_tokens.weight", 0.68), (DISTILBERT, "distilbert.embeddings.word_embeddings.weight", 0.84)],
)
def test_a_model_returns_bit_for_bit(container, path, bytes_read, repo, embedding, most):
    expected = safetensors.numpy.load_file(hub_weights(repo))
    report = tc.convert(f"hf://{repo}/model.safetensors", path)
    assert report.stored_bytes < most * report.raw_bytes
    loaded = tc.load(path)
    assert_same(sorted(loaded.items()), sorted(expected.items()))

    with tc.open(path) as checkpoint:
        bytes_read.clear()
        assert_same(checkpoint[embedding][12345], expected[embedding][12345])
        assert 0 < sum(bytes_read) < 2 << 20

    if container == "hdf5":
        with h5py.File(path) as file:
            for name, array in expected.items():
                assert_same(file[name][...].view(array.dtype), array)
        return
    with zarr.storage.ZipStore(path) if container == "file" else zarr.storage.LocalStore(path) as store:
        arrays = dict(zarr.open_group(store, mode="r").arrays())
        assert arrays.keys() == expected.keys()
        for name, array in arrays.items():
            assert_same(array[...].view(expected[name].dtype), expected[name])


def test_the_demo_offline(tmp_path, tsckpt):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, ROOT / "tools/demo.py", tmp_path], env=offline, text=True)
    assert ("made-up weights" in printed, printed.endswith("Both agree bit for bit.\n")) == (True, True)
    assert json.loads(tsckpt("info", tmp_path / "model.tsckpt", "--json"))["tensors"] == 9
