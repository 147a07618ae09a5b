"""A record that is rebuilt from its step is the one that the save wrote, but for how long that took."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorstore_ckpt as tc
from support import weights
from tensorstore_ckpt.format.manifest import STEP_KEY
from tools import simulated_ranks

RULES = [{"codec": "lz4"}, {"bits": 4}, {"dtype": "bf16"}, {"dtype": "fp64"}, {"bits": 8, "dtype": "f2"}]


def state_at(step):
    tied = weights((300, 70))
    others = {"head": weights(99, seed=step), "packed": np.ones(7, ml_dtypes.int4), "count": np.array(step)}
    return {"a": tied, "b": tied} | others


def rebuilt(folder):
    (folder / "step.history.jsonl").unlink()
    return tc.CheckpointManager(folder, readonly=True).history


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("rule", [*RULES, {"prune": 0.5}], ids=str)
def test_single_files(tmp_path, rule, background):
    lazy = tc.open(tc.dumps({"w": weights(64)}, rules=[tc.Rule("*", dtype="bf16")]))["w"]
    extra = {"lazy": lazy, "sparse": torch.eye(9).to_sparse()}
    options = {"delta": True, "background": background, "metadata": {"betas": (0.9, 0.99), 1: None}}
    with tc.CheckpointManager(tmp_path, rules=[tc.Rule("*", **rule)], **options) as run:
        for step in (1, 2):
            run.save(step, state_at(step) | extra, {"loss": 1 / step}, epoch=3, metadata={"step": step})
    original = [replace(record, seconds=0, stalled_seconds=0) for record in run.history]
    assert [(record.base, record.raw_bytes) for record in original] == [(None, 84_844), (1, 84_844)]
    assert rebuilt(tmp_path) == original


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_sharded_step(tmp_path, rule):
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, {})
    path, record = run.path(1), tc.open(run.path(1)).metadata[STEP_KEY]
    path.unlink()
    whole, boxes = state_at(1), simulated_ranks.boxes_between([0, 100, 300], [0, 70])
    states = [whole | {"a": simulated_ranks.held(whole["a"], boxes, rank)} for rank in range(2)]
    report = simulated_ranks.save(states, path, {STEP_KEY: record}, rules=[tc.Rule("*", **rule)])
    (found,) = rebuilt(tmp_path)
    assert (found.id, found.raw_bytes, found.stored_bytes) == (report.id, report.raw_bytes, report.stored_bytes)
    assert found.raw_bytes == 168_408
