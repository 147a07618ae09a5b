"""`diff` says equal exactly when the two loaded states are."""

import math
from argparse import Namespace
from collections import OrderedDict, namedtuple

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import assert_same
from support.strategies import plain_values, trees

ONE = np.ones(1)
Pair = namedtuple("Pair", "a b")
# Few, and alike in their names or their values, so that near misses are common.
KEYS = st.sampled_from(["a", "b", "a/b", "", "0", 0, 1, "1", True, "True", 1.0, None, "None", b"a", (0,), "(0,)"])
LEAVES = st.sampled_from(
    [0, False, 0.0, -0.0, "0", None, math.nan, np.float64(0), {}, [], (), set(), ONE, -ONE, np.ones(()), ONE.view("i8")]
)
STATES = st.recursive(
    LEAVES,
    lambda inner: st.dictionaries(KEYS, inner, max_size=3) | st.lists(inner, max_size=2) | st.tuples(inner),
    max_leaves=5,
)


def same(first, second):
    """`assert_same`, but for the order and the class of dicts."""
    if isinstance(first, dict) and isinstance(second, dict):
        return len(first) == len(second) and all(any(same(a, b) for b in second.items()) for a in first.items())
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(same, first, second))
    try:
        assert_same(first, second)
    except AssertionError:
        return False
    return True


def altered(draw, tree):
    """A copy with a change at one place. Most changes keep the names of the leaves."""
    items = list(tree.items() if isinstance(tree, dict) else enumerate(tree) if type(tree) in (list, tuple) else ())
    if not items:
        return draw(st.sampled_from([tree, {"": tree}]) | LEAVES)
    place = draw(st.integers(0, len(items) - 1))
    (key, child), others = items[place], dict(items[:place] + items[place + 1 :])
    if draw(st.booleans()):
        items[place] = key, altered(draw, child)
        return dict(items) if isinstance(tree, dict) else type(tree)(value for _, value in items)
    below = child.items() if isinstance(child, dict) else ()
    choices = [others, others | {str(key): child}, others | {draw(KEYS): child}, dict(reversed(items))]
    choices += [others | {f"{key}/{inner}": value for inner, value in below}, OrderedDict(items)]
    return draw(st.sampled_from(choices + [kind(value for _, value in items) for kind in (list, tuple)]))


@settings(max_examples=max(500, settings().max_examples))
@given(state=STATES | trees(plain_values | LEAVES), data=st.data())
def test_equal_exactly_when_the_loaded_states_are(state, data):
    other = altered(data.draw, state)
    try:
        first, second = tc.dumps(state), tc.dumps(other)
    except tc.UsageError:  # Two tensors would have one name.
        assume(False)
    expected = same(tc.loads(first), tc.loads(second))
    assert (tc.diff(first, second).equal, tc.diff(second, first).equal) == (expected, expected)


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ({"a/b": 1, "a": {"b": 2}}, {"a/b": 5, "a": {"b": 2}}, ("a/b",)),
        ({0: 1}, {"0": 1}, ("0",)),
        ({0: ONE}, {"0": ONE}, ("0",)),
        ({"a": {"b": ONE}}, {"a/b": ONE}, ("a/b",)),
        ({"a": 1, "state": {}}, {"a": 1}, ("state",)),
        ({"a": [1]}, {"a": (1,)}, ("a",)),
        ({"a": [ONE]}, {"a": {0: ONE}}, ("a",)),
        ({"a": Pair(1, 2)}, {"a": {"a": 1, "b": 2}}, ("a",)),
        ({"a": Namespace(b=1)}, {"a": {"b": 1}}, ("a",)),
    ],
)
def test_names_that_agree_hide_nothing(first, second, values):
    report = tc.diff(first, second)
    assert (report.equal, report.values, report.added, report.removed) == (False, values, (), ())
    assert tc.diff(first, tc.dumps(first)).equal


def test_a_random_key_is_not_its_words():
    key = jax.random.key(0, impl="rbg")
    for other in (jax.random.key_data(key), jax.random.wrap_key_data(jax.random.key_data(key), impl="unsafe_rbg")):
        assert [change.before for change in tc.diff([key], [other]).changed] == ["key:rbg [4]"]
    assert tc.diff([key], tc.dumps([key])).equal


@pytest.mark.parametrize("chunk_size", [8, None], ids=["in other chunks", "in one chunk"])
def test_a_nan_hides_no_other_change(tmp_path, tsckpt, chunk_size):
    tc.save({"x": np.array([math.nan, 1, 2, 3]), "y": ONE}, tmp_path / "a", chunk_size=chunk_size)
    tc.save({"x": np.array([0, 6, 2, math.nan]), "y": ONE * math.nan}, tmp_path / "b", chunk_size=chunk_size)
    change = tc.diff(tmp_path / "a", tmp_path / "b").changed[0]
    assert (change.changed_fraction, change.max_difference, change.nan) == (0.75, 5, 2)
    x, y, _ = tsckpt("diff", tmp_path / "a", tmp_path / "b", status=1).splitlines()
    assert x.endswith("75% of elements, 2 to or from NaN, the rest by at most 5")
    assert y.endswith("100% of elements, 1 to or from NaN")


def test_a_converted_model_has_the_files_of_its_folder(tmp_path, tsckpt):
    (folder := tmp_path / "model").mkdir()
    safetensors.numpy.save_file({"w": ONE}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    tc.convert(folder, tmp_path / "a")
    assert tsckpt("diff", folder, tmp_path / "a") == "Equal: 1 tensor.\n"
    (folder / "config.json").write_text('{"n": 1}')
    assert tc.diff(tmp_path / "a", folder).metadata == ("tensorstore_ckpt.files/config.json",)
    assert tsckpt("diff", folder, tmp_path / "a").endswith("Only the metadata differs, which does not count.\n")
