"""A view that is saved or converted keeps its tree and its plain values."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, weights
from tensorstore_ckpt.format.tree import leaves

A, B, C = (weights(300, seed=seed) for seed in range(3))
ADAM = {"state": {0: {"m": B}, 1: {"m": C}}, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
STATE = {"model": {"bias": A, "depth": 2, "none": {}}, "adam": ADAM, "step": 7}
RENAME = {"model/bias": "model/b"}
RENAMED = STATE | {"model": {"b": A, "depth": 2, "none": {}}}


@pytest.mark.parametrize("write", [tc.convert, tc.save])
def test_renaming_in_place_changes_one_key(path, write):
    tc.save(STATE, path)
    write(tc.open(path, rename=RENAME), path)
    assert_same(tc.load(path), RENAMED)


@pytest.mark.filterwarnings("ignore:.*other readers see only tensors")
@pytest.mark.parametrize("name", ["x.tsckpt", "x.safetensors", "x.npz", "x.pt", "x.json", "x.msgpack", "x.onnx"])
@pytest.mark.parametrize(
    ("opening", "converting", "expected"),
    [
        ({"rename": RENAME}, {}, RENAMED),
        ({"prefix": "adam"}, {}, ADAM),
        ({"rename": RENAME}, {"prefix": "model"}, RENAMED["model"]),
        ({"rename": RENAME}, {"select": "*/b"}, RENAMED | {"adam": {"groups": ADAM["groups"]}}),
    ],
)
def test_every_view_in_every_format(tmp_path, name, opening, converting, expected):
    tc.convert(tc.open(tc.dumps(STATE), **opening), tmp_path / name, **converting)
    assert_same(tc.load(tmp_path / name, "numpy"), expected)


@pytest.mark.parametrize(
    ("state", "rename", "expected"),
    [
        (STATE, str, STATE),
        (STATE, lambda name: name.replace("adam/", "opt/"), {"model": STATE["model"], "opt": ADAM, "step": 7}),
        ({"adam": ADAM}, lambda name: f"run/{name}", {"run/adam": ADAM}),
        ({"m": {"a": A, "b": B}, "n": 1}, lambda name: name.removeprefix("m/"), {"n": 1, "a": A, "b": B}),
        ({"m": {"a": A, "n": 1}, "h": {"b": B}}, {"m/a": "h/a"}, {"m": {"n": 1}, "h": {"b": B, "a": A}}),
        ({"m": {"a": A}}, {"m/a": "m"}, {"m": A}),
        ({0: A, 1: B}, {"0": "1", "1": "0"}, {1: A, 0: B}),
        ((A, 5, B), {"0": "2", "2": "0"}, (B, 5, A)),
        ([A, 5], {"0": "a"}, {"a": A, "1": 5}),
        (OrderedDict(a=A, n=1), {"a": "x/y"}, OrderedDict({"n": 1, "x/y": A})),
        (A, {"": "a"}, {"a": A}),
    ],
)
def test_where_renamed_tensors_go(state, rename, expected):
    view = tc.open(tc.dumps(state), rename=rename)
    assert_same(tc.loads(tc.dumps(view)), expected)
    assert list(tc.load(view)) == list(view.tree) == list(view)  # Read, it is flat.


def test_a_tensor_never_takes_the_place_of_a_plain_value():
    with pytest.raises(tc.UsageError, match="the name 'step', which a plain value or a branch has"):
        tc.open(tc.dumps(STATE), rename={"model/bias": "step"})


KEYS = st.sampled_from(["a", "b", "a/b", "", 0, 1])
TREES = st.recursive(
    st.integers(0, 9) | st.builds(np.ones, st.integers(1, 99)),
    lambda inner: st.dictionaries(KEYS, inner, max_size=3) | st.lists(inner, max_size=3),
)
NAMES = st.lists(st.sampled_from(["a", "b", "c", "0", ""]), min_size=1, max_size=4).map("/".join)


@given(TREES, st.data())
def test_any_renaming_gives_the_names_asked_for_and_loses_no_value(tree, data):
    try:
        source = tc.open(tc.dumps(tree))
        rename = {name: data.draw(st.just(name) | st.just(f"c/{name}") | NAMES) for name in source}
        view = tc.open(source, rename=rename)
    except tc.UsageError:  # Two things would have one name.
        return
    copy = tc.open(tc.dumps(view))
    assert {name: copy[name].shape for name in copy} == {rename[name]: source[name].shape for name in source}
    plain = [sorted(leaf for _, leaf in leaves(each) if isinstance(leaf, int)) for each in (copy.tree, tree)]
    assert plain[0] == plain[1]


def test_a_rescue_of_a_renamed_view(path, tmp_path):
    tc.save(STATE, path, {"note": 1})
    damage_chunk(path, "adam/state/1/m")
    with pytest.warns(tc.CheckpointWarning, match="adam/state/1/m"):
        tc.convert(tc.open(path, rename=RENAME), tmp_path / "copy", skip_damaged=True)
    assert_same(tc.load(tmp_path / "copy"), RENAMED | {"adam": ADAM | {"state": {0: {"m": B}, 1: {}}}})
    assert tc.open(tmp_path / "copy").metadata == {"note": 1}


def test_a_merged_adapter_that_adds_a_head(tmp_path):
    zero, base = np.zeros((2, 2), np.float32), OrderedDict({"q.weight": np.eye(2, 3, dtype=np.float32), "step": 7})
    base._metadata = {"": {"version": 1}}
    adapter = {"q.lora_A.weight": np.ones((2, 3), np.float32), "q.lora_B.weight": zero, "head.weight": A}
    folder = tmp_path / "adapter"
    tc.convert(tc.dumps({f"base_model.model.{k}": v for k, v in adapter.items()}), folder, format="safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    (folder / "tokenizer.json").write_text("{}")
    with pytest.warns(tc.CheckpointWarning, match="leaves out 'tokenizer.json' of .*adapter"):
        tc.convert(tc.merge_lora(tc.dumps(base), folder), tmp_path / "merged")
    merged = tc.load(tmp_path / "merged")
    assert_same(dict(merged), dict(base) | {"head.weight": A})
    assert merged._metadata == base._metadata


def test_a_view_does_not_replace_a_step_that_others_may_need(tmp_path):
    with tc.CheckpointManager(tmp_path / "run") as run:
        run.save(1, STATE)
        step = run.path(1)
    with pytest.raises(tc.UsageError, match="other steps of its run may need it"):
        tc.convert(tc.open(step, rename=RENAME), step)
    assert_same(tc.load(step), STATE)


def test_a_view_that_is_saved_over_itself_keeps_its_metadata(tmp_path):
    tc.save({"a": np.ones(3)}, tmp_path / "c", {"note": 1})
    tc.save(tc.open(tmp_path / "c", rename={"a": "b"}), tmp_path / "c")
    with tc.open(tmp_path / "c") as saved:
        assert (list(saved), saved.metadata) == (["b"], {"note": 1})
