"""Packed, sparse and quantized tensors, each read as the elements that it stands for.

Elements narrower than a byte are stored as one stream of bits, least significant first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..caching import cached_property
from ..codecs.quantization import dequantize
from ..errors import CorruptError
from ..format.dtypes import DTYPES, DType, NDArray
from ..format.encodings import Quantized
from ..format.grid import Box, Grid, Shape, ceil_div, row_grid
from .array import Array, remembering
from .cast import convert, largest_finite
from .flat import FlatArray

# Four elements of 2, 4 or 6 bits fill whole bytes.
_GROUP = 4


def packed_bytes(shape: Shape, bits: int) -> int:
    return ceil_div(math.prod(shape) * bits, 8)


def pack(elements: NDArray, bits: int) -> NDArray:
    """From one element per byte to the stream."""
    groups = np.zeros((ceil_div(elements.size, _GROUP), _GROUP), np.uint8)
    groups.reshape(-1)[: elements.size] = elements.reshape(-1) & ((1 << bits) - 1)
    words = np.zeros(len(groups), "<u4")
    for position in range(_GROUP):
        words |= groups[:, position].astype("<u4") << (position * bits)
    return words.view(np.uint8).reshape(-1, 4)[:, : bits // 2].reshape(-1)[: packed_bytes(elements.shape, bits)]


def unpack(stream: NDArray, bits: int) -> NDArray:
    """From the stream to one element per byte, in whole groups."""
    group_bytes = bits // 2
    padded = np.zeros((ceil_div(len(stream), group_bytes), group_bytes), np.uint8)
    padded.reshape(-1)[: len(stream)] = stream
    words = np.zeros(len(padded), "<u4")
    for position in range(group_bytes):
        words |= padded[:, position].astype("<u4") << (position * 8)
    elements = np.zeros(len(words), "<u4")
    for position in range(_GROUP):
        elements |= (words >> (position * bits) & ((1 << bits) - 1)) << (position * 8)
    return elements.view(np.uint8)


class UnpackedArray(FlatArray):
    def __init__(self, stream: Array, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self._stream = remembering(stream)

    def _read_run(self, start: int, out: NDArray) -> None:
        bits, skip = self.dtype.bits, start % _GROUP
        stream = self._stream.values((slice((start - skip) * bits // 8, ceil_div((start + out.size) * bits, 8)),))
        out[...] = unpack(stream, bits)[skip : skip + out.size].reshape(out.shape)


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


class DequantizedArray(FlatArray):
    def __init__(self, encoding: Quantized, arrays: Sequence[Array]) -> None:
        super().__init__(encoding.shape, DTYPES[encoding.dtype])
        self._encoding = encoding
        self._arrays = [remembering(array) for array in arrays]

    @property
    def codes(self) -> Array:
        """One code per element, on one axis."""
        bits = self._encoding.bits
        return self._arrays[0] if bits == 8 else UnpackedArray(self._arrays[0], (self.size,), DTYPES[f"uint{bits}"])

    def _read_run(self, start: int, out: NDArray) -> None:
        group, stop = self._encoding.group, start + out.size
        groups = slice(start // group, (stop - 1) // group + 1)
        lengths: NDArray = np.diff(np.clip(np.arange(groups.start, groups.stop + 1) * group, start, stop))
        scales, zero_points = (array.values((groups,)).view(array.dtype.numpy) for array in self._arrays[1:])
        codes = self.codes.values((slice(start, stop),))
        values = dequantize(codes, scales.repeat(lengths), zero_points.repeat(lengths), largest_finite(self.dtype))
        out[...] = convert(values, self.dtype.numpy).view(self.dtype.carrier).reshape(out.shape)

    def resident(self) -> Array:
        return DequantizedArray(self._encoding, [array.resident() for array in self._arrays])

    def prepared(self, grid: Grid) -> Array:
        return self.resident() if grid.contiguous else super().prepared(grid)
