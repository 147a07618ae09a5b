"""What the tests of the checkpoint manager share."""

import numpy as np

from support import assert_same, weights

_FROZEN = weights(20_000)


def state_at(step, attempt=0):
    """Mostly frozen, so that a delta pays."""
    return {"frozen": _FROZEN, "head": weights(200, seed=1000 * attempt + step + 1), "step": np.int64(step)}


def save_steps(run, steps):
    for step in steps:
        run.save(step, state_at(step))


def assert_all_load(run, steps):
    assert run.steps == list(steps)
    for step in steps:
        assert_same(run.load(step), state_at(step))


def visible_files(folder):
    return sorted(file.name for file in folder.iterdir() if file.name != ".tsckpt.lock")
