"""Encodes chunks on the threads while the calling thread writes the finished ones, in order."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from functools import partial
from typing import Any, NamedTuple

from ..arrays.array import Array, MemoryArray
from ..codecs.chunk import encode_chunk
from ..containers.base import ContainerWriter
from ..delta.encoding import encode_against
from ..errors import CheckpointError, naming_tensor, storage_error
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import as_bytes
from ..format.table import WHOLE, Row
from ..parallel import Task, Workers
from ..progress import Progress
from .catalog import Catalog
from .options import Choice
from .small_tensors import SmallRun, write_run


class EncodedChunk(NamedTuple):
    kind: int
    data: Bytes
    crc32c: int
    digest: bytes
    raw_bytes: int


class ArrayPlan(NamedTuple):
    """How one stored array will be written."""

    tensor: str
    array: Array
    choice: Choice
    attributes: dict[str, Any]
    # The counterpart's name and its array, in a delta.
    base_name: str | None = None
    base: Array | None = None


class ArrayEncoder:
    def __init__(self, plan: ArrayPlan, copy: bool) -> None:
        """With `copy`, the encoder does not need the array's own memory."""
        self.plan = plan
        self.array = plan.array.prepared(plan.choice.layout.grid) if plan.array.nbytes else plan.array
        if copy:
            self.array = MemoryArray(self.array.values().copy(), self.array.dtype)
        # The pipeline clears it once it knows that no chunk will use the base.
        self.base = None if plan.base is None else plan.base.resident()

    @property
    def holds_copies(self) -> bool:
        return self.array is not self.plan.array or (self.base is not None and self.base is not self.plan.base)

    def encode(self, index: int) -> EncodedChunk:
        (layout, level), base = self.plan.choice, self.base
        box = layout.grid.box(index)
        values = self.array.values(box)
        if not values.flags.c_contiguous:
            values = values.copy()
        values_digest = digest(as_bytes(values))
        if base is not None and (not box or box[0].start < base.shape[0]):
            kind, data = encode_against(base, box, values, values_digest, layout, level)
        else:
            kind, data = WHOLE, encode_chunk(layout.codec, level, values, layout.chunks)
        return EncodedChunk(kind, data, crc32c(data), values_digest, values.nbytes)


# Raw bytes and chunks in flight for each thread: enough to ride out a slow write.
_WINDOW_BYTES = 4 << 20
_WINDOW_CHUNKS = 64


def window_bytes(threads: int) -> int:
    return _WINDOW_BYTES * threads


class _InFlight(NamedTuple):
    encoder: ArrayEncoder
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
        # The rows of the array that is being written, less their last field.
        self._rows: list[tuple[int, int, int, int, bytes]] = []
        # The raw bytes written so far, by the kind of their chunks.
        self.raw_bytes: Counter[int] = Counter()

    def add(self, plan: ArrayPlan, path: str, copy: bool = False) -> None:
        """Chunks of the array may still be in flight on return. With `copy`, they no longer need its memory."""
        layout, threads = plan.choice.layout, self._workers.threads
        encoder, chunk_bytes = ArrayEncoder(plan, copy), layout.chunk_bytes
        if not layout.grid.count:
            self._in_flight.append(_InFlight(encoder, path, 0, None))
        for index in range(layout.grid.count):
            while len(self._in_flight) > _WINDOW_CHUNKS * threads or (
                self._in_flight_bytes > window_bytes(threads) and len(self._in_flight) > threads
            ):
                self._write_next()
            task = self._workers.submit(partial(encoder.encode, index), chunk_bytes)
            self._in_flight.append(_InFlight(encoder, path, index, task))
            self._in_flight_bytes += chunk_bytes
        if encoder.holds_copies and layout.nbytes > window_bytes(threads):
            self.drain()  # Frees this copy before the next one is made.

    def add_run(self, run: SmallRun) -> None:
        self.drain()
        write_run(run, self._container, self._catalog, self._progress)
        self.raw_bytes[WHOLE] += run.nbytes

    def drain(self) -> None:
        while self._in_flight:
            self._write_next()

    def _write_next(self) -> None:
        encoder, path, index, task = self._in_flight.popleft()
        container, plan = self._container, encoder.plan
        try:
            chunk = task.result() if task else None
            if index == 0:
                layout = plan.choice.layout.as_blob() if self._needs_base(encoder, chunk) else plan.choice.layout
                self._layout, self._rows = container.begin_array(path, layout, plan.attributes), []
            if chunk is not None:
                offset = container.write_chunk(index, chunk.data, chunk.crc32c)
                self._rows.append((offset, len(chunk.data), chunk.crc32c, chunk.kind, chunk.digest))
            if len(self._rows) == self._layout.grid.count:
                rows = [Row(*row, start) for row, start in zip(self._rows, container.end_array(), strict=True)]
                self._catalog.add_array(self._layout, rows, plan.base_name)
        except CheckpointError as error:
            raise naming_tensor(error, "save", plan.tensor) from error.__cause__
        except OSError as error:
            raise naming_tensor(storage_error(error, f"write {container.label!r}"), "save", plan.tensor) from error
        if chunk is not None:
            self._in_flight_bytes -= self._layout.chunk_bytes
            self.raw_bytes[chunk.kind] += chunk.raw_bytes
            self._progress.advance(chunk.raw_bytes)

    def _needs_base(self, encoder: ArrayEncoder, first: EncodedChunk | None) -> bool:
        """Whether any chunk uses the base. It decides where the first one goes, so later ones may be coded twice."""
        if encoder.base is None or first is None:
            return False
        if first.kind != WHOLE:
            return True
        layout = encoder.plan.choice.layout
        started = [entry.task for entry in self._in_flight if entry.encoder is encoder and entry.task]
        rest = range(1 + len(started), layout.grid.count)
        chunks = itertools.chain(
            (task.result() for task in started),
            self._workers.map((partial(encoder.encode, index), layout.chunk_bytes) for index in rest),
        )
        if any(chunk.kind != WHOLE for chunk in chunks):
            return True
        encoder.base = None
        return False
