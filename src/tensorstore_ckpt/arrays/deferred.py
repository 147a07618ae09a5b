"""Live values that must be copied before they can be read, such as those on a GPU."""

from __future__ import annotations

from collections.abc import Callable

from ..format.dtypes import DType, NDArray
from ..format.grid import Box, Grid, Shape, row_grid
from .array import Array, MemoryArray, part


class DeferredArray(Array):
    """Keeps no copy, so that a save holds one such tensor at a time. Call `prepared` before reading chunks."""

    mutable = True

    def __init__(self, fetch: Callable[[], NDArray], shape: Shape, dtype: DType) -> None:
        self.dtype = dtype
        self.grid = row_grid(shape, dtype.itemsize)
        self._fetch = fetch

    def values(self, box: Box | None = None) -> NDArray:
        return self._fetch() if box is None else part(self._fetch(), box)

    def read_box(self, box: Box, out: NDArray) -> None:
        out[...] = self.values(box)

    def resident(self) -> Array:
        return MemoryArray(self._fetch(), self.dtype)

    def prepared(self, grid: Grid) -> Array:
        return self.resident()
