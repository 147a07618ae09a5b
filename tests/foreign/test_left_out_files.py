"""Converting a folder names all that the copy lacks."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import zarr

import tensorstore_ckpt as tc
from support import hub_weights, weights
from support.killed_trainer import make_trainer
from tools.simulated_ranks import save

STATE = {"model": {"a": weights(900), "b": weights(90)}, "step": 7}


def named(source, target, **options):
    with pytest.warns(tc.CheckpointWarning, match="The copy leaves out") as caught:
        tc.convert(source, target, **options)
    (warning,) = [warning for warning in caught if warning.category is tc.CheckpointWarning]
    assert warning.filename == __file__
    return str(warning.message).removeprefix("The copy leaves out '").partition("' of ")[0].split("', '")


def test_a_checkpoint_of_the_stock_trainer(tmp_path):
    make_trainer(tmp_path, stock=True, max_steps=1).train()
    folder, target = tmp_path / "checkpoint-1", tmp_path / "x.tsckpt"
    with pytest.raises(tc.CheckpointWarning):  # As an error, it comes in time.
        tc.convert(folder, target)
    assert not target.exists()
    expected = ["optimizer.pt", "rng_state.pth", "scheduler.pt", "trainer_state.json", "training_args.bin"]
    assert named(folder, target) == expected
    assert named(tc.open(folder, prefix="transformer"), target) == expected
    assert "config.json" in named(folder, target, metadata={"tensorstore_ckpt.files": None})
    tc.convert(folder / "model.safetensors", target)


def test_a_model_on_the_hub_and_its_download(tmp_path):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    hub_weights(repo)
    downloaded = huggingface_hub.snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    for source in (f"hf://{repo}", downloaded, shutil.copytree(downloaded, tmp_path / "copy")):
        names = set(named(source, tmp_path / "x.tsckpt", select="pooler.*"))
        assert {"modules.json", "1_Pooling/"} <= names
        assert not {"model.safetensors", "config.json", "tokenizer.json"} & names


def _plain_zarr(folder):
    zarr.open_group(folder, mode="w").create_group("model").create_array("a", data=np.ones(9), chunks=(2,))


def _model_shards(folder):
    tc.convert(tc.dumps(STATE["model"]), folder, format="safetensors", max_shard_size=1000)


FOLDERS = {
    "ours": lambda folder: tc.save(STATE, folder, container="directory"),
    "sharded": lambda folder: save([STATE, STATE], folder),
    "plain zarr": _plain_zarr,
    "model shards": _model_shards,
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
    assert named(f"{s3.url}/model", tmp_path / "x.tsckpt") == ["ema/"]


def test_a_folder_on_a_web_server(web, tmp_path):
    _model_shards(web.folder / "model")
    (web.folder / "model/config.json").write_text("{}")
    with pytest.warns(tc.CheckpointWarning, match="cannot be listed. The copy holds the weights, 'config.json', and"):
        tc.convert(f"{web.url}/model/", tmp_path / "x.tsckpt")
