"""Arrays that lie in C order in a run of bytes, and so can be read by any range."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from ..format.dtypes import DType, NDArray, as_bytes
from ..format.grid import Box, Grid, Shape, flat_span, intersect, relative, row_grid
from ..storage.files import Extent, File
from .array import Array, part


class FlatArray(Array):
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.dtype = dtype
        self.grid = row_grid(shape, dtype.itemsize)

    @abstractmethod
    def _read_run(self, start: int, out: NDArray) -> None:
        """Fill `out`, which is contiguous, with the elements from position `start` on."""

    def read_box(self, box: Box, out: NDArray) -> None:
        start, stop = flat_span(box, self.shape)
        if stop - start == out.size and out.flags.c_contiguous:
            self._read_run(start, out)
            return
        for index in self.grid.overlapping(box):  # By chunk, to bound the memory that a narrow column takes.
            common = intersect(box, self.grid.box(index))
            start, stop = flat_span(common, self.shape)
            run = np.empty(stop - start, self.dtype.carrier)
            self._read_run(start, run)
            strides = [run.itemsize * int(np.prod(self.shape[axis + 1 :])) for axis in range(len(box))]
            target = part(out, relative(common, box))
            target[...] = np.ndarray(target.shape, run.dtype, run, strides=strides)


class FileArray(FlatArray):
    """Uncompressed little-endian values in a foreign file."""

    def __init__(self, file: File, offset: int, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self._file = file
        self._offset = offset
        self.remote = file.is_remote

    def extents(self, box: Box) -> Iterable[Extent]:
        for index in self.grid.overlapping(box):
            span = flat_span(intersect(box, self.grid.box(index)), self.shape)
            yield Extent(self._file, *(self._offset + position * self.dtype.itemsize for position in span))

    def _read_run(self, start: int, out: NDArray) -> None:
        self._file.read_into(self._offset + start * self.dtype.itemsize, as_bytes(out))
        self._file.confirm_unchanged()

    def prepared(self, grid: Grid) -> Array:
        return self if grid.contiguous else super().prepared(grid)

    @property
    def mappable(self) -> bool:
        return self._offset % min(8, self.dtype.itemsize) == 0

    def map(self) -> NDArray:
        self._file.confirm_unchanged()
        return map_values(self._file, self._offset, self)


def map_values(file: File, offset: int, array: Array) -> NDArray:
    if not array.nbytes:
        return np.empty(array.shape, array.dtype.carrier)
    return file.map(offset, array.nbytes).view(array.dtype.carrier).reshape(array.shape)
