"""A simulation of many ranks, with the real code of the coordinator and the reader, and tiny shards."""

from __future__ import annotations

import pickle
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import tensorstore_ckpt as tc
from tensorstore_ckpt.format.index import INDEX_NAME
from tensorstore_ckpt.sharded.collective import SaveSteps
from tensorstore_ckpt.writing.options import SaveOptions

from ..simulated_ranks import boxes_between, held
from . import report
from .measure import remove, seconds

RANKS, TENSORS, SHAPES = 1024, 1000, 10


def _commit(coordinator: SaveSteps, reports: list[bytes]) -> None:
    coordinator.commit(list(map(pickle.loads, reports)))


def _open(path: Path) -> None:
    tc.open(path).close()


def _read(path: Path, name: str, index: Any) -> Any:
    with tc.open(path) as checkpoint:
        return checkpoint[name][index]


def _measure(path: Path, rounds: int, ranks: int, tensors: int) -> list[str]:
    """Each rank holds one row of each tensor."""
    random = np.random.default_rng(0)
    arrays = {f"model/layers.{n}.weight": random.random((ranks, 1 + n % SHAPES), np.float32) for n in range(tensors)}
    boxes = {width: boxes_between(range(ranks + 1), [0, width]) for width in range(1, SHAPES + 1)}

    def steps(rank: int) -> SaveSteps:
        state = {name: held(array, boxes[array.shape[1]], rank, array.shape) for name, array in arrays.items()}
        return SaveSteps(state, path, None, SaveOptions(threads=1))

    # Messages are pickled, as torch.distributed does, and the coordinator's time includes its side of that.
    summaries = [pickle.dumps(steps(rank).summary()) for rank in range(ranks)]
    coordinator, write_plans = steps(0), []
    coordinator.summary()

    def plan() -> None:
        write_plans[:] = map(pickle.dumps, coordinator.plan(list(map(pickle.loads, summaries))))

    plans = [seconds(plan) for _ in range(rounds)]
    reports = []
    for rank in range(ranks):
        writer = steps(rank)
        writer.summary()
        reports.append(pickle.dumps(writer.write(pickle.loads(write_plans[rank]))))
    commits = [seconds(_commit, coordinator, reports) for _ in range(rounds)]
    name = list(arrays)[tensors // 2]
    if not np.array_equal(_read(path, name, ...), arrays[name]):
        raise SystemExit("The simulated checkpoint did not return its values.")
    reads = [[seconds(_read, path, name, index) for _ in range(rounds)] for index in (ranks // 2, ...)]
    times = [plans, commits, [seconds(_open, path) for _ in range(rounds)], *reads]
    sizes = [(path / INDEX_NAME).stat().st_size, max(len(summaries[0]), len(write_plans[0]))]
    remove(path)
    return [
        f"{ranks:,} x {tensors:,}",
        *(f"{size / 1000:.0f} KB" for size in sizes),
        *(f"{1000 * statistics.median(each):,.1f} ms" for each in times),
    ]


def run(folder: Path, rounds: int, ranks: int = RANKS, tensors: int = TENSORS) -> None:
    heading = ["Ranks x tensors", "Index", "Largest message", "Plan", "Commit", "Open", "One box", "One tensor"]
    rows = [_measure(folder / "sharded", rounds, count, tensors) for count in (max(2, ranks // 16), ranks)]
    report.table("Many ranks, simulated", heading, rows)
