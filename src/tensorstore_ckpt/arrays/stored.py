"""One array in a checkpoint of ours. Nothing reaches a decoder, or the caller, unchecked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from ..codecs.chunk import decode_chunk, decode_stretch
from ..containers.base import ArrayEntry, ContainerReader
from ..containers.chunk_table import ChunkTable
from ..errors import CheckpointError, CorruptError, damaged, naming_tensor
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import DTYPES, NDArray, as_bytes
from ..format.grid import Box, box_shape, flat_span
from ..format.table import WHOLE, Row
from ..storage.addresses import is_remote
from ..storage.files import Extent
from .array import ChunkedArray
from .flat import map_values


class StoredArray(ChunkedArray):
    keeps_grid = True

    def __init__(self, name: str, entry: ArrayEntry, container: ContainerReader, table: ChunkTable) -> None:
        self.dtype = DTYPES[entry.layout.dtype]
        self.grid = entry.layout.grid
        self.layout = entry.layout
        self._name = name
        self._entry = entry
        self._container = container
        self._table = table
        # No codec grows a chunk by this much.
        self._longest_chunk = 2 * self.layout.chunk_bytes + 1024
        self.remote = is_remote(container.path)

    def row(self, index: int) -> Row:
        return self._table.row(self._entry.first_row + index)

    def digest(self, index: int) -> bytes:
        return self.row(index).digest

    def stored_bytes(self) -> int:
        return sum(self.row(index).length for index in range(self.grid.count))

    def extents(self, box: Box) -> Iterable[Extent]:
        indexes = list(self.grid.overlapping(box))
        if indexes:
            self._table.load(self._entry.first_row + indexes[0], self._entry.first_row + indexes[-1])
        return (extent for index in indexes for extent in self._chunk_extents(index, self.row(index)))

    def own_extents(self, index: int) -> Iterable[Extent]:
        """Of one chunk and not its base, for one who goes through the whole checkpoint."""
        self._table.load_all()
        return StoredArray._chunk_extents(self, index, self.row(index))

    def _chunk_extents(self, index: int, row: Row) -> Iterable[Extent]:
        if 0 < row.length <= self._longest_chunk:
            file, start = self._container.locate(self._entry, index, row)
            yield Extent(file, start + row.offset, start + row.offset + row.length)

    def read_stretch(self, indexes: range, box: Box, out: NDArray) -> None:
        """Each chunk is a read of its own. One read for all measures slower, as it overflows the CPU's cache."""
        if len(indexes) > 1 and self.layout.placement in ("chunks", "shards") and out.flags.c_contiguous:
            first = self._entry.first_row
            with contextlib.suppress(CheckpointError, ValueError):  # Chunk by chunk it is met again, and named.
                rows = self._table.span(first + indexes.start, first + indexes.stop)
                if {row.kind for row in rows} == {WHOLE}:
                    stored = map(self._read_stored, indexes, rows)
                    return decode_stretch(self.layout.codec, stored, out, self.grid.chunks)
        super().read_stretch(indexes, box, out)

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        try:
            self._decode_row(index, self.row(index), out)
        except CheckpointError as error:
            raise naming_tensor(error, "read", self._name) from error.__cause__

    def _decode_row(self, index: int, row: Row, out: NDArray) -> None:
        if row.kind != WHOLE:
            raise self._damage(index, "is of an unknown kind")
        if self.layout.codec == "none":
            self._read_stored(index, row, as_bytes(out))
            return
        stored = self._read_stored(index, row)
        try:
            decode_chunk(self.layout.codec, stored, out, self.grid.chunks)
        except ValueError as error:
            raise self._damage(index, f"does not decode ({error})") from None

    def _read_stored(self, index: int, row: Row, into: NDArray | None = None) -> NDArray:
        if row.length > self._longest_chunk or (into is not None and row.length != len(into)):
            raise self._damage(index, "has an impossible length")
        file, start = self._container.locate(self._entry, index, row)
        if into is None:
            into = file.view(start + row.offset, row.length)
        else:
            file.read_into(start + row.offset, into)
        if crc32c(into) != row.crc32c:
            raise self._damage(index, "fails its checksum")
        return into

    def stored_chunk(self, index: int) -> Bytes:
        """As it lies in the file, and checked against its checksum."""
        row = self.row(index)
        return self._read_stored(index, row) if row.length else b""

    def verify_chunk(self, index: int) -> None:
        """Decode a chunk and compare it with the digest taken when it was saved."""
        values = np.empty(box_shape(self.grid.box(index)), self.dtype.carrier)
        self._decode_chunk(index, values)
        self.check_digest(index, values)

    def check_digest(self, index: int, values: NDArray) -> None:
        if digest(as_bytes(values)) != self.digest(index):
            raise naming_tensor(self._damage(index, "does not match its digest"), "read", self._name)

    @property
    def mappable(self) -> bool:
        return self.layout.placement == "flat"

    def map(self) -> NDArray:
        if not self.grid.count:
            return self.values()
        try:
            last = self.grid.count - 1
            offsets = [flat_span(self.grid.box(index), self.shape)[0] * self.dtype.itemsize for index in (0, last)]
            if [self.row(0).offset, self.row(last).offset] != offsets:
                raise self._damage(last, "is out of place")
            file, start = self._container.locate(self._entry, 0, self.row(0))
            # Another tool's archive may leave the values unaligned, which crashes vector code.
            return self.values() if start % min(8, self.dtype.itemsize) else map_values(file, start, self)
        except CheckpointError as error:
            raise naming_tensor(error, "map", self._name) from error.__cause__

    def _damage(self, index: int, cause: str) -> CorruptError:
        return damaged(self._container.label, f"chunk {index} of this tensor {cause}")
