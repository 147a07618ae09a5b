"""`tsckpt log` and `tsckpt gc`."""

import json
import math

import pytest

import tensorstore_ckpt as tc
from support import damage_chunk
from support.runs import assert_all_load, state_at, visible_files
from tensorstore_ckpt.cli.runs import sparkline


@pytest.fixture
def run(tmp_path):
    with tc.CheckpointManager(tmp_path / "run", keep_last=3, keep_best=tc.Best("loss"), delta=True) as run:
        for step, loss in enumerate([7, 5, 0, 1, 2, 3, 4, math.nan]):
            run.save(step, state_at(step), {"loss": loss}, epoch=step // 4)
        run.record(8, {"$lr": 0.5})
    return run


def test_log(run, tsckpt, tmp_path):
    lines = tsckpt("log", tmp_path / "run").splitlines()
    assert [line.split()[0] for line in lines[2:7]] == ["0", "2", "5", "6", "7"]
    assert lines[2].endswith("base of 7")
    assert lines[3].split()[-3:] == ["0", "best", "loss"]
    assert "█▆▁▂▃▄▅!" in lines[8]
    assert lines[-1].startswith("5 steps on disk of 8 saved")
    assert tsckpt("log", tmp_path / "run", "--all").count("deleted") == 3
    assert "$lr" not in tsckpt("log", tmp_path / "run", "--metric", "loss")
    assert "Did you mean 'loss'" in tsckpt("log", tmp_path / "run", "--metric", "los", status=2)


def test_log_as_json(run, tsckpt, tmp_path):
    found = json.loads(tsckpt("log", tmp_path / "run", "--json"))
    assert (found["steps"], found["statistics"]["saves"]) == (run.steps, 8)
    assert [(entry["kept"], entry["base"]) for entry in found["history"][1:3]] == [([], 0), (["best loss"], 0)]


def test_plot(run, tsckpt, tmp_path):
    tsckpt("log", tmp_path / "run", "--plot", tmp_path / "curves.svg")
    assert all(f"<!-- {label} -->" in (tmp_path / "curves.svg").read_text() for label in ("loss", "$lr", "step"))
    assert ".png" in tsckpt("log", tmp_path / "run", "--plot", tmp_path / "curves", status=2)


def test_sparklines_of_long_flat_and_extreme_curves():
    assert sparkline([0.0] * 500 + [1.0] * 500) == "▁" * 20 + "█" * 20
    assert sparkline([3.0, 3.0]) == "▁▁"
    assert sparkline([-1e308, math.inf, 1e308]) == "▁!█"


def test_gc(run, tsckpt, tmp_path):
    folder = tmp_path / "run"
    leftover = folder / f".step-00000008.tsckpt.{'a' * 32}.tmp"
    leftover.touch()
    before = visible_files(folder)
    plan = json.loads(tsckpt("gc", folder, "--keep-last", 1, "--dry-run", "--json"))
    assert (plan["deleted"], plan["temporary_files"]) == ([5, 6], [leftover.name])
    assert plan["kept"] == {"0": ["base of 7"], "2": ["best loss"], "7": ["last 1"]}
    assert plan["freed_bytes"] == sum(run.path(step).stat().st_size for step in (5, 6))
    assert visible_files(folder) == before
    assert "Deleted 0 steps" in tsckpt("gc", folder)
    assert not leftover.exists()
    assert "Deleted 2 steps" in tsckpt("gc", folder, "--keep-last", 1)
    assert_all_load(run, [0, 2, 7])


def test_gc_deletes_nothing_when_it_should_not(run, tsckpt, tmp_path):
    folder = tmp_path / "run"
    before = visible_files(folder)
    with tc.CheckpointManager(folder):
        assert "has a writer" in tsckpt("gc", folder, "--keep-last", 1, status=3)
        assert "Would delete 2 steps" in tsckpt("gc", folder, "--keep-last", 1, "--dry-run")
    assert "at least 1" in tsckpt("gc", folder, "--keep-last", 0, status=2)
    damage_chunk(run.path(7), "head")
    assert "Nothing was deleted" in tsckpt("gc", folder, "--keep-last", 1, status=1)
    assert visible_files(folder) == before


@pytest.mark.parametrize("command", ["log", "gc"])
def test_finding_the_run(tmp_path, tsckpt, command):
    assert "not a folder" in tsckpt(command, tmp_path / "absent", status=3)
    assert "holds no run" in tsckpt(command, tmp_path, status=3)
    assert not list(tmp_path.iterdir())
    for step, prefix in enumerate(["actor", "critic"], 70):
        with tc.CheckpointManager(tmp_path, prefix=prefix) as run:
            run.save(step, {})
    assert "['actor', 'critic']" in tsckpt(command, tmp_path, status=2)
    assert "71" in tsckpt(command, tmp_path, "--prefix", "critic").split()
