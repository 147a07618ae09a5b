"""An array with its mantissas rounded. Each chunk is rounded by the thread that reads it."""

from __future__ import annotations

from collections.abc import Iterable

from ..arrays.array import Array
from ..codecs.mantissa import round_mantissas
from ..format.dtypes import NDArray
from ..format.grid import Box, Grid, whole_box
from ..storage.files import Extent


class RoundedArray(Array):
    def __init__(self, source: Array, mantissa_bits: int) -> None:
        self.dtype, self.grid, self.keeps_grid = source.dtype, source.grid, source.keeps_grid
        self.mutable, self.remote = source.mutable, source.remote
        self._source, self._bits = source, mantissa_bits

    def extents(self, box: Box) -> Iterable[Extent]:
        return self._source.extents(box)

    def values(self, box: Box | None = None) -> NDArray:
        values = self._source.values(whole_box(self.shape) if box is None else box)
        return round_mantissas(values, self.dtype, self._bits)

    def read_box(self, box: Box, out: NDArray) -> None:
        out[...] = self.values(box)

    def resident(self) -> Array:
        return self._over(self._source.resident())

    def prepared(self, grid: Grid) -> Array:
        return self._over(self._source.prepared(grid))

    def _over(self, source: Array) -> Array:
        # The pipeline takes any other object for a copy, and waits to free it.
        return self if source is self._source else RoundedArray(source, self._bits)
