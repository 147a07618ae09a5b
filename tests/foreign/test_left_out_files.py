"""Converting a folder names all that the copy lacks."""

import os
import warnings

import huggingface_hub
import numpy as np
import pytest
import zarr

import tensorstore_ckpt as tc
from support import hub_weights, weights
from support.folders import carried
from tools.simulated_ranks import save

STATE = {"model": {"a": weights(900), "b": weights(90)}, "step": 7}


def named(source, target, **options):
    with pytest.warns(tc.CheckpointWarning, match="The copy leaves out") as caught:
        tc.convert(source, target, **options)
    (warning,) = [warning for warning in caught if warning.category is tc.CheckpointWarning]
    assert warning.filename == __file__
    return str(warning.message).removeprefix("The copy leaves out '").partition("' of ")[0].split("', '")


def test_what_only_lies_in_a_models_folder(tmp_path):
    _model_shards(folder := tmp_path / "model")
    (tmp_path / "secret").write_text("key")
    (folder / "notes.txt").symlink_to(tmp_path / "secret")
    (folder / "elsewhere").symlink_to(tmp_path)
    (folder / "dangling").symlink_to(tmp_path / "gone")
    os.mkfifo(folder / "pipe")
    for name in (".git/config", ".cache/huggingface/x", "checkpoint-5/optimizer.pt", "old.tsckpt", "a\\b", "kept.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    with pytest.raises(tc.CheckpointWarning):  # As an error, it comes in time.
        tc.convert(folder, target := tmp_path / "x.tsckpt")
    assert not target.exists()
    expected = [
        ".cache/",
        ".git/",
        "a\\\\b",
        "checkpoint-5/",
        "dangling",
        "elsewhere/",
        "notes.txt",
        "old.tsckpt",
        "pipe",
    ]
    assert named(folder, target) == expected
    tc.convert(target, tmp_path / "out", format="folder")
    assert [name for name in os.listdir(tmp_path / "out") if not name.startswith("model")] == ["kept.txt"]


def test_a_model_on_the_hub_and_its_download(tmp_path):
    repo, target = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "x.tsckpt"
    hub_weights(repo)
    downloaded = huggingface_hub.snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    for source in (f"hf://{repo}", downloaded):
        with warnings.catch_warnings(record=True, action="always") as caught:  # Of other copies of the weights.
            tc.convert(source, target, select="pooler.*")
        assert not [warning for warning in caught if "json" in str(warning.message)]
        assert {"modules.json", "1_Pooling/config.json", "tokenizer.json"} <= carried(target).keys()


def _plain_zarr(folder):
    zarr.open_group(folder, mode="w").create_group("model").create_array("a", data=np.ones(9), chunks=(2,))


def _model_shards(folder):
    tc.convert(tc.dumps(STATE["model"]), folder, format="safetensors", max_shard_size=1000)


FOLDERS = {
    "ours": lambda folder: tc.save(STATE, folder, container="directory"),
    "sharded": lambda folder: save([STATE, STATE], folder),
    "plain zarr": _plain_zarr,
}


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("make", FOLDERS.values(), ids=FOLDERS)
def test_every_kind_of_folder(tmp_path, make):
    folder, target = tmp_path / "folder", tmp_path / "x.tsckpt"
    make(folder)
    tc.convert(folder, target)
    (folder / "logs/old").mkdir(parents=True)
    for name in ("logs/old/a.txt", "logs/config.json", ".hidden", "notes.txt"):
        (folder / name).write_text("mine")
    assert named(folder, target) == [".hidden", "logs/", "notes.txt"]


def test_a_file_among_the_arrays(tmp_path):
    tc.save(STATE, tmp_path / "x.zarr")
    (tmp_path / "x.zarr/model/notes.txt").touch()
    assert named(tmp_path / "x.zarr", tmp_path / "x.tsckpt") == ["model/notes.txt"]


def test_a_folder_in_a_bucket(s3, tmp_path):
    tc.save(STATE, f"{s3.url}/x.zarr")
    tc.convert(f"{s3.url}/x.zarr", tmp_path / "x.tsckpt")
    for name in ("model.safetensors", "ema/model.safetensors"):
        tc.convert(tc.dumps(STATE["model"]), f"{s3.url}/model/{name}")
    tc.convert(f"{s3.url}/model", tmp_path / "x.tsckpt")
    assert list(carried(tmp_path / "x.tsckpt")) == ["ema/model.safetensors"]


def test_a_folder_on_a_web_server(web, tmp_path):
    _model_shards(web.folder / "model")
    (web.folder / "model/config.json").write_text("{}")
    with pytest.warns(tc.CheckpointWarning, match="cannot be listed. The copy holds the weights, 'config.json', and"):
        tc.convert(f"{web.url}/model/", tmp_path / "x.tsckpt")
