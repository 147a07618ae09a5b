"""Encodes chunks on the threads while the calling thread writes the finished ones, in order."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from functools import partial
from typing import Any, NamedTuple

from ..arrays.array import Array, MemoryArray
from ..arrays.stored import StoredArray
from ..codecs.chunk import encode_stretch
from ..codecs.extension import recycle
from ..containers.base import ContainerWriter
from ..delta.encoding import OvertakenBase, encode_against
from ..errors import CheckpointError, naming_tensor, storage_error
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import as_bytes
from ..format.grid import Box
from ..format.layout import Layout
from ..format.table import WHOLE
from ..parallel import STRETCH_BYTES, Task, Workers, check_cancelled, stretch_length
from ..progress import Progress
from .catalog import Catalog
from .options import Choice
from .small_tensors import SmallRun, write_run


class EncodedStretch(NamedTuple):
    """Consecutive chunks of one kind."""

    kind: int
    stored: list[Bytes]
    crc32cs: list[int]
    digests: list[bytes]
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

    @property
    def blob_layout(self) -> Layout:
        return self.plan.choice.layout.as_blob("sparse" if isinstance(self.base, OvertakenBase) else "grouped")

    def is_coded(self, index: int) -> bool:
        return isinstance(self.base, OvertakenBase) and self.base.chunks[index].kind != WHOLE

    def encode(self, index: int, box: Box) -> EncodedStretch:
        """`index` is that of the first chunk. With a base, a stretch is one chunk."""
        (layout, level), base = self.plan.choice, self.base
        if isinstance(base, OvertakenBase):
            assert base.grid == layout.grid
            kind, data, values_digest = base.chunks[index]
            if kind != WHOLE:
                return EncodedStretch(kind, [data], [crc32c(data)], [values_digest], base.bytes_of(index))
            base = None
        values = self.array.values(box)
        if not values.flags.c_contiguous:
            values = values.copy()
        if base is not None and (not box or box[0].start < base.shape[0]):
            values_digest = digest(as_bytes(values))
            kind, data = encode_against(base, box, values, values_digest, layout, level)
            return EncodedStretch(kind, [data], [crc32c(data)], [values_digest], values.nbytes)
        stored, crc32cs, digests = [], [], []
        for raw, data in encode_stretch(layout.codec, level, values, layout.chunks):
            stored.append(data)
            crc32cs.append(crc32c(data))
            digests.append(digest(raw))
        return EncodedStretch(WHOLE, stored, crc32cs, digests, values.nbytes)


# Raw bytes and stretches in flight for each thread: enough to ride out a slow write.
_WINDOW_BYTES = 2 * STRETCH_BYTES
_WINDOW_STRETCHES = 64


def window_bytes(threads: int) -> int:
    return _WINDOW_BYTES * threads


class _InFlight(NamedTuple):
    encoder: ArrayEncoder
    path: str
    indexes: range
    # None for an empty array, which has no chunk.
    task: Task[EncodedStretch] | None


class Pipeline:
    def __init__(self, container: ContainerWriter, catalog: Catalog, workers: Workers, progress: Progress) -> None:
        self._container = container
        self._catalog = catalog
        self._workers = workers
        self._progress = progress
        self._in_flight: deque[_InFlight] = deque()
        self._in_flight_bytes = 0
        # The rows of the array that is being written, by column, less the last.
        self._columns: list[list[Any]] = []
        # The raw bytes written so far, by the kind of their chunks.
        self.raw_bytes: Counter[int] = Counter()

    def add(self, plan: ArrayPlan, path: str, copy: bool = False) -> None:
        """Chunks of the array may still be in flight on return. With `copy`, they no longer need its memory."""
        layout, threads, in_flight = plan.choice.layout, self._workers.threads, self._in_flight
        encoder, chunk_bytes, window = ArrayEncoder(plan, copy), layout.chunk_bytes, window_bytes(threads)
        if not layout.grid.count:
            in_flight.append(_InFlight(encoder, path, range(0), None))
        most = 1
        if plan.base is None and layout.grid.count > 1:
            most = stretch_length(chunk_bytes, self._progress.total or layout.nbytes, threads)
        for indexes, box in layout.grid.stretches(most):
            while len(in_flight) > threads and (
                self._in_flight_bytes > window or len(in_flight) > _WINDOW_STRETCHES * threads
            ):
                self._write_next()
            nbytes = len(indexes) * chunk_bytes
            job = partial(encoder.encode, indexes.start, box)
            task = self._workers.submit(job, 0 if encoder.is_coded(indexes.start) else nbytes)
            in_flight.append(_InFlight(encoder, path, indexes, task))
            self._in_flight_bytes += nbytes
        if encoder.holds_copies and layout.nbytes > STRETCH_BYTES * threads:
            self.drain()  # Frees this copy before the next one is made.

    def add_stored(self, array: StoredArray, path: str, attributes: dict[str, Any], counterpart: str | None) -> None:
        """Copy an array of the same kind of container, with no coding."""
        self.drain()
        container, rows = self._container, list(map(array.row, range(array.grid.count)))
        layout, offsets = container.begin_array(path, array.layout, attributes), []
        for index, row in enumerate(rows):
            check_cancelled()
            offsets += container.write_chunks(range(index, index + 1), [array.stored_chunk(index)], [row.crc32c])
        same = [[getattr(row, field) for row in rows] for field in ("length", "crc32c", "kind", "digest")]
        self._catalog.add_array(layout, [offsets, *same, container.end_array()], counterpart)

    def add_run(self, run: SmallRun) -> None:
        self.drain()
        write_run(run, self._container, self._catalog, self._progress)
        self.raw_bytes[WHOLE] += run.nbytes

    def drain(self) -> None:
        while self._in_flight:
            self._write_next()

    def _write_next(self) -> None:
        encoder, path, indexes, task = self._in_flight.popleft()
        container, plan = self._container, encoder.plan
        try:
            stretch = task.result() if task else None
            if indexes.start == 0:
                layout = encoder.blob_layout if self._needs_base(encoder, stretch) else plan.choice.layout
                self._layout, self._columns = container.begin_array(path, layout, plan.attributes), [[], [], [], [], []]
            if stretch is not None:
                offsets, lengths, crc32cs, kinds, digests = self._columns
                offsets += container.write_chunks(indexes, stretch.stored, stretch.crc32cs)
                lengths += map(len, stretch.stored)
                crc32cs += stretch.crc32cs
                kinds += [stretch.kind] * len(indexes)
                digests += stretch.digests
            if indexes.stop == self._layout.grid.count:
                self._catalog.add_array(self._layout, [*self._columns, container.end_array()], plan.base_name)
        except CheckpointError as error:
            raise naming_tensor(error, "save", plan.tensor) from error.__cause__
        except OSError as error:
            raise naming_tensor(storage_error(error, f"write {container.label!r}"), "save", plan.tensor) from error
        if stretch is not None:
            recycle(stretch.stored)
            self._in_flight_bytes -= len(indexes) * self._layout.chunk_bytes
            self.raw_bytes[stretch.kind] += stretch.raw_bytes
            self._progress.advance(stretch.raw_bytes)

    def _needs_base(self, encoder: ArrayEncoder, first: EncodedStretch | None) -> bool:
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
            self._workers.map((partial(encoder.encode, at, layout.grid.box(at)), layout.chunk_bytes) for at in rest),
        )
        if any(chunk.kind != WHOLE for chunk in chunks):
            return True
        encoder.base = None
        return False
