"""Nested state: plain values, refusals, `prefix`, `select`, `rename`, `like` and `dtype`."""

import argparse
import cProfile
import dataclasses
import enum
import math
import os
import pickle
import pstats
import random
import types
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import msgspec
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, weights
from tensorstore_ckpt import errors
from tensorstore_ckpt.format.tree_json import TreeEncoder, decode_tree
from tensorstore_ckpt.lossy.rules import matches, matching

A, B = weights((4, 5)), np.arange(6)
NESTED = {"model": {"enc.w": A, "enc.b": B, "dec.w": A + 1}, "layers": [B + 1, B + 2], "step": 9}


class Moments(NamedTuple):
    count: int
    mean: np.ndarray


class Phase(enum.StrEnum):
    TRAIN = "train"
    TEST = "test"


@dataclasses.dataclass(frozen=True)
class TrainState:
    moments: tuple
    phase: Phase
    apply: object = dataclasses.field(default=None, metadata={"pytree_node": False})


def test_random_generators_resume():
    generator, legacy, python = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
    state = tc.loads(tc.dumps([generator.bit_generator.state, legacy.get_state(), python.getstate()]))
    expected = (generator.random(), legacy.rand(), python.random())
    generator.bit_generator.state = state[0]
    legacy.set_state(state[1])
    python.setstate(state[2])
    assert (generator.random(), legacy.rand(), python.random()) == expected


def test_subclasses_of_plain_types_return_as_their_values():
    level = enum.IntEnum("Level", "LOW")
    state = {Phase.TEST: Phase.TRAIN, level.LOW: A, "text": np.str_("a"), "path": Path("/a/b"), "set": {1, "a"}}
    data = tc.dumps(state)
    assert_same(tc.loads(data), {"test": "train", 1: A, "text": "a", "path": Path("/a/b"), "set": {1, "a"}})
    assert list(tc.open(data)) == ["1"]


def test_hyperparameters_in_a_namespace():
    loaded = tc.loads(tc.dumps(argparse.Namespace(lr=0.1, data=types.SimpleNamespace(mean=B[:1]))))
    assert loaded == argparse.Namespace(lr=0.1, data=argparse.Namespace(mean=B[:1]))


def _cycle():
    loop = []
    loop.append(loop)
    return loop


def _nested(depth):
    return {"k": _nested(depth - 1)} if depth else A


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (print, "builtin_function_or_method.*nothing is ever pickled"),
        (type("Scheduler", (), {"state_dict": None})(), r"Save its state_dict\(\)"),
        (np.array([{}]), "no type object"),
        (np.array(["a"]), "no type <U1"),
        (np.zeros(2, "i4,f4"), "no type"),
        (np.datetime64("2020"), "datetime64"),
        (np.ma.masked_array([1], [True]), "mask would be lost"),
        *([(np.zeros((1,) * 33), "over 32 axes")] if np.__version__ >= "2" else []),  # NumPy 1 has no such array.
        ({TrainState((), Phase.TEST): 1}, "TrainState"),
        (_cycle(), "contains itself"),
        (_nested(70), "nested over 64"),
    ],
)
def test_an_unsupported_value_is_refused_before_any_write(tmp_path, value, message):
    with pytest.raises(tc.UnsupportedError, match=r"state\['opt'\]\[1\].*" + message):
        tc.save({"w": A, "opt": [0, value]}, tmp_path / "new folder" / "x.tsckpt")
    assert os.listdir(tmp_path) == []


def test_the_deepest_tree_that_saves_also_loads():
    assert_same(tc.loads(tc.dumps(_nested(64))), _nested(64))


def test_metadata_holds_no_tensor():
    with pytest.raises(tc.UnsupportedError, match=r"metadata\['w'\].*tolist"):
        tc.dumps({}, {"w": A})


def test_two_tensors_with_one_name_are_refused():
    with pytest.raises(tc.UsageError, match=r"state\['a'\]\[0\] and state\['a/0'\] would both be named 'a/0'"):
        tc.dumps({"a": [A], "a/0": B})


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("model", NESTED["model"]),
        ("model/", NESTED["model"]),
        ("model/enc", {"w": A, "b": B}),
        ("model/enc.", {"w": A, "b": B}),
        ("layers/1", B + 2),
        ("step", 9),
    ],
)
def test_prefix(prefix, expected):
    assert_same(tc.load(tc.dumps(NESTED), prefix=prefix), expected)


def test_prefix_gathers_flat_and_nested_keys():
    data = tc.dumps({"a": {"x": A}, "a/y": B, "ab/z": B + 1})
    assert sorted(tc.open(data, prefix="a")) == ["x", "y"]


def test_select_keeps_plain_values_and_positions():
    data = tc.dumps(NESTED)
    assert_same(tc.load(data, select="*.b"), {"model": {"enc.b": B}, "step": 9})
    assert_same(tc.load(data, select=["layers/1"]), {"layers": [None, B + 2], "step": 9})
    assert_same(tc.load(data, prefix="model", select="dec*"), {"dec.w": A + 1})


def test_unknown_names_offer_close_matches():
    data = tc.dumps(NESTED)
    with pytest.raises(KeyError, match="no tensor 'model/enc.W'. Did you mean 'model/enc.w'"):
        tc.open(data)["model/enc.W"]
    with pytest.raises(tc.NotFoundError, match="prefix 'modle'. Did you mean 'model'"):
        tc.load(data, prefix="modle")
    with pytest.raises(tc.NotFoundError, match="matches 'dec.w'. Did you mean 'model/dec.w'"):
        tc.load(data, select="dec.w")
    assert (tc.open(data).get("nothing"), "nothing" in tc.open(data)) == (None, False)


def _calls(function):
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


def _expert_names(layers):
    parts = [f"experts.{expert}.{side}_proj" for expert in range(200) for side in ("up", "down")]
    return [f"model.layers.{layer}.mlp.{part}.weight" for layer in range(layers) for part in parts]


@pytest.mark.parametrize(
    "wanted",
    [
        "model.layers.7.mlp.experts.120.up_prj.weight",
        "modle.layers.7.mlp.experts.120.up_proj.weight",
        "modle.layers.7.mlp.experts.120.up_proj.wieght",
        "model.layers.7.mlp.expert.120.up_proj.weight",
        "module.model.layers.7.mlp.experts.120.up_proj.weight",
        "model/layers/7/mlp/experts/120/up_proj/weight",
        "model.layers.7.mlp.experts.120.up_proj.bias",
    ],
)
def test_a_suggestion_among_many_names(wanted):
    names, hints = _expert_names(50), []
    assert _calls(lambda: hints.append(errors.suggestion(wanted, names, ""))) < 100_000
    assert hints[0].startswith("Did you mean 'model.layers.7.mlp.experts.120.up_proj.weight'")


@pytest.mark.parametrize(
    "show", [str, repr, lambda error: error.args, lambda error: vars(pickle.loads(pickle.dumps(error))), pickle.dumps]
)
def test_a_suggestion_waits_until_it_is_shown(show, monkeypatch):
    checkpoint = tc.open(tc.dumps(NESTED))
    monkeypatch.setattr(errors, "suggestion", None)
    with pytest.raises(KeyError) as caught:
        checkpoint["enc.b"]
    monkeypatch.undo()
    message = "'<bytes>' has no tensor 'enc.b'. Did you mean 'model/enc.b'?"
    assert show(caught.value) == show(errors.MissingNameError(message))


def test_patterns_in_bulk_match_as_each_does():
    rng = random.Random(0)
    texts = ["".join(rng.choices("aab.[]*?!\n\U0010ffff", k=rng.randrange(5))) for _ in range(600)]
    names = set(texts[:300])
    for pattern, found in matching(names, texts):
        assert found == {name for name in names if matches(name, pattern)}


def test_a_list_of_names_is_not_tried_on_every_name():
    state = {name: np.full(2, number) for number, name in enumerate(_expert_names(3))}
    data, names = tc.dumps(state), list(state)[::4]
    assert_same(tc.load(data, select=names), {name: state[name] for name in names})
    assert _calls(lambda: tc.load(data, select=names)) < 2 * _calls(lambda: tc.load(data))


ODD_SCALARS = [True, 1, 1.0, -0.0, None, "é", "\ud800", "\udc00", math.nan, math.inf, -math.inf, Phase.TRAIN, b"x"]
ODD_SCALARS += [2**53, 2**53 + 1, -(2**53), -(2**53) - 1, 2**70, np.float64(1), np.int8(1), enum.IntEnum("E", "a").a]


def test_values_in_a_list_are_stored_as_each_is_alone():
    rng, encode = random.Random(0), TreeEncoder("state").encode
    for _ in range(200):
        values = rng.choices(ODD_SCALARS, k=rng.randrange(5))
        alone = [msgspec.Raw(msgspec.json.encode(encode(value))) for value in values]
        assert repr(encode(values)) == repr([encode(value) for value in values])
        assert repr(tc.loads(tc.dumps({"x": values}))["x"]) == repr([decode_tree(text, 0, "x") for text in alone])


@pytest.mark.parametrize("text", ["[1, %d]", '{"$tuple": [0.5, -%d]}', '{"a": null, "b": %d}'])
def test_a_large_integer_among_others_needs_its_tag(text):
    decode_tree(msgspec.Raw(text % 2**53), 0, "x")
    with pytest.raises(tc.CorruptError, match="has no tag"):
        decode_tree(msgspec.Raw(text % (2**53 + 1)), 0, "x")


@pytest.mark.parametrize("values", [[7], [0.5], ["é"], (True, None, -3, "a", 1.5)])
def test_a_long_list_takes_no_call_for_each_value(values):
    state = {"long": values * 10_000 + type(values)([math.inf, 2**60]), "w": A}
    data = tc.dumps(state)
    assert _calls(lambda: tc.dumps(state)) < 5000
    for options in ({}, {"select": "w"}, {"like": state}):
        assert repr(tc.load(data, **options)) == repr(state)
        assert _calls(lambda: tc.load(data, **options)) < 5000  # noqa: B023


def test_loads_of_one_view_share_no_list():
    view = tc.open(tc.dumps({"a": {"list": [1, 2], "w": A}}), prefix="a")
    tc.load(view)["list"].clear()
    view.tree["list"].clear()
    assert tc.load(view)["list"] == [1, 2]


def test_rename():
    data = tc.dumps(NESTED)
    assert list(tc.open(data, prefix="model", rename=str.upper)) == ["ENC.W", "ENC.B", "DEC.W"]
    assert_same(tc.load(tc.open(data, prefix="layers", rename={"0": "first"})), {"first": B + 1, "1": B + 2})
    with pytest.raises(tc.UsageError, match="both 'model/enc.w' and 'model/enc.b'"):
        tc.open(data, rename=lambda name: name[:5])


def test_the_tree_is_lazy_and_can_be_edited_and_saved():
    with tc.open(tc.dumps(NESTED)) as checkpoint:
        tree = checkpoint.tree
        assert (tree["step"], type(tree["layers"][0])) == (9, tc.Tensor)
        tree["step"], tree["model"] = 10, {"new": B}
        assert_same(tc.loads(tc.dumps(tree)), NESTED | {"step": 10, "model": {"new": B}})


def test_records_without_a_template():
    loaded = tc.loads(tc.dumps(TrainState((Moments(3, A),), Phase.TEST, print)))
    assert (list(loaded), loaded["moments"][0].count) == (["moments", "phase"], 3)
    assert_same(pickle.loads(pickle.dumps(loaded))["moments"][0].mean, A)
    assert list(tc.open(tc.dumps(loaded))) == ["moments/0/mean"]


def test_like_restores_the_callers_types():
    data = tc.dumps({"state": TrainState((Moments(3, A),), Phase.TEST), "extra": B, "slots": {0: B + 1}})
    loaded = tc.load(data, like={"state": TrainState((Moments(0, 0 * A),), Phase.TRAIN, print), "slots": {}})
    state = loaded.pop("state")
    assert (type(state), state.phase, state.apply) == (TrainState, Phase.TEST, print)
    assert_same(state.moments, (Moments(3, A),))
    assert_same(loaded, {"slots": {0: B + 1}, "extra": B})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"stpe": 0}, r"like\['stpe'\] is not in the checkpoint. Did you mean 'step'"),
        ({"layers": [B]}, "has 1 items, but 2 were saved"),
        ({"layers": [B, A]}, r"like\['layers'\]\[1\] has the shape \(4, 5\), but \(6,\)"),
        ({"step": Moments(0, A)}, "is a Moments, but 9 was saved"),
        ({"step": A}, "is a tensor, but a int"),
        ({"model": A}, "is a tensor, but a dict"),
        (dataclasses.make_dataclass("Part", ["step"])(0), r"no place for the saved \['model', 'layers'\]"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(template, message):
    with pytest.raises(tc.UsageError, match=message):
        tc.load(tc.dumps(NESTED), like=template)


@pytest.mark.parametrize("dtype", ["bfloat16", "bf16", ml_dtypes.bfloat16])
def test_dtype_casts_only_real_floats_with_axes(dtype):
    kept = {"step": np.array(1001, "f4"), "ids": B, "mask": B > 2, "roots": A.astype("c8"), "lr": 0.1}
    loaded = tc.loads(tc.dumps({"w": A, "fp8": A.astype(ml_dtypes.float8_e5m2)} | kept), dtype=dtype)
    narrow = {"w": A.astype("bfloat16"), "fp8": A.astype(ml_dtypes.float8_e5m2).astype("f4").astype("bfloat16")}
    assert_same(loaded, narrow | kept)


def test_an_open_checkpoint_inside_a_state_keeps_its_tree():
    assert_same(tc.loads(tc.dumps({"run": tc.open(tc.dumps(NESTED))})), {"run": NESTED})
