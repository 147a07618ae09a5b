"""Arrays that lie in a file with any strides, read in bounded memory."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from ..format.dtypes import DType, NDArray, as_bytes
from ..format.grid import Box, Grid, Shape, row_grid
from ..storage.files import File
from .array import Array, ChunkedArray

_MOST_READ_BYTES = 4 << 20
# To read a shorter gap is quicker than to make another call.
_LEAST_GAP_BYTES = 16 << 10
_BAND_BYTES = 24 << 20
_BANDS_KEPT = 2


def span_of(shape: Shape, strides: Shape) -> int:
    """The number of elements from the first of an array to its last."""
    return 0 if 0 in shape else 1 + sum([(length - 1) * step for length, step in zip(shape, strides, strict=True)])


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for length, step in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and step != expected:
            return 0 in shape
        expected *= length
    return True


class StridedArray(Array):
    """`strides` count elements and are not negative. `decode` turns a run of stored elements into values, in place."""

    def __init__(
        self, file: File, offset: int, shape: Shape, strides: Shape, dtype: DType, decode: Callable[[NDArray], None]
    ) -> None:
        self.dtype, self._file, self._offset, self._decode = dtype, file, offset, decode
        self._strides = tuple([step if length > 1 else 0 for length, step in zip(shape, strides, strict=True)])
        moving = [step for step in self._strides if step]
        self._is_by_rows = moving == sorted(moving, reverse=True)
        # The chunks follow the order of the file.
        axes = sorted(range(len(shape)), key=lambda axis: 0 if self._is_by_rows else -self._strides[axis])
        chunks = row_grid(tuple([shape[axis] for axis in axes]), dtype.itemsize).chunks
        self.grid = Grid(shape, tuple([chunks[axes.index(axis)] for axis in range(len(shape))]))

    def read_box(self, box: Box, out: NDArray) -> None:
        if out.size:
            self._fill(sum([part.start * step for part, step in zip(box, self._strides, strict=True)]), out)
            self._file.confirm_unchanged()

    def _fill(self, start: int, out: NDArray) -> None:
        size = self.dtype.itemsize
        strides = [step if length > 1 else 0 for length, step in zip(out.shape, self._strides, strict=True)]
        step = max(strides, default=0)
        runs, length = 1, span_of(out.shape, tuple(strides))
        if step:
            axis = strides.index(step)
            inner = length - (out.shape[axis] - 1) * step
            if (step - inner) * size >= _LEAST_GAP_BYTES:
                runs, length, strides[axis] = out.shape[axis], inner, inner
            if runs * length * size > _MOST_READ_BYTES:
                half = out.shape[axis] // 2
                first, second = np.split(out, [half], axis)
                self._fill(start, first)
                self._fill(start + half * step, second)
                return
        stored = np.empty(runs * length, self.dtype.carrier)
        for number, run in enumerate(as_bytes(stored).reshape(runs, -1)):
            self._file.read_into(self._offset + (start + number * step) * size, run)
        self._decode(stored)
        out[...] = np.ndarray(out.shape, stored.dtype, stored, strides=[stride * size for stride in strides])

    def prepared(self, grid: Grid) -> Array:
        if grid == self.grid or (grid.contiguous and self._is_by_rows):
            return self
        return _Bands(self) if grid.contiguous else super().prepared(grid)


class _Bands(ChunkedArray):
    """A row of a transposed array is spread over all its file, so very many rows are read at once."""

    def __init__(self, array: Array) -> None:
        self.dtype, self.grid = array.dtype, row_grid(array.shape, array.dtype.itemsize, _BAND_BYTES)
        self._array, self._lock = array, threading.Lock()
        self._kept: dict[int, NDArray] = {}

    def chunk_values(self, index: int) -> NDArray:
        with self._lock:  # Threads that are at one band together would each read it.
            if index not in self._kept:
                if len(self._kept) == _BANDS_KEPT:
                    del self._kept[next(iter(self._kept))]
                self._kept[index] = self._array.values(self.grid.box(index))
            return self._kept[index]

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        out[...] = self.chunk_values(index)
