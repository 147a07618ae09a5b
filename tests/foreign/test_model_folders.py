"""Folders as Hugging Face lays them out: shards, their index, and config and tokenizer files."""

import json
import os
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorstore_ckpt as tc
from support import assert_same, weights

STATE = {"a": weights((40, 30)), "b": weights((9, 5), seed=1), "c": weights(100, seed=2)}
FILES = {"config.json": b'{"model_type": "x"}\r\n', "spiece.model": bytes(range(256))}
KEY = "tensorstore_ckpt.files"


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    safetensors.numpy.save_file(STATE, folder / "model.safetensors", {"format": "pt"})
    for name, data in FILES.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(params=["safetensors", "torch"])
def format(request):
    return request.param


@pytest.fixture
def index(model, tmp_path, format):
    tc.convert(model, tmp_path / "out", format=format, max_shard_size=1000)
    return next((tmp_path / "out").glob("*.index.json"))


def test_config_and_tokenizer_files_travel_with_the_weights(model, path, format):
    assert tc.open(model).metadata == {"format": "pt"}
    tc.convert(model, path, metadata={"format": "pt"})
    assert {name: zlib.decompress(data) for name, data in tc.open(path).metadata[KEY].items()} == FILES
    out = path.with_name("out")
    report = tc.convert(path, f"{out}/", format=format)
    assert {file.name: file.read_bytes() for file in out.iterdir() if file.name in FILES} == FILES
    assert (len(os.listdir(out)), report.stored_bytes) == (3, sum(file.stat().st_size for file in out.iterdir()))
    assert_same(tc.load(out, "numpy"), STATE)
    with pytest.warns(tc.CheckpointWarning, match="no place for 'config.json', 'spiece.model'"):
        tc.convert(path, path.with_name("x.safetensors"))
    with pytest.raises(tc.UnsupportedError, match="3 tensors"):  # A refusal comes with no warning before it.
        tc.convert(path, path.with_name("x.npy"))
    tc.convert(path, path, metadata={KEY: None})
    assert tc.open(path).metadata == {}


@pytest.mark.parametrize("name", ["../config.json", "/tmp/config.json", "modeling_x.py", "model.safetensors", 7])
def test_only_safe_names_are_written(tmp_path, name):
    with pytest.raises(tc.CorruptError, match="no config or tokenizer file"):
        tc.convert(tc.dumps(STATE, {KEY: {name: zlib.compress(b"x")}}), tmp_path / "out", format="safetensors")
    assert os.listdir(tmp_path) == []


def test_a_tokenizer_that_is_only_a_pointer_is_not_kept(model):
    (model / "spiece.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tc.UnsupportedError, match="spiece.model' is a Git LFS pointer"):
        tc.convert(model, model.with_name("x.tsckpt"))


def test_shards_keep_to_their_size(index, format):
    document = json.loads(index.read_text())
    shards = {name: index.with_name(shard) for name, shard in document["weight_map"].items()}
    assert (document["metadata"], shards["a"] != shards["b"] == shards["c"]) == ({"total_size": 5380}, True)
    load = safetensors.numpy.load_file if format == "safetensors" else torch.load
    assert_same({name: np.asarray(load(shard)[name]) for name, shard in shards.items()}, STATE)
    assert_same(tc.load(index.parent, "numpy"), STATE)


def test_a_tie_stays_in_one_torch_shard(tmp_path):
    tc.convert(tc.dumps(STATE | {"head": STATE["a"]}), tmp_path / "out", format="torch", max_shard_size=1000)
    loaded = tc.load(tmp_path / "out")
    assert (list(loaded), loaded["head"] is loaded["a"]) == ([*STATE, "head"], True)


def test_replacing_a_folder_removes_only_the_old_weights(index, format):
    out = index.parent
    tc.convert(out, out, format=format)
    assert len(os.listdir(out)) == 3
    assert_same(tc.load(out, "numpy"), STATE)
    for name in ("notes.txt", "tokenizer.json", "model-00001-of-00009.safetensors", "flax_model.msgpack"):
        (out / name).write_text("mine")
        with pytest.raises(tc.UsageError, match=f"it holds '{name}'"):
            tc.convert(tc.dumps(STATE, {KEY: dict.fromkeys(FILES, zlib.compress(b"{}"))}), out, format=format)
        (out / name).unlink()
    assert (out / "config.json").read_bytes() == FILES["config.json"]


def test_a_file_that_appears_during_the_export_is_spared(index, format):
    late = index.with_name("late.txt")
    with pytest.raises(tc.UsageError, match="it holds 'late.txt'"):
        tc.convert(index.parent, index.parent, format=format, progress=lambda *_: late.write_text("mine"))
    assert (late.read_text(), index.exists()) == ("mine", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(index, encoding):
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same(tc.load(index.rename(index.with_name("any name")), "numpy"), STATE)


@pytest.mark.parametrize("key", ["meta", "meta_data", "_metadata", "weight_maps"])
def test_an_index_may_have_other_keys(index, key):
    index.write_text(index.read_text().replace("metadata", key))
    assert_same(tc.load(index, "numpy"), STATE)
    tc.convert(index.parent, again := index.parent.with_name("again"), format="folder")
    assert (again / index.name).read_text() == index.read_text()


def test_a_broken_index_or_shard_is_named(index):
    text, target = index.read_text(), index.parent.with_name("x.tsckpt")
    for broken, message in (
        (text.replace("weight_map", "weightmap"), "unknown key 'weightmap'. Did you mean 'weight_map'"),
        (text.replace('"b"', '"bb"'), "puts 'bb' in .* lacks it. Did you mean 'b'"),
        (text.replace('"b": "', '"b": "../'), "outside its folder"),
        (text[:80], "cut short"),
        ('{"weight_map": {}}', "is empty"),
        ("<!DOCTYPE html>", "web page"),
        (f"// Edited by hand.\n{text}", "starts with a comment"),
    ):
        index.write_text(broken)
        with pytest.raises(tc.CheckpointError, match=message):
            tc.convert(index.parent, target)
    index.write_text(text)
    shard = next(index.parent.glob("*00001-of*"))
    for content, message in ((shard.read_bytes()[:-9], "cut short"), (b"version https://git-lfs", "Git LFS pointer")):
        shard.write_bytes(content)
        with pytest.raises(tc.CheckpointError, match=f"{shard.name}' is (a )?{message}"):
            tc.convert(index.parent, target)
    shard.unlink()
    with pytest.raises(tc.CorruptError, match=f"lacks '{shard.name}', a shard"):
        tc.convert(index.parent, target)
    index.unlink()
    with pytest.raises(tc.UsageError, match=f"but no {index.name}"):
        tc.convert(index.parent, target)
    assert not target.exists()


def test_something_else_under_the_key_of_the_files_is_named(tmp_path):
    with pytest.raises(tc.CorruptError, match="not a mapping of files"):
        tc.convert(tc.dumps({"w": np.ones(3)}, {KEY: 5}), tmp_path / "w.npz")
