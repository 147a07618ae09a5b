"""Sharded saves with no process group and no torch: the real steps of each rank, taken in turn."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from tensorstore_ckpt import SaveReport
from tensorstore_ckpt.errors import warn
from tensorstore_ckpt.format.grid import Box
from tensorstore_ckpt.frameworks.torch_distributed import Blocks
from tensorstore_ckpt.sharded.collective import SaveSteps
from tensorstore_ckpt.writing.options import SaveOptions


def boxes_between(*edges: Sequence[int]) -> list[Box]:
    """The boxes between the edges given for each axis, in C order. Equal edges give an empty one."""
    return list(itertools.product(*[[slice(*pair) for pair in itertools.pairwise(axis)] for axis in edges]))


def held(array: Any, boxes: Sequence[Box], rank: int, layout: Hashable = None) -> Blocks:
    """What a rank holds of an array. The boxes go to the ranks in turn, and further ranks hold replicas.

    `layout` names this way of cutting, to save the time of describing it.
    """
    box = boxes[rank % len(boxes)]
    return Blocks(array.shape, layout or repr(boxes), [(box, array[box])] if array[box].size else [], array)


def written(states: Sequence[Any], path: Any, metadata: Any = None, **options: Any) -> tuple[SaveSteps, list[Any]]:
    """A save that lacks only its commit: the coordinator, and what each rank reports to it."""
    ranks = [SaveSteps(state, path, metadata, SaveOptions(**options)) for state in states]
    write_plans = ranks[0].plan([rank.summary() for rank in ranks])
    return ranks[0], [rank.write(write_plan) for rank, write_plan in zip(ranks, write_plans, strict=True)]


def save(states: Sequence[Any], path: Any, metadata: Any = None, **options: Any) -> SaveReport:
    coordinator, reports = written(states, path, metadata, **options)
    report, messages = coordinator.commit(reports)
    warn(messages, stacklevel=2)
    return report
