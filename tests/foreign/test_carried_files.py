"""The files of a folder in a checkpoint: what stays, what is named, and what can never be written."""

import json
import os
import pickle
import tracemalloc

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr

import tensorstore_ckpt as tc
from support import assert_same, weights
from support.folders import carried, contents, there_and_back
from tensorstore_ckpt.foreign import folder_writer
from tensorstore_ckpt.foreign.folder import PackedFolder, in_memory
from tensorstore_ckpt.foreign.model_files import FILES_KEY, pack_files, unpack_files
from tensorstore_ckpt.storage import addresses
from tensorstore_ckpt.writing.options import SaveOptions
from tensorstore_ckpt.writing.session import Session

STATE = {"a": weights((40, 30)), "b": weights(100, seed=2)}
NOISE = np.random.default_rng(0).bytes(2_500_000)
FILES = {
    "config.json": b"{}",
    "tokenizer.json": NOISE[:100_000],
    "tokenizer_config.json": b"{}",
    "optimizer.pt": NOISE,
    "empty": b"",
    "README.md": b"upper",
    "readme.md": b"lower",
    "runs/12:00 é/.events": b"log",
}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(safetensors.numpy.save(data, {"format": "pt"}) if type(data) is dict else data)
    return folder


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model/2_Normalize").mkdir(parents=True)
    return fill(tmp_path / "model", FILES | {"model.safetensors": STATE})


@pytest.fixture
def pipeline(tmp_path):
    files = {"model_index.json": b"{}", "all.safetensors": b"1", "all-ema.safetensors": b"2"}
    for name in ("unet", "vae"):
        files |= {f"{name}/config.json": b"{}", f"{name}/diffusion_pytorch_model.safetensors": STATE}
    return fill(tmp_path / "pipeline", files)


def exported(source, tmp_path, **options):
    tc.convert(source, out := tmp_path / f"out-{len(os.listdir(tmp_path))}", format="folder", **options)
    return contents(out)


@pytest.mark.parametrize("codec", ["auto", "none"])
def test_every_file_returns_and_the_state_is_the_weights_alone(model, path, tmp_path, codec):
    report = tc.convert(model, path, codec=codec)
    assert_same(tc.load(path), STATE)
    assert (report.tensors, report.id) == (2, tc.save(STATE, tmp_path / "plain.tsckpt").id)
    assert carried(path).keys() == FILES.keys() - {"config.json"} | {"2_Normalize/"}
    assert (tc.verify(path).ok, tc.diff(model, path).metadata) == (True, ())
    tc.convert(path, path, codec="lz4", metadata=tc.open(path).metadata)
    assert exported(path, tmp_path) == contents(model)
    (model / "optimizer.pt").write_bytes(NOISE[::-1])
    assert tc.diff(model, path).metadata == (f"{FILES_KEY}/optimizer.pt",)


def test_the_metadata_has_a_tokenizer_that_is_stored_apart(model, path, tmp_path):
    expected = {name: FILES[name] for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    tc.convert(model, path)
    with tc.open(path) as closed:
        pass
    for checkpoint in (closed, tc.open(path), tc.average([path]), tc.average([model])):
        assert unpack_files(checkpoint.metadata, "it") == expected
    tc.save(checkpoint.tree, other := tmp_path / "other.tsckpt", checkpoint.metadata)
    assert expected.items() < exported(other, tmp_path).items()


@pytest.mark.filterwarnings("ignore:The copy leaves out 'tokenizer.json', 'tokenizer_config.json' of")
@pytest.mark.parametrize("copy", [tc.convert, lambda old, new, metadata: tc.save(tc.open(old).tree, new, metadata)])
def test_a_given_tokenizer_is_not_mixed_with_the_old_one(model, tmp_path, copy):
    tc.convert(model, path := tmp_path / "x.tsckpt")
    copy(path, path, metadata={FILES_KEY: pack_files({"config.json": b"{}", "vocab.txt": b"new"})})
    assert exported(path, tmp_path).keys() ^ contents(model).keys() == {
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.txt",
    }


def test_a_log_may_grow_while_it_is_copied(model, tmp_path):
    def append(*_):
        with open(model / "train.log", "ab") as log:
            log.write(b"more")

    tc.convert(fill(model, {"train.log": b"start"}), path := tmp_path / "x.tsckpt", progress=append)
    assert exported(path, tmp_path)["train.log"].startswith(b"start")


def test_a_file_that_we_may_not_read_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith("optimizer.pt"))
    with pytest.warns(tc.CheckpointWarning, match="leaves out 'optimizer.pt' of"):
        tc.convert(model, tmp_path / "x.tsckpt")


def test_files_do_not_add_to_the_manifest_and_stock_zarr_sees_one_array(model, tmp_path):
    fill(model, {f"logs/{number}": b"x" for number in range(300)})
    tc.convert(model, path := tmp_path / "x.zarr")
    assert (path / "__tsckpt__/manifest.json").stat().st_size < 1200
    arrays = {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}
    assert NOISE in arrays.pop("tensorstore_ckpt.folder").tobytes()
    assert_same(dict(sorted(arrays.items())), STATE)


def test_a_large_file_streams(model, tmp_path):
    os.truncate(model / "optimizer.pt", 300 << 20)
    tracemalloc.start()
    try:
        tc.convert(model, tmp_path / "x.tsckpt", threads=2)
        tc.convert(tmp_path / "x.tsckpt", tmp_path / "out", format="folder", threads=2)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out/optimizer.pt").stat().st_size == 300 << 20
    (tmp_path / "out/optimizer.pt").unlink()


@pytest.mark.parametrize("save", [tc.save, lambda *arguments: tc.save_async(*arguments).result()])
def test_a_save_over_itself_keeps_the_files(model, path, tmp_path, save):
    tc.convert(model, path)
    save(tc.open(path).tree | {"c": np.ones(3)}, path)
    assert exported(path, tmp_path)["optimizer.pt"] == NOISE


def test_a_save_over_itself_names_the_old_copies_of_the_weights(model, tmp_path):
    tc.convert(fill(model, {"model.fp16.safetensors": STATE}), path := tmp_path / "x.tsckpt")
    with pytest.warns(tc.CheckpointWarning, match=r"keeps \['model.fp16.safetensors'\], which are as before"):
        tc.save(tc.open(path).tree | {"b": np.ones(3)}, path)
    assert "model.fp16.safetensors" in carried(path)


def test_a_save_over_itself_gets_the_metadata_that_it_is_given(model, tmp_path):
    tc.convert(model, path := tmp_path / "x.tsckpt")
    tc.save(tc.open(path).tree, path, {"note": 1})
    assert (tc.open(path).metadata, "optimizer.pt" in carried(path)) == ({"note": 1}, True)


def test_damage_costs_only_the_files_that_it_hits(model, tmp_path):
    tc.convert(model, path := tmp_path / "x.tsckpt", codec="none")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(NOISE[1_200_000:1_200_016], bytes(16)))
    (problem,) = tc.verify(path).problems
    assert (problem.tensor, "The file 'optimizer.pt' is lost" in problem.message) == (None, True)
    for target, format in ((tmp_path / "out", "folder"), (path, None)):
        with pytest.raises(tc.CorruptError, match="'optimizer.pt'"):
            tc.convert(path, target, format=format)
    assert sorted(os.listdir(tmp_path)) == ["model", "x.tsckpt"]
    with pytest.warns(tc.CheckpointWarning, match=r"lacks the damaged files \['optimizer.pt'\]"):
        assert contents(model).keys() - exported(path, tmp_path, skip_damaged=True).keys() == {"optimizer.pt"}
    path.write_bytes(whole.replace(b'"README.md"', b'"README.me"'))
    assert not tc.verify(path)
    with pytest.warns(tc.CheckpointWarning, match="whose listing is damaged"):
        assert exported(path, tmp_path, skip_damaged=True).keys() == {"config.json", "model.safetensors"}
    with pytest.warns(tc.CheckpointWarning, match="lacks any tokenizer"):
        assert list(tc.open(path).metadata[FILES_KEY]) == ["config.json"]
    assert_same(tc.load(path), STATE)


def with_listing(path, names, weights=()):
    listing = msgspec.json.encode({"files": [(name, 1) for name in names], "weights": weights})
    session = Session(path, None, SaveOptions())
    session.folder = PackedFolder(in_memory(listing + b"x" * len(names))(), len(listing))
    session.save(STATE)
    return path


BAD_NAMES = ["../x", "/x", "a/../../x", "a//b", "./x", "", "..\\x", "a\0", "a\n", ".git/config", "a/.GIT./x", "x" * 256]


@pytest.mark.parametrize("name", BAD_NAMES, ids=range(len(BAD_NAMES)))
def test_a_stored_name_cannot_leave_the_target(tmp_path, name):
    usual = {"component": "", "name": "model.safetensors", "format": "safetensors", "outline": ""}
    changes = [{"name": name}, {"shards": {name: list(STATE)}}, *[{"component": name}] * bool(name)]
    for listing in (([name],), *(([], [usual | change]) for change in changes)):
        path = with_listing(tmp_path / "x.tsckpt", *listing)
        with pytest.raises(tc.CorruptError, match="forbidden name"):
            tc.convert(path, tmp_path / "deep/out", format="folder")
        assert (os.listdir(tmp_path), tc.verify(path).ok) == (["x.tsckpt"], False)


@pytest.mark.parametrize("names", [["a", "a"], ["a", "a/b"], ["model.safetensors"], ["model.safetensors/x"]])
def test_no_file_is_written_over_another(tmp_path, names):
    with pytest.raises(tc.CheckpointError, match="twice"):
        tc.convert(with_listing(tmp_path / "x.tsckpt", names), tmp_path / "out", format="folder")
    assert os.listdir(tmp_path) == ["x.tsckpt"]


def test_a_file_system_that_ignores_case(model, tmp_path, monkeypatch):
    place = folder_writer.TemporaryFolder.place
    monkeypatch.setattr(folder_writer.TemporaryFolder, "place", lambda self, key: place(self, key.lower()))
    with pytest.raises(tc.UnsupportedError, match="takes 'readme.md' for another name"):
        tc.convert(model, tmp_path / "out", format="folder")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("name", ["C:/x", "a:stream", "a/NUL.txt", ".. /x"])
def test_names_that_mean_something_else_on_windows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(folder_writer, "_IS_WINDOWS", True)
    with pytest.raises(tc.UnsupportedError, match="no plain name on this system"):
        tc.convert(with_listing(tmp_path / "x.tsckpt", [name]), tmp_path / "out", format="folder")


def test_links_in_the_target_are_not_followed(model, tmp_path):
    outside, out = fill(tmp_path / "outside", {"mine": b"mine"}), fill(tmp_path / "out", {"empty": b"old"})
    (out / "runs").symlink_to(outside)
    with pytest.raises(tc.UsageError, match="it holds 'runs'"):
        tc.convert(model, out, format="folder")
    (out / "runs").unlink()
    (out / "README.md").symlink_to(outside / "mine")
    for _ in range(2):
        tc.convert(model, out, format="folder")
    assert (contents(out), contents(outside)) == (contents(model), {"mine": b"mine"})


def test_a_target_in_the_folder_is_no_part_of_it(model):
    before = contents(model)
    for _ in range(2):
        tc.convert(model, model / "copy", format="folder")
    assert contents(model / "copy") == before


def test_only_a_whole_delta_replaces_the_folder_of_its_base(model, tmp_path):
    tuned = fill(tmp_path / "tuned", FILES | {"2_Normalize/a": b"", "model.safetensors": STATE | {"b": weights(100)}})
    tc.convert(tuned, delta := tmp_path / "delta.tsckpt", base=model)
    for source, select in ((delta, "a"), (tc.average([tuned, model]), None)):
        with pytest.raises(tc.UsageError, match="it holds a base"):
            tc.convert(source, model, format="folder", select=select)
    with pytest.warns(tc.CheckpointWarning, match="which no longer loads"):
        tc.convert(delta, model, format="folder")
    assert contents(model) == contents(tuned)


def test_files_are_dropped_by_pattern(model, tmp_path):
    tc.convert(model, path := tmp_path / "x.tsckpt")
    for source in (model, path):
        lacking = contents(model).keys() - exported(source, tmp_path, drop=["*.pt", "runs", "config.json"]).keys()
        assert lacking == {"optimizer.pt", "config.json", "runs", "runs/12:00 é", "runs/12:00 é/.events"}
    with pytest.raises(tc.NotFoundError, match="nothing that matches 'optimiser.pt'"):
        tc.convert(path, path, drop="optimiser.pt")
    with pytest.warns(tc.CheckpointWarning, match="leaves out .*'optimizer.pt'"):
        tc.convert(path, path, metadata={FILES_KEY: None})
    assert carried(path) == {}


def test_no_stale_copy_of_the_weights_outlives_a_change(model, tmp_path):
    copies = {"pytorch_model.bin": b"1", "model.fp16.safetensors": b"2", "onnx/model.onnx": b"3"}
    fill(model, copies | {"2_Dense/model.safetensors": b"4"})
    tc.convert(model, path := tmp_path / "x.tsckpt")
    assert copies.keys() < carried(path).keys()
    stale = "leaves out 'model.fp16.safetensors', 'onnx/', 'pytorch_model.bin' of"
    for source in (model, path):
        with pytest.warns(tc.CheckpointWarning, match=stale):
            kept = exported(source, tmp_path, rules=[tc.Rule("*", dtype="float16")])
        assert contents(model).keys() - kept.keys() == {*copies, "onnx"}
        with pytest.warns(tc.CheckpointWarning, match="leaves out '2_Dense/', .*'optimizer.pt'"):
            assert {"tokenizer.json", "README.md"} < exported(source, tmp_path, select="a").keys()
    before = carried(path)
    with pytest.warns(tc.CheckpointWarning, match="keeps .*'optimizer.pt'.* as before the change"):
        tc.convert(path, path, select="a")
    assert (list(tc.open(path)), carried(path)) == (["a"], before)


def test_a_later_module_outlives_a_change_of_the_first(tmp_path):
    files = {"modules.json": b"[]", "model.safetensors": STATE, "2_Dense/model.safetensors": b"dense"}
    assert exported(fill(tmp_path / "model", files), tmp_path, drop="b")["2_Dense/model.safetensors"] == b"dense"


def test_a_nested_state_is_refused_beside_a_config(model, tmp_path):
    tc.convert(model, path := tmp_path / "x.tsckpt")
    tc.save({"model": tc.open(path).tree, "step": 3}, path)
    with pytest.raises(tc.UsageError, match="the state is nested.*prefix='model'"):
        exported(path, tmp_path)


def test_a_merged_adapter_keeps_the_files_of_its_base(tmp_path):
    base = fill(tmp_path / "base", FILES | {"model.safetensors": {"q.weight": STATE["a"]}, "pytorch_model.bin": b"old"})
    factors = {
        "base_model.model.q.lora_A.weight": weights((2, 30)),
        "base_model.model.q.lora_B.weight": weights((40, 2)),
    }
    config = b'{"peft_type": "LORA", "r": 2, "lora_alpha": 2}'
    adapter = fill(tmp_path / "adapter", {"adapter_config.json": config, "adapter_model.safetensors": factors})
    tc.convert(base, packed := tmp_path / "base.tsckpt")
    for source in (base, packed):
        with pytest.warns(tc.CheckpointWarning, match="leaves out 'pytorch_model.bin' of"):
            merged = exported(tc.merge_lora(source, adapter), tmp_path)
        assert merged.pop("model.safetensors") != (base / "model.safetensors").read_bytes()
        assert {name: data for name, data in merged.items() if data is not None} == FILES
    (base / "pytorch_model.bin").unlink()
    expected = exported(tc.merge_lora(base, adapter), tmp_path)
    for _ in range(2):
        tc.convert(tc.merge_lora(base, adapter), base / "merged", format="safetensors")
    assert contents((base / "merged").rename(tmp_path / "merged")) == expected
    with pytest.raises(tc.UsageError, match="it holds a base"):
        tc.convert(tc.merge_lora(tc.average([base, packed]), adapter), base, format="safetensors")
    tc.convert(tc.merge_lora(base, adapter), base, format="safetensors")
    assert contents(base) == expected


def test_an_index_is_written_anew_once_it_is_untrue(model, tmp_path):
    tc.convert(model, shards := tmp_path / "shards", format="safetensors", max_shard_size=1000)
    half = exported(shards, tmp_path, rules=[tc.Rule("*", dtype="float16")])
    assert half.keys() == contents(shards).keys()
    assert json.loads(half["model.safetensors.index.json"])["metadata"] == {"total_size": 2600}


def test_weights_keep_any_name_and_format(pipeline, tmp_path):
    (pipeline / "vae/diffusion_pytorch_model.safetensors").unlink()
    torch.save({"state": {"w": torch.ones(2)}, "epoch": 3}, pipeline / "vae/pytorch_model.bin")
    tc.convert(tc.dumps({"params": STATE}), fill(pipeline / "flax", {"a": b""}) / "flax_model.msgpack")
    safetensors.numpy.save_file(STATE, fill(pipeline / "lora", {"a": b""}) / "my.safetensors", {"rank": "4"})
    back = there_and_back(pipeline)
    assert contents(back).keys() == contents(pipeline).keys()
    assert (tc.diff(back, pipeline).equal, tc.open(back / "lora").metadata["rank"]) == (True, "4")


def test_parts_of_a_pipeline(pipeline, tmp_path):
    assert_same(pickle.loads(pickle.dumps(tc.open(pipeline)))["vae/b"][...], STATE["b"])
    assert exported(tc.open(pipeline, prefix="vae"), tmp_path) == contents(pipeline / "vae")
    with pytest.warns(tc.CheckpointWarning, match="leaves out 'all-ema.safetensors', 'all.safetensors' of"):
        assert {name.split("/")[0] for name in exported(pipeline, tmp_path, drop="vae")} == {"model_index.json", "unet"}
    with pytest.raises(tc.UsageError, match="no place for 'decoder'"), pytest.warns(tc.CheckpointWarning):
        exported(pipeline, tmp_path, rename={"vae/*": "decoder/*"})
    os.rename(pipeline / "vae", tmp_path / "shared")
    (pipeline / "vae").symlink_to(tmp_path / "shared")
    assert exported(pipeline, tmp_path)["vae/config.json"] == b"{}"


def test_subfolders_that_are_no_components(pipeline):
    fill(
        pipeline, dict.fromkeys(["vae_decoder/openvino_model.bin", "loras/a.safetensors", "loras/b.safetensors"], b"1")
    )
    assert list(tc.open(pipeline).tree) == ["unet", "vae"]
    assert contents(there_and_back(pipeline)) == contents(pipeline)


def test_the_subfolders_are_another_copy_of_a_pipelines_one_file(pipeline, tmp_path):
    (pipeline / "all-ema.safetensors").unlink()
    fill(pipeline, {"all.safetensors": STATE})
    assert exported(pipeline, tmp_path) == contents(pipeline)
    with pytest.warns(tc.CheckpointWarning, match="leaves out 'unet/diffusion_pytorch_model.safetensors', 'vae/"):
        exported(pipeline, tmp_path, rules=[tc.Rule("*", dtype="float16")])


def test_a_component_saved_over_its_pipeline_keeps_its_config(pipeline, tmp_path):
    tc.convert(pipeline, path := tmp_path / "x.tsckpt")
    with pytest.warns(tc.CheckpointWarning, match="keeps .*all.safetensors"):
        tc.save(tc.open(path, prefix="unet"), path)
    assert exported(path, tmp_path)["unet/config.json"] == b"{}"


def test_a_pipeline_in_a_bucket(pipeline, s3, tmp_path):
    for name, data in contents(pipeline).items():
        if data is not None:
            addresses.store_for(address := addresses.resolve(f"{s3.url}/pipeline/{name}")).put(address, data)
    tc.convert(f"{s3.url}/pipeline", f"{s3.url}/x.tsckpt")
    assert exported(f"{s3.url}/x.tsckpt", tmp_path) == contents(pipeline)


def test_a_pipeline_in_the_hubs_cache(pipeline, tmp_path, monkeypatch):
    from huggingface_hub import constants

    expected, repo = contents(pipeline), fill(tmp_path / "hub/models--a--b", {"refs/main": b"0" * 40})
    (repo / "snapshots").mkdir()
    pipeline.rename(repo / "snapshots" / ("0" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(tc.CheckpointWarning, match="cannot be listed"):
        assert exported("hf://a/b", tmp_path) == expected


def test_which_variant_is_opened(tmp_path):
    def value(variant=None):
        return int(tc.open(folder, variant=variant)["w"][...])

    folder = fill(tmp_path / "model", {"model.fp16.safetensors": {"w": np.array(16)}})
    assert value() == 16
    fill(folder, {"model.ema.safetensors": {"w": np.array(7)}})
    with pytest.raises(tc.UsageError, match=r"the variants \['ema', 'fp16'\]. Choose one with variant="):
        value()
    torch.save({"w": torch.tensor(32)}, folder / "pytorch_model.bin")
    assert (value(), value("fp16"), value("ema")) == (32, 16, 7)
    assert pickle.loads(pickle.dumps(tc.open(folder, variant="ema")))["w"][...] == 7
    with pytest.raises(tc.UsageError, match=r"no weights of the variant 'bf16'. Choose one of \['ema', 'fp16'\]"):
        value("bf16")
    with pytest.raises(tc.UsageError, match="has no variants"):
        tc.open(folder / "pytorch_model.bin", variant="fp16")
    with pytest.warns(tc.CheckpointWarning, match="cannot say which variant"):
        tc.save({"w": np.array(7)}, tmp_path / "delta.tsckpt", base=tc.open(folder, variant="ema"))


def test_the_command(model, tmp_path, tsckpt):
    (model / "model.safetensors").rename(model / "model.fp16.safetensors")
    assert "and 2.6 MB of other files" in tsckpt("convert", model, tmp_path / "x.tsckpt", "--variant", "fp16")
    assert "optimizer.pt (2.5 MB)" in tsckpt("info", tmp_path / "x.tsckpt")
    assert "and 2.6 MB of other" in tsckpt("convert", tmp_path / "x.tsckpt", tmp_path / "out", "--format", "folder")
    assert contents(tmp_path / "out") == contents(model)
