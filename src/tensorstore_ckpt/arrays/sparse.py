"""A sparse tensor, read as the dense one that it stands for."""

from __future__ import annotations

import numpy as np

from ..caching import cached_property
from ..errors import CorruptError
from ..format.dtypes import NDArray
from ..format.grid import Box, Shape, row_grid
from .array import Array


def check_indices(indices: NDArray, shape: Shape) -> None:
    for row, length in zip(indices.view(np.int64), shape, strict=False):
        if row.size and not 0 <= row.min() <= row.max() < length:
            raise CorruptError("A sparse tensor has an index outside its shape. Use another checkpoint.")


class DenseView(Array):
    def __init__(self, indices: Array, values: Array, shape: Shape) -> None:
        self.dtype = values.dtype
        self.grid = row_grid(shape, values.dtype.itemsize)
        self._stored = (indices, values)

    @cached_property
    def _entries(self) -> tuple[NDArray, NDArray]:
        indices, values = (array.values() for array in self._stored)
        check_indices(indices, self.shape)
        return indices.view(np.int64), values

    def read_box(self, box: Box, out: NDArray) -> None:
        indices, values = self._entries
        sparse_axes = box[: len(indices)]
        inside = np.ones(len(values), bool)
        for row, span in zip(indices, sparse_axes, strict=True):
            inside &= (span.start <= row) & (row < span.stop)
        values = values[(slice(None), *box[len(indices) :])][inside]
        positions = np.zeros(len(values), np.int64)
        for row, span in zip(indices, sparse_axes, strict=True):
            positions = positions * (span.stop - span.start) + row[inside] - span.start
        dense = np.zeros(out.shape, self.dtype.carrier)
        rows = dense.reshape(-1, *out.shape[len(indices) :])
        # Entries with equal coordinates add up. The first is assigned, which keeps its bits.
        first = np.zeros(len(values), bool)
        first[np.unique(positions, return_index=True)[1]] = True
        rows[positions[first]] = values[first]
        with np.errstate(all="ignore"):
            np.add.at(rows.view(self.dtype.numpy), positions[~first], values[~first].view(self.dtype.numpy))
        out[...] = dense
