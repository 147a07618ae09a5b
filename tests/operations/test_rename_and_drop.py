"""`convert` with `drop` and with `rename` by pattern."""

import numpy as np
import pytest

import tensorstore_ckpt as tc


@pytest.fixture
def source(tmp_path):
    model = {f"module.layers.{n}.{kind}": np.full(2, n, np.float32) for n in (0, 1) for kind in ("weight", "bias")}
    optimizer = {"state": {0: {"exp_avg": np.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}], "empty": {}}
    tc.save({"model": model, "optimizer": optimizer, "step": 7, "pair": (np.ones(1), 2)}, tmp_path / "a.tsckpt")
    return tmp_path / "a.tsckpt"


def converted(source, **options):
    tc.convert(source, source.with_name("b.tsckpt"), **options)
    return tc.load(source.with_name("b.tsckpt"))


@pytest.mark.parametrize("drop", ["optimizer", "optimizer/*", "opt*", ["optimizer/state", "*/param_groups", "*/empty"]])
def test_a_dropped_branch_takes_its_plain_values_along(source, drop):
    assert list(converted(source, drop=drop)) == ["model", "step", "pair"]


def test_what_is_not_dropped_stays_where_it_was(source):
    state = converted(source, drop=["*.bias", "step", "pair/0", "*exp_avg"])
    assert list(state["model"]) == ["module.layers.0.weight", "module.layers.1.weight"]
    assert state["optimizer"] == {"param_groups": [{"lr": 0.1, "params": [0]}], "empty": {}}
    assert state["pair"] == (None, 2)


def test_patterns_see_the_names_after_the_prefix_and_before_renaming(source):
    rename = {"module.layers.*.*": "block*/*", "module.layers.1.weight": "last"}
    state = converted(source, prefix="model", drop="module.layers.0.bias", rename=rename)
    assert {name: value[0] for name, value in state.items()} == {"block0/weight": 0, "last": 1, "block1/bias": 1}


def test_a_renamed_branch_keeps_its_plain_values(source):
    state = converted(source, rename={"optimizer/*": "adam/*"})
    assert state["adam"]["param_groups"][0]["lr"] == 0.1
    assert state["adam"]["state"][0]["exp_avg"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "optimiser"}, "nothing that matches 'optimiser'.*optimizer"),
        ({"rename": {"net.*": "*"}}, "no tensor 'net.\\*' to rename"),
        ({"rename": {"model/*": "w"}}, "gives both"),
        ({"rename": {"model/*": "*/*"}}, "same number"),
    ],
)
def test_a_mistake_writes_nothing(source, options, message):
    with pytest.raises(tc.CheckpointError, match=message):
        converted(source, **options)
    assert not source.with_name("b.tsckpt").exists()


def test_a_copy_with_no_tensor_says_so(source):
    with pytest.warns(tc.CheckpointWarning, match="no tensor at all"):
        assert converted(source, drop=["model", "optimizer", "pair"]) == {"step": 7}


def test_the_command(tsckpt, source, tmp_path):
    arguments = ["convert", str(source), str(tmp_path / "b.npz"), "--prefix", "model", "--drop", "*.bias"]
    tsckpt(*arguments, "--rename", "module.*=*")
    with np.load(tmp_path / "b.npz") as saved:
        assert list(saved) == ["layers.0.weight", "layers.1.weight"]
