"""`convert` into the formats of other libraries, and back."""

import argparse
import contextlib
import errno
import json
import os
import pickle
import resource
import signal
import warnings
from collections import namedtuple

import blosc2
import flax.serialization
import jax
import ml_dtypes
import numpy as np
import onnx
import optax
import pytest
import safetensors.numpy
import torch
from flax.training.train_state import TrainState
from hypothesis import given, settings

import tensorstore_ckpt as tc
from support import ALL_TYPES, assert_same, damage_chunk, random_bits, strategies, weights
from tensorstore_ckpt.foreign import msgpack as msgpack_format
from tensorstore_ckpt.foreign import onnx as onnx_format

MANY = ["safetensors", "pt", "npz", "json", "msgpack", "onnx"]
ONE = ["npy", "b2nd"]
FLAT = {"ids": np.arange(7), "a.weight": weights((40, 30)), "b.weight": weights((9, 5), seed=1)}


def any_changes():
    return warnings.catch_warnings(action="ignore", category=tc.CheckpointWarning)


def onnx_initializers(path):
    onnx.checker.check_model(path, full_check=True)
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("suffix", MANY)
def test_a_flat_state_returns_with_no_warning(tmp_path, suffix):
    target, steps = tmp_path / f"x.{suffix}", []
    report = tc.convert(tc.dumps(FLAT, chunk_size=500), target, progress=lambda *step: steps.append(step))
    assert (report.tensors, report.raw_bytes, report.stored_bytes) == (3, 5036, target.stat().st_size)
    assert (steps[-1], os.listdir(tmp_path)) == ((5036, 5036), [target.name])
    hidden = target.rename(tmp_path / "no suffix")
    for source in (hidden, hidden.read_bytes(), pickle.loads(pickle.dumps(tc.open(hidden)))):
        assert_same(tc.load(source, "numpy"), FLAT)
    assert_same(tc.open(hidden)["a.weight"][3:20:2, -1], FLAT["a.weight"][3:20:2, -1])
    assert (tc.diff(hidden, FLAT).equal, tc.verify(hidden).ok) == (True, True)

    changed = FLAT | {"ids": np.arange(1, 8)}
    assert tc.save(changed, tmp_path / "delta.tsckpt", base=hidden).same_bytes == 4980
    assert_same(tc.load(tmp_path / "delta.tsckpt"), changed)


@pytest.mark.parametrize("suffix", MANY + ONE)
def test_every_type_returns_or_is_refused_by_name(tmp_path, suffix):
    target, refusals = tmp_path / f"x.{suffix}", {}
    for dtype in ALL_TYPES:
        array = random_bits(dtype, (6, 8))
        try:
            with any_changes():
                tc.convert(tc.dumps({"w": array}), target)
        except tc.UnsupportedError as error:
            refusals[dtype.name] = str(error)
            assert not target.exists()
            continue
        assert_same(tc.load(target, "numpy"), array if suffix == "npy" else {"w": array})
        if suffix == "onnx":
            assert_same(onnx_initializers(target), {"w": array})
        if suffix == "msgpack":
            assert_same(flax.serialization.msgpack_restore(target.read_bytes()), {"w": array})
        target.unlink()
    assert all("'w'" in message and name in message for name, message in refusals.items())
    assert not refusals.keys() & {"bool", "uint64", "float16", "complex64"}
    assert ("bfloat16" in refusals) == (suffix == "npy")
    assert bool(refusals) == (suffix in ("safetensors", "pt", "onnx", "npy"))


@pytest.mark.parametrize("suffix", MANY + ONE)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (700, 500)])
def test_a_bare_tensor_of_any_shape_and_grid(tmp_path, suffix, shape):
    array = weights(shape)
    source = tc.dumps(array, rules=[tc.Rule("*", chunks=(None, 64))] if len(shape) == 2 else [])
    with any_changes():
        tc.convert(source, tmp_path / f"x.{suffix}")
    assert_same(tc.load(tmp_path / f"x.{suffix}", "numpy"), array)
    if suffix in ONE:
        path = str(tmp_path / f"x.{suffix}")
        assert_same(np.load(path) if suffix == "npy" else np.asarray(blosc2.open(path, mode="r")[...]), array)


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "json", "msgpack", "onnx"])
@settings(max_examples=30)
@given(state=strategies.trees(strategies.plain_values | strategies.arrays()), note=strategies.plain_values)
def test_any_state_returns_whole_or_is_refused(tmp_path, suffix, state, note):
    target = tmp_path / f"x.{suffix}"
    target.unlink(missing_ok=True)
    try:
        with any_changes():
            tc.convert(tc.dumps(state, {"note": note}), target)
    except (tc.UnsupportedError, tc.UsageError):
        assert os.listdir(tmp_path) == []
        return
    assert_same(tc.load(target), state)
    assert_same(tc.open(target).metadata, {"note": note})


@pytest.mark.parametrize("suffix", MANY)
def test_adam_returns_whole_and_resumes(tmp_path, suffix):
    def trained(steps, resume=None):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        adam = torch.optim.Adam(model.parameters())
        if resume:
            model.load_state_dict(resume["model"])
            adam.load_state_dict(resume["adam"])
        for _ in range(steps):
            adam.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            adam.step()
        return {"model": model.state_dict(), "adam": adam.state_dict()}

    state, target = trained(3), tmp_path / f"x.{suffix}"
    flattens = suffix in ("safetensors", "npz")
    with pytest.warns(tc.CheckpointWarning, match="joined with '/'.*adam") if flattens else contextlib.nullcontext():
        tc.convert(tc.dumps(state), target)
    assert_same(tc.load(target), state)
    assert_same(trained(2, tc.load(target)), trained(5))


def test_flax_restores_a_train_state_that_we_wrote(tmp_path):
    def fresh(seed):
        params = {"dense": {"kernel": jax.numpy.asarray(weights((3, 2), ml_dtypes.bfloat16, seed))}}
        return TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))

    state = fresh(0).apply_gradients(grads=fresh(1).params)
    tc.convert(tc.dumps(state, {"run": 7}), tmp_path / "x.msgpack")
    restored = flax.serialization.from_bytes(fresh(2), (tmp_path / "x.msgpack").read_bytes())
    assert_same(*([np.asarray(leaf) for leaf in jax.tree.leaves(tree)] for tree in (restored, state)))
    assert tc.open(tmp_path / "x.msgpack").metadata == {"run": 7}


@pytest.mark.parametrize("suffix", ["npz", "json", "onnx"])
def test_a_random_key_stays_one(tmp_path, suffix):
    tc.convert(tc.dumps({"key": jax.random.key(5)}), tmp_path / f"x.{suffix}")
    assert jax.random.bits(tc.load(tmp_path / f"x.{suffix}")["key"]) == jax.random.bits(jax.random.key(5))


def test_a_large_array_is_split_as_flax_does(tmp_path, monkeypatch):
    monkeypatch.setattr(msgpack_format, "_MOST_ARRAY_BYTES", 1000)
    tc.convert(tc.dumps(FLAT), tmp_path / "x.msgpack")
    assert b"__msgpack_chunked_array__" in (tmp_path / "x.msgpack").read_bytes()
    assert_same(flax.serialization.msgpack_restore((tmp_path / "x.msgpack").read_bytes()), FLAT)


def test_a_large_onnx_model_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "_MOST_INLINE_BYTES", 1000)
    state = FLAT | {"empty": np.ones((0, 2)), "packed": random_bits(ml_dtypes.int4, (5,))}
    tc.save(state, tmp_path / "in.tsckpt")
    tc.convert(tmp_path / "in.tsckpt", tmp_path / "x.onnx")
    before = sorted(os.listdir(tmp_path))
    assert (len(before), (tmp_path / "x.onnx").stat().st_size < 1000) == (3, True)
    damage_chunk(tmp_path / "in.tsckpt", "b.weight")
    with pytest.raises(tc.CorruptError):
        tc.convert(tmp_path / "in.tsckpt", tmp_path / "x.onnx")
    assert sorted(os.listdir(tmp_path)) == before
    assert_same(onnx_initializers(tmp_path / "x.onnx"), state)
    assert_same(tc.load(tmp_path / "x.onnx"), state)


def test_json_has_numbers_where_they_are_exact(tmp_path):
    state = {
        "f": np.float32([0.1, -0.0]),
        "nan": np.float32([np.nan]),
        "big": np.int64([2**53 + 1]),
        "b": np.array(True),
    }
    tc.convert(tc.dumps(state), tmp_path / "x.json")
    tensors = json.loads((tmp_path / "x.json").read_text(), parse_constant=pytest.fail)["tensors"]
    assert_same([entry.get("values") for entry in tensors], [state["f"].tolist(), None, None, [True]])
    assert_same(tc.load(tmp_path / "x.json"), state)


def test_a_name_that_numpy_would_take_for_another_is_refused(tmp_path):
    with pytest.raises(tc.UnsupportedError, match="the name 'a.npy'"):
        tc.convert(tc.dumps({"a": np.ones(2), "a.npy": np.zeros(2)}), tmp_path / "x.npz")


def test_long_extra_metadata_gets_an_entry_in_an_npz(tmp_path):
    for length, extra in ((10, []), (70_000, ["__tensorstore_ckpt__.json"])):
        tc.convert(tc.dumps(FLAT, {"log": "x" * length}), tmp_path / "x.npz")
        with np.load(tmp_path / "x.npz") as archive:
            assert archive.files == [*FLAT, *extra]
        assert tc.open(tmp_path / "x.npz").metadata == {"log": "x" * length}


def test_safetensors_keeps_metadata_and_aligns_its_tensors(tmp_path):
    tc.convert(tc.dumps(FLAT, {"author": "me"}), tmp_path / "x.safetensors")
    assert safetensors.safe_open(tmp_path / "x.safetensors", "numpy").metadata() == {"author": "me"}
    state = {"odd": np.ones(3, "u1"), "wide": np.ones(3)}
    tc.convert(tc.dumps(state), tmp_path / "x.safetensors")
    assert_same(tc.open(tmp_path / "x.safetensors")["wide"].mmap(), state["wide"])
    assert_same(tc.load(tmp_path / "x.safetensors"), state)


def test_extra_metadata_that_another_tool_made_stale_is_not_believed(tmp_path):
    path = tmp_path / "x.safetensors"
    with any_changes():
        tc.convert(tc.dumps({"group": {"w": FLAT["ids"]}}), path)
    edited = {"added": np.arange(2), "group/w": FLAT["ids"]}
    safetensors.numpy.save_file(edited, path, safetensors.safe_open(path, "numpy").metadata())
    with pytest.warns(tc.CheckpointWarning, match="no longer has the tensors"):
        assert_same(tc.load(path), edited)


@pytest.mark.parametrize("suffix", MANY)
def test_ties(tmp_path, suffix):
    keeps = suffix in ("pt", "json")
    with contextlib.nullcontext() if keeps else pytest.warns(tc.CheckpointWarning, match="separate copy: 'head'"):
        tc.convert(tc.dumps({"embed": FLAT["ids"], "head": FLAT["ids"]}), tmp_path / f"x.{suffix}")
    loaded = tc.load(tmp_path / f"x.{suffix}", "numpy")
    assert_same(loaded, {"embed": FLAT["ids"], "head": FLAT["ids"]})
    assert (loaded["embed"] is loaded["head"]) == keeps


@pytest.mark.parametrize("suffix", MANY)
def test_sparse_tensors(tmp_path, suffix):
    sparse = torch.eye(3).to_sparse()
    with contextlib.nullcontext() if suffix == "pt" else pytest.warns(tc.CheckpointWarning, match="dense one: 's'"):
        tc.convert(tc.dumps({"s": sparse}), tmp_path / f"x.{suffix}")
    assert_same(tc.load(tmp_path / f"x.{suffix}"), {"s": sparse if suffix == "pt" else torch.eye(3)})


@pytest.mark.parametrize(
    ("suffix", "state", "metadata", "message"),
    [
        ("pt", FLAT, {"loss": 1}, "no place for the metadata 'loss'"),
        ("pt", {"a": torch.ones(1), "rng": np.ones(1)}, {}, "become torch tensors: 'rng'"),
        ("pt", {"n": namedtuple("Point", "x")(np.ones(1))}, {}, "named tuple becomes a dict"),
        ("pt", {"args": argparse.Namespace(lr=1)}, {}, "safe_globals to load: 'argparse.Namespace'"),
        ("npy", {"w": np.ones(1), "step": 4}, {}, "no place for the plain values 'step'"),
        ("npz", {"w": np.ones(1, ml_dtypes.bfloat16)}, {}, "unsigned integers with the bits of 'w: bfloat16'"),
        ("safetensors", {"w": np.ones(1), "step": 4}, {}, "see only tensors.*step"),
        ("msgpack", {"seen": {1, 2}}, {}, "see None for .*seen"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*holds no tensor at all")
def test_a_change_is_warned_of_before_the_commit(tmp_path, suffix, state, metadata, message):
    with pytest.raises(tc.CheckpointWarning, match=message):  # Warnings are errors in these tests.
        tc.convert(tc.dumps(state, metadata), tmp_path / f"x.{suffix}")
    assert os.listdir(tmp_path) == []
    with any_changes():
        tc.convert(tc.dumps(state, metadata), tmp_path / f"x.{suffix}")
    assert tc.verify(tmp_path / f"x.{suffix}").ok


@pytest.mark.parametrize(
    ("name", "state", "options", "message"),
    [
        ("x.npy", FLAT, {}, "3 tensors .*'ids'.*select="),
        ("x.b2nd", FLAT, {}, "3 tensors"),
        ("x.safetensors", {"__metadata__": np.ones(1)}, {}, "the name '__metadata__'"),
        ("x.safetensors", {"w": np.ones(3, ml_dtypes.float4_e2m1fn)}, {}, "'w'.*inside a byte"),
        ("x.npz", {"../up": np.ones(1)}, {}, "the name '../up'"),
        ("x.msgpack", {1: 1, "1": 2}, {}, r"state\['1'\]"),
        ("x.pt", {"s": ml_dtypes.bfloat16(1)}, {}, "loads safely"),
        ("x/", {"model": FLAT}, {"format": "torch"}, "only a flat state dict.*prefix="),
        ("x/", FLAT, {"format": "npz"}, "is one file"),
        ("x", FLAT, {"format": "safetensor"}, "Did you mean 'safetensors'"),
        ("x", FLAT, {"format": "pt"}, "Did you mean 'torch'"),
        ("x.pb", FLAT, {}, "Cannot write a .pb file"),
        ("x.safetensors", FLAT, {"max_shard_size": 9}, "Shards need a folder"),
        ("x", FLAT, {"format": "torch", "max_shard_size": 0}, "positive number"),
        ("x", FLAT, {"format": "npz", "container": "file"}, "only one of them"),
        ("x.npz", FLAT, {"codec": "zstd"}, "codec is an option of our own format"),
        ("x.npz", FLAT, {"base": FLAT}, "base is an option of our own format"),
        ("x.npz", FLAT, {"rules": tc.Rule("*", codec="none")}, "codec and chunks are for our own"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*holds no tensor at all")
def test_refusals(tmp_path, name, state, options, message):
    with pytest.raises((tc.UnsupportedError, tc.UsageError), match=message):
        tc.convert(tc.dumps(state), f"{tmp_path}/{name}", **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", [f"x.{suffix}" for suffix in MANY + ONE] + ["safetensors", "torch"])
def test_a_failed_export_leaves_the_old_target(tmp_path, name):
    source, target = tmp_path / "in.tsckpt", tmp_path / name
    options = {} if "." in name else {"format": name}
    tc.convert(tc.dumps({"w": np.arange(3)}), target, **options)
    old = tc.load(target)
    tc.save({"w": weights((300, 300))}, source)

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(tc.StorageError) as caught:
            tc.convert(source, target, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG

    damage_chunk(source, "w")
    with pytest.raises(tc.CorruptError, match="'w'"):
        tc.convert(source, target, **options)
    assert sorted(os.listdir(tmp_path)) == ["in.tsckpt", name]
    assert_same(tc.load(target), old)


def test_the_command(tmp_path, tsckpt):
    tc.save({"model": FLAT, "step": 3}, tmp_path / "a.tsckpt")
    options = ("--prefix", "model", "--format", "safetensors", "--max-shard-size", "4.8kB")
    assert "3 tensors" in tsckpt("convert", tmp_path / "a.tsckpt", tmp_path / "out", *options)
    assert len(os.listdir(tmp_path / "out")) == 4
    tsckpt("convert", tmp_path / "out", tmp_path / "x.npz")
    tsckpt("diff", tmp_path / "out", tmp_path / "x.npz")
    assert json.loads(tsckpt("info", tmp_path / "x.npz", "--json"))["format"] == "npz"
    tsckpt("convert", tmp_path / "x.npz", tmp_path / "own.ckpt", "--container", "file")
    assert tc.open(tmp_path / "own.ckpt").id is not None
