"""Real training, killed with SIGKILL and resumed, ends with the bits of a run that was never interrupted."""

import os

import pytest

import tensorstore_ckpt as tc
from support import ROOT, run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def kills_in(job, folder):
    script = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    printed = run_python(script, ROOT / "tests/support/killed_runs.py", job, folder)
    return {name: int(kills) for name, kills in map(str.split, printed.splitlines())}


def losses(folder):
    return [(record.step, record.metrics["loss"]) for record in tc.CheckpointManager(folder, readonly=True).history]


def test_torch_in_every_mode(tmp_path):
    kills = kills_in("torch", tmp_path)
    assert list(kills) == ["plain", "delta", "background", "hooked"]
    for mode, count in kills.items():
        assert count >= 3
        assert tc.diff(tmp_path / "uninterrupted.final", tmp_path / f"{mode}.final").equal, mode
        assert losses(tmp_path / mode) == losses(tmp_path / "uninterrupted")
        history = tc.CheckpointManager(tmp_path / mode, readonly=True).history
        assert (history[-1].base is not None) == (mode in ("delta", "hooked"))
        assert not list((tmp_path / mode).glob(".*.tmp"))


def test_lightning_on_one_and_two_processes(tmp_path):
    kills = kills_in("lightning", tmp_path)
    assert kills == {"epochs-1": 2, "steps-1": 2, "epochs-2": 2, "steps-2": 2}
    for name in kills:
        assert tc.diff(tmp_path / f"stock-{name[-1]}.final", tmp_path / f"{name}.final").equal, name
        starts = list(map(int, (tmp_path / f"{name}.starts").read_text().split()))
        assert max(starts) > 0, name
    assert not tc.diff(tmp_path / "stock-1.final", tmp_path / "stock-2.final").equal
    first, second = tc.load(tmp_path / "steps-2/last.ckpt", prefix="tensorstore_ckpt.random")
    assert not tc.diff(first, second).equal


def test_the_optax_example(tmp_path):
    assert kills_in("optax", tmp_path)["optax"] >= 1
    expected, found = (tc.CheckpointManager(tmp_path / name, readonly=True) for name in ("uninterrupted", "optax"))
    report = tc.diff(expected.path(60), found.path(60))
    assert report.equal
    assert report.unchanged == 9
    curve = losses(tmp_path / "optax")
    assert curve == losses(tmp_path / "uninterrupted")
    assert curve[-1][1] < curve[0][1] / 5
