"""Encodes chunks on the threads while the calling thread writes the finished ones, in order."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import NamedTuple

from ..arrays.array import MemoryArray
from ..containers.base import ContainerWriter
from ..errors import CheckpointError, naming_tensor, storage_error
from ..format.table import Row
from ..parallel import Task, Workers
from ..progress import Progress
from .catalog import Catalog
from .encoder import ArrayPlan, EncodedChunk, encode

# Raw bytes and chunks in flight for each thread: enough to ride out a slow write.
_WINDOW_BYTES = 4 << 20
_WINDOW_CHUNKS = 64


class _InFlight(NamedTuple):
    plan: ArrayPlan
    path: str
    number: int
    # None for an empty array, which has no chunk.
    task: Task[EncodedChunk] | None


class Pipeline:
    def __init__(self, container: ContainerWriter, catalog: Catalog, workers: Workers, progress: Progress) -> None:
        self._container = container
        self._catalog = catalog
        self._workers = workers
        self._progress = progress
        self._in_flight: deque[_InFlight] = deque()
        self._in_flight_bytes = 0
        self._rows: list[Row] = []

    def add(self, plan: ArrayPlan, path: str, copy: bool = False) -> None:
        """Chunks of the array may still be in flight on return. With `copy`, they no longer need its memory."""
        layout, threads = plan.choice.layout, self._workers.threads
        if not layout.grid.count:
            self._in_flight.append(_InFlight(plan, path, 0, None))
            return
        array = plan.array.prepared(layout.grid)
        if copy:
            array = MemoryArray(array.values().copy(), array.dtype)
        chunk_bytes = layout.chunk_bytes
        for index in range(layout.grid.count):
            while len(self._in_flight) > _WINDOW_CHUNKS * threads or (
                self._in_flight_bytes > _WINDOW_BYTES * threads and len(self._in_flight) > threads
            ):
                self._write_next()
            task = self._workers.submit(partial(encode, array, plan.choice, index), chunk_bytes)
            self._in_flight.append(_InFlight(plan, path, index, task))
            self._in_flight_bytes += chunk_bytes
        if array is not plan.array and array.nbytes > _WINDOW_BYTES * threads:
            self.drain()  # Frees this copy before the next one is made.

    def drain(self) -> None:
        while self._in_flight:
            self._write_next()

    def _write_next(self) -> None:
        plan, path, index, task = self._in_flight.popleft()
        container = self._container
        try:
            chunk = task.result() if task else None
            if index == 0:
                self._layout, self._rows = container.begin_array(path, plan.choice.layout, plan.attributes), []
            if chunk is not None:
                offset = container.write_chunk(index, chunk.data, chunk.crc32c)
                self._rows.append(Row(offset, len(chunk.data), chunk.crc32c, chunk.kind, chunk.digest))
            if len(self._rows) == plan.choice.layout.grid.count:
                container.end_array()
                self._catalog.add_array(self._layout, self._rows)
        except CheckpointError as error:
            raise naming_tensor(error, "save", plan.tensor) from error.__cause__
        except OSError as error:
            raise naming_tensor(storage_error(error, f"write {container.label!r}"), "save", plan.tensor) from error
        if chunk is not None:
            self._in_flight_bytes -= plan.choice.layout.chunk_bytes
            self._progress.advance(chunk.raw_bytes)
