"""The small interface behind which stored, foreign and live arrays look alike. Values are carriers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from ..errors import UnsupportedError
from ..format.dtypes import DType, NDArray
from ..format.grid import Box, Grid, Shape, box_shape, intersect, relative, row_grid, whole_box
from ..storage.files import Extent


def part(values: NDArray, box: Box) -> NDArray:
    """A view of a box, which is an array even with no axes."""
    return values[box] if box else values


class Array(ABC):
    dtype: DType
    # The units in which the array is best read.
    grid: Grid
    # Whether the grid is a checkpoint's, which a copy should keep.
    keeps_grid = False
    # Whether the values are live memory, which its owner may change.
    mutable = False
    # Whether reads go to a server, and so gain from announcing their `extents`.
    remote = False

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def size(self) -> int:
        return math.prod(self.grid.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.grid.shape) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.grid.chunks) * self.dtype.itemsize

    def bytes_of(self, index: int) -> int:
        """The size of one chunk, which at an edge is less than `chunk_bytes`."""
        return math.prod(box_shape(self.grid.box(index))) * self.dtype.itemsize

    @abstractmethod
    def read_box(self, box: Box, out: NDArray) -> None:
        """Fill `out`, of any strides, on the calling thread."""

    def read_chunk(self, index: int, out: NDArray) -> None:
        self.read_box(self.grid.box(index), out)

    def read_stretch(self, indexes: range, box: Box, out: NDArray) -> None:
        """For one of `Grid.stretches`."""
        if len(indexes) == 1:
            self.read_chunk(indexes.start, out)
        else:
            for index in indexes:
                self.read_chunk(index, out[relative(self.grid.box(index), box)])

    def chunk_values(self, index: int) -> NDArray:
        """A whole chunk. It may be shared, so do not change it."""
        return self.values(self.grid.box(index))

    def values(self, box: Box | None = None) -> NDArray:
        """A box, or everything. It may be a view of live memory, so do not change it."""
        box = whole_box(self.shape) if box is None else box
        out = np.empty(box_shape(box), self.dtype.carrier)
        if out.size:
            self.read_box(box, out)
        return out

    def prepared(self, grid: Grid) -> Array:
        """These values in a form from which each chunk of `grid` is cheap to read. It may hold them all in memory."""
        return self if grid == self.grid else MemoryArray(self.values(), self.dtype)

    def resident(self) -> Array:
        """These values in a form from which any box can be read many times."""
        return self

    def extents(self, box: Box) -> Iterable[Extent]:
        """The bytes that reading a box takes, in order, as far as they are known."""
        return ()

    def digest(self, index: int) -> bytes | None:
        """The digest of a chunk, if it is known with no read of the values."""
        return None

    def stored_bytes(self) -> int:
        return self.nbytes

    @property
    def mappable(self) -> bool:
        return False

    def map(self) -> NDArray:
        """A copy-on-write view of the file, if `mappable`."""
        raise UnsupportedError("The array cannot be mapped.")


class ChunkedArray(Array):
    """An array that can only be read in whole chunks."""

    @abstractmethod
    def _decode_chunk(self, index: int, out: NDArray) -> None:
        """Fill `out`, which is contiguous."""

    def read_chunk(self, index: int, out: NDArray) -> None:
        if out.flags.c_contiguous:
            self._decode_chunk(index, out)
        else:
            out[...] = self.chunk_values(index)

    def read_box(self, box: Box, out: NDArray) -> None:
        for index in self.grid.overlapping(box):
            chunk_box = self.grid.box(index)
            common = intersect(box, chunk_box)
            target = part(out, relative(common, box))
            if common == chunk_box:
                self.read_chunk(index, target)
            else:
                target[...] = self.chunk_values(index)[relative(common, chunk_box)]

    def chunk_values(self, index: int) -> NDArray:
        chunk = np.empty(box_shape(self.grid.box(index)), self.dtype.carrier)
        self._decode_chunk(index, chunk)
        return chunk


class MemoryArray(Array):
    """Live memory, with any strides."""

    mutable = True

    def __init__(self, carrier: NDArray, dtype: DType) -> None:
        self.dtype = dtype
        self.grid = row_grid(carrier.shape, dtype.itemsize)
        self.carrier = carrier

    def values(self, box: Box | None = None) -> NDArray:
        return self.carrier if box is None else part(self.carrier, box)

    def read_box(self, box: Box, out: NDArray) -> None:
        out[...] = part(self.carrier, box)

    def prepared(self, grid: Grid) -> Array:
        return self


def fill_region(array: Array, box: Box, out: NDArray) -> None:
    """`read_box` for a box that may reach past the end of the first axis. Those rows are zero."""
    inside = intersect(box, whole_box(array.shape))
    if inside != box:
        out[...] = 0
    if 0 not in box_shape(inside):
        array.read_box(inside, part(out, relative(inside, box)))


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


_REMEMBERED = 4


def remembering(array: Array) -> Array:
    """The same values, with the last few chunks kept."""
    return _Remembering(array) if isinstance(array, ChunkedArray) and not isinstance(array, _Remembering) else array


class _Remembering(ChunkedArray):
    def __init__(self, array: Array) -> None:
        self.dtype, self.grid = array.dtype, array.grid
        self._array = array
        # Replaced and never changed, so that threads need no lock.
        self._recent: tuple[tuple[int, NDArray], ...] = ()

    def chunk_values(self, index: int) -> NDArray:
        values = dict(self._recent).get(index)
        if values is None:
            values = self._array.chunk_values(index)
            self._recent = ((index, values), *self._recent[: _REMEMBERED - 1])
        return values

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        out[...] = self.chunk_values(index)
