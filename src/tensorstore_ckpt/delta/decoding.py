"""A stored array that needs its base. All that comes from the base is checked against its digest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from ..arrays.array import Array, fill_region, part, remembering
from ..arrays.stored import StoredArray
from ..caching import cached_property
from ..codecs import residual, sparse
from ..containers.base import ArrayEntry, ContainerReader
from ..containers.chunk_table import ChunkTable
from ..errors import CheckpointError, naming_tensor
from ..format.checksums import digest
from ..format.dtypes import NDArray, as_bytes
from ..format.grid import Grid, intersect, whole_box
from ..format.table import RESIDUAL, SAME, WHOLE, Row
from ..storage.files import Extent
from .link import BaseLink

# By the name in a layout's `residual`.
_DECODERS = {"grouped": residual.decode, "sparse": sparse.decode}


class DeltaArray(StoredArray):
    def __init__(
        self,
        name: str,
        entry: ArrayEntry,
        container: ContainerReader,
        table: ChunkTable,
        link: BaseLink,
        base: tuple[str, int],
    ) -> None:
        """`base` has the counterpart's name, and this array's number among its tensor's."""
        super().__init__(name, entry, container, table)
        self._link = link
        self.base_name, self._array_number = base
        self.remote |= link.remote

    @cached_property
    def counterpart(self) -> tuple[int, Array]:
        return self._link.counterpart(self.base_name, self._array_number, self)

    @cached_property
    def _base(self) -> Array:
        base = self.counterpart[1].resident()
        # Where the grids differ, each link of a chain would otherwise double the chunks to decode.
        return base if base.grid.chunks == self.grid.chunks else remembering(base)

    def resident(self) -> Array:
        """A base that can only be fetched whole is fetched now: once, and on the caller's thread."""
        with contextlib.suppress(CheckpointError):  # The read itself meets it again, and names its tensor.
            _ = self._base
        return self

    def prepared(self, grid: Grid) -> Array:
        self.resident()
        return super().prepared(grid)

    @property
    def unchanged(self) -> bool:
        rows = map(self.row, range(self.grid.count))
        return all(row.kind == SAME for row in rows) and self.counterpart[1].shape == self.shape

    def changes(self, index: int) -> sparse.Changes:
        """Of a residual chunk of an array with sparse residuals. It needs no base."""
        try:
            return sparse.changes_of(self._read_stored(index, self.row(index)), self.bytes_of(index), self.dtype)
        except ValueError as error:
            raise self._damage(index, f"does not decode ({error})") from None

    def _chunk_extents(self, index: int, row: Row) -> Iterable[Extent]:
        yield from super()._chunk_extents(index, row)
        if row.kind != WHOLE and (base := self.counterpart[1]).remote:
            yield from base.extents(intersect(self.grid.box(index), whole_box(base.shape)))

    def _decode_row(self, index: int, row: Row, out: NDArray) -> None:
        if row.kind == SAME:
            fill_region(self._base, self.grid.box(index), out)
        elif row.kind == RESIDUAL:
            stored, base = self._read_stored(index, row), np.empty_like(out)
            fill_region(self._base, self.grid.box(index), base)
            try:
                if not _DECODERS[str(self.layout.residual)](stored, base, self.dtype, out):
                    raise self._wrong_values(index)
            except ValueError as error:
                raise self._damage(index, f"does not decode ({error})") from None
        else:
            super()._decode_row(index, row, out)
            return
        if digest(as_bytes(out)) != row.digest:
            raise self._wrong_values(index)

    def _wrong_values(self, index: int) -> CheckpointError:
        if self._link.confirmed:
            return self._damage(index, "does not match its digest")
        return self._link.mismatch(f"its {self.base_name!r} has other values, in chunk {index}")

    @property
    def mappable(self) -> bool:
        return self.unchanged and self.counterpart[1].mappable

    def map(self) -> NDArray:
        values = self.counterpart[1].map()
        if not self._link.confirmed:  # Nothing else would tell this base from a similar one.
            for index in range(self.grid.count):
                if digest(as_bytes(part(values, self.grid.box(index)))) != self.digest(index):
                    raise naming_tensor(self._wrong_values(index), "map", self._name)
        return values
