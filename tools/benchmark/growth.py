"""Costs that must not grow with the number of names, of plain values or of kept steps."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tensorstore_ckpt as tc

from . import report
from .measure import in_turns, median_ratio, seconds
from .models import State, check_exact

_NAMES, _FEWER_NAMES, _INTEGERS, _FEW_KEPT, _MANY_KEPT = 140_000, 4_000, 300_000, 5, 1_000
_MISSING = "model.layers.7.mlp.experts.120.up_porj.weight"
# A cost that has grown wrongly shows in one round, and five would take minutes.
_PATIENCE = 10

# The times of what was measured, and the rows for `report.targets`.
_Result = tuple[dict[str, list[float]], list[tuple[str, float, float]]]


def _experts(count: int) -> State:
    places = itertools.product(range(count), range(256), ("gate", "up", "down"))
    names = ("model.layers.{}.mlp.experts.{}.{}_proj.weight".format(*place) for place in places)
    rows = np.random.default_rng(0).standard_normal((count, 64), np.float32)
    return {name: row.copy() for name, row in zip(names, rows, strict=False)}


def _against_last(turns: dict[str, Callable[[], float]], limit: float, rounds: int) -> _Result:
    times = in_turns(turns, rounds, _PATIENCE)
    *ours, peer = times
    return times, [(f"{name}, against {peer}", median_ratio(times[name], times[peer]), limit) for name in ours]


def _missing_name(path: Path, present: str, rounds: int) -> _Result:
    def look_up(checkpoint: tc.Checkpoint, handle: Callable[[KeyError], object]) -> object:
        try:
            checkpoint[_MISSING]
        except KeyError as error:
            return handle(error)
        raise SystemExit(f"{_MISSING} was found.")

    def turn(handle: Callable[[KeyError], object]) -> float:
        with tc.open(path) as checkpoint:  # Anew, so that no earlier miss has left anything to reuse.
            checkpoint[present]  # What any first look-up costs is not the miss's.
            return seconds(look_up, checkpoint, handle)

    shown, caught = (f"one missing name among {_NAMES:,}, {how}" for how in ("with its message", "only caught"))
    times = in_turns({shown: partial(turn, str), caught: partial(turn, type)}, rounds, _PATIENCE)
    return times, [
        (f"{name}, ms", 1000 * statistics.median(times[name]), ms) for name, ms in ((shown, 50), (caught, 1))
    ]


def _select(state: State, path: Path, rounds: int) -> _Result:
    names = list(state)[::8]
    select = partial(tc.load, path, select=names)
    check_exact("`select=`", select(), {name: state[name] for name in names})
    turns = {
        f"`select=` with {len(names):,} exact names": partial(seconds, select),
        f"loading all {len(state):,}": partial(seconds, tc.load, path),
    }
    return _against_last(turns, 1, rounds)


def _integers(path: Path, rounds: int) -> _Result:
    state = {"order": np.random.default_rng(0).permutation(_INTEGERS).tolist()}
    text = json.dumps(state)

    def stall() -> float:
        pending = []
        took = seconds(lambda: pending.append(tc.save_async(state, path)))
        pending[0].result()
        return took

    turns = {
        f"the stall of `save_async` for a list of {_INTEGERS:,} integers": stall,
        "loading that list": partial(seconds, tc.load, path),
        "`json.loads` of it": partial(seconds, json.loads, text),
    }
    result = _against_last(turns, 5, rounds)
    if tc.load(path) != state:
        raise SystemExit("The list of integers came back changed.")
    return result


def _mapping(state: State, path: Path, rounds: int) -> _Result:
    mapped = partial(tc.load, path, mmap=True)
    check_exact("`mmap=True`", mapped(), state)
    turns = {
        f"`load(mmap=True)` of {len(state):,} small tensors": partial(seconds, mapped),
        "reading them": partial(seconds, tc.load, path),
    }
    return _against_last(turns, 1.2, rounds)


def _kept_steps(folder: Path, rounds: int) -> _Result:
    state, steps = _experts(1), itertools.count()

    def save(run: tc.CheckpointManager) -> float:
        return seconds(run.save, next(steps), state)

    with (
        tc.CheckpointManager(folder / "few", keep_last=_FEW_KEPT) as few,
        tc.CheckpointManager(folder / "many", keep_last=_MANY_KEPT) as many,
    ):
        for run in [few] * _FEW_KEPT + [many] * _MANY_KEPT:  # Both are full, so each timed save deletes a step.
            run.save(next(steps), state)
        turns = {
            f"a manager's save with `keep_last={_MANY_KEPT}`": partial(save, many),
            f"the same with `keep_last={_FEW_KEPT}`": partial(save, few),
        }
        return _against_last(turns, 1.2, 10 * rounds)  # One flush is too noisy for fewer.


def _results(folder: Path, rounds: int) -> Iterator[_Result]:
    yield _kept_steps(folder, rounds)
    yield _integers(folder / "list.tsckpt", rounds)
    path, state = folder / "experts.tsckpt", _experts(_FEWER_NAMES)
    tc.save(state, path)
    times, [(what, ratio, limit)] = _select(state, path, rounds)
    yield times, [(what, ratio, limit)]
    state = _experts(_NAMES)
    tc.save(state, path)
    if ratio < 10 * limit:  # A quadratic cost would take an hour at this size.
        yield _select(state, path, rounds)
    yield _missing_name(path, next(iter(state)), rounds)
    tc.save(state, path, codec="none")
    yield _mapping(state, path, rounds)


def run(folder: Path, rounds: int) -> None:
    results = list(_results(folder, rounds))
    report.timings("Costs that must not grow", {name: found for times, _ in results for name, found in times.items()})
    report.targets(row for _, rows in results for row in rows)
