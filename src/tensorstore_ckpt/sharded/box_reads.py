"""Reads the boxes that a rank's tensors cover, straight into their memory where it can."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, NamedTuple

from ..arrays.allocation import allocate
from ..arrays.array import Array, part
from ..arrays.tensor_data import TensorData
from ..format.dtypes import NDArray
from ..format.grid import Box, box_shape, intersect, relative
from ..frameworks.base import Framework
from ..parallel import Task, Workers
from ..reading.engine import reading_ahead

_AHEAD_BYTES = 64 << 20


class Fill(NamedTuple):
    """A box of a saved tensor, and the live tensor that takes it."""

    saved: TensorData
    box: Box
    target: Any
    framework: Framework


def fill_all(fills: list[Fill], threads: int | None) -> None:
    running: deque[tuple[Fill, NDArray, list[Task[None]]]] = deque()
    ahead = 0

    def finish_oldest() -> int:
        fill, values, tasks = running.popleft()
        for task in tasks:
            task.result()
        fill.framework.assign(fill.target, values, fill.saved.dtype)
        return values.nbytes

    fetching = reading_ahead((fill.saved.dense(), fill.box) for fill in fills)
    with fetching, Workers(threads, in_order=fetching.is_remote) as workers:
        for fill in fills:
            while running and ahead > _AHEAD_BYTES:
                ahead -= finish_oldest()
            array, values = fill.saved.dense().resident(), fill.framework.writable(fill.target)
            if values is None or fill.framework.capture(fill.target).dtype is not array.dtype:
                values = allocate(box_shape(fill.box), array.dtype)
            running.append((fill, values, _start(array, fill.box, values, workers)))
            ahead += values.nbytes
        while running:
            finish_oldest()


def _start(array: Array, box: Box, out: NDArray, workers: Workers) -> list[Task[None]]:
    tasks = []
    for index in array.grid.overlapping(box):
        common = intersect(box, array.grid.box(index))
        job = partial(array.read_box, common, part(out, relative(common, box)))
        tasks.append(workers.submit(job, array.chunk_bytes))
    return tasks
