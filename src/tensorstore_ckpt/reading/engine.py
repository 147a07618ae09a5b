"""Reads whole tensors in order, with the threads working ahead."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..arrays.allocation import Slabs
from ..arrays.array import Array, part
from ..arrays.staging import Batch, Destination, DeviceArray, Parcel, Transfers
from ..arrays.tensor_data import TensorData
from ..errors import CheckpointError, UnsupportedError, naming_tensor
from ..foreign.gguf_blocks import as_floats
from ..format.dtypes import DType
from ..format.grid import Box, box_shape, intersect, relative, whole_box
from ..frameworks.base import Framework, Recipe
from ..parallel import Task, Workers, stretch_length
from ..progress import Progress, ProgressArgument
from ..storage.files import Extent
from ..storage.read_ahead import ReadAhead

_AHEAD_BYTES = 64 << 20
_AHEAD_TENSORS = 1024
# Two threads that fill one huge page would both clear it, so each takes several jobs in a row.
_JOBS_IN_A_ROW = 8


class Request(NamedTuple):
    name: str
    recipe: Recipe
    mmap: bool = False

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.recipe.arrays])


def request_for(
    name: str,
    data: TensorData,
    framework: Framework,
    dtype: DType | None = None,
    device: Any = None,
    mmap: bool = False,
) -> Request:
    try:
        return Request(name, framework.recipe(as_floats(data) if dtype else data, dtype, device), mmap)
    except UnsupportedError as error:
        raise naming_tensor(error, "read", name) from None


# Reads under way, each with its share of the bytes.
Reads: TypeAlias = list[tuple[Task[None] | Batch, int]]


class _Started(NamedTuple):
    request: Request
    values: list[Destination]
    reads: Reads


def reading_ahead(parts: Iterable[tuple[Array, Box]]) -> ReadAhead:
    """Starts to fetch these boxes, as far as they are remote."""
    extents: list[Extent] = []
    with contextlib.suppress(CheckpointError):  # The read itself meets it again, and names its tensor.
        for array, box in parts:
            extents += array.extents(box) if array.remote else ()
    return ReadAhead(extents)


class Reader:
    """Starts reads into main memory or a device."""

    def __init__(self, workers: Workers, total_bytes: int) -> None:
        self._workers, self._uploads = workers, Transfers(workers, to_device=True)
        self._total_bytes = total_bytes

    def start(self, array: Array, box: Box, out: Destination) -> Reads:
        reads: Reads = []
        if isinstance(out, np.ndarray) and out.shape == array.shape:
            most = 1
            if array.grid.count > 1 and not array.remote:  # A server's chunks are taken one by one, as they arrive.
                most = stretch_length(array.chunk_bytes, self._total_bytes, self._workers.threads)
            for indexes, within in array.grid.stretches(most):
                target = part(out, within)
                task = self._workers.submit(partial(array.read_stretch, indexes, within, target), target.nbytes)
                reads.append((task, target.nbytes))
            return reads
        for index in array.grid.overlapping(box):
            common = intersect(box, array.grid.box(index))
            within, nbytes = relative(common, box), math.prod(box_shape(common)) * array.dtype.itemsize
            if isinstance(out, DeviceArray):
                reads.append((self._uploads.add(Parcel(out, within, partial(array.read_box, common))), nbytes))
            else:
                job = partial(array.read_box, common, part(out, within))
                reads.append((self._workers.submit(job, array.chunk_bytes), nbytes))
        return reads


def _start(request: Request, slabs: Slabs, reader: Reader, progress: Progress) -> _Started:
    started, on_device = _Started(request, [], []), request.recipe.on_device
    for array in request.recipe.arrays:
        if request.mmap and array.mappable and not on_device:
            started.values.append(array.map())
            progress.advance(array.nbytes)
        else:
            started.values.append(on_device() if on_device else slabs.allocate(array.shape, array.dtype))
            started.reads.extend(reader.start(array.prepared(array.grid), whole_box(array.shape), started.values[-1]))
    return started


def _finish(started: _Started, workers: Workers, progress: Progress) -> tuple[str, Any]:
    workers.check_process()
    for task, nbytes in started.reads:
        task.result()
        progress.advance(nbytes)
    try:
        return started.request.name, started.request.recipe.build(started.values)
    except UnsupportedError as error:
        raise naming_tensor(error, "read", started.request.name) from None


def read_tensors(
    requests: list[Request], threads: int | None, progress: ProgressArgument, verb: str, ahead_bytes: int = _AHEAD_BYTES
) -> Iterator[tuple[str, Any]]:
    """Holds at most `ahead_bytes` or one tensor. It empties `requests`, to free what their arrays cache."""
    running: deque[_Started] = deque()
    running_bytes = 0
    slabs = Slabs()
    total = sum([request.nbytes for request in requests])
    ahead = reading_ahead(
        (array, whole_box(array.shape)) for r in requests for array in r.recipe.arrays if array.remote
    )
    requests.reverse()
    with (
        ahead,
        Workers(threads, _JOBS_IN_A_ROW, in_order=ahead.is_remote) as workers,
        Progress(progress, verb, total) as counter,
    ):
        reader = Reader(workers, total)
        while requests:
            running_bytes += requests[-1].nbytes
            while running and (running_bytes > ahead_bytes or len(running) >= _AHEAD_TENSORS):
                running_bytes -= running[0].request.nbytes
                yield _finish(running.popleft(), workers, counter)
            running.append(_start(requests.pop(), slabs, reader, counter))
        while running:
            yield _finish(running.popleft(), workers, counter)
