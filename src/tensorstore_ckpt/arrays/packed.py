"""Elements narrower than a byte. They are stored as one stream of bits, least significant first."""

from __future__ import annotations

import math

import numpy as np

from ..format.dtypes import DType, NDArray
from ..format.grid import Shape, ceil_div
from .array import Array
from .flat import FlatArray
from .recent import remembering

# Four elements of 2, 4 or 6 bits fill whole bytes.
_GROUP = 4


def packed_bytes(shape: Shape, bits: int) -> int:
    return ceil_div(math.prod(shape) * bits, 8)


def pack(elements: NDArray, bits: int) -> NDArray:
    """From one element per byte to the stream."""
    groups = np.zeros((ceil_div(elements.size, _GROUP), _GROUP), np.uint8)
    groups.reshape(-1)[: elements.size] = elements.reshape(-1) & ((1 << bits) - 1)
    words = np.zeros(len(groups), "<u4")
    for place in range(_GROUP):
        words |= groups[:, place].astype("<u4") << (place * bits)
    return words.view(np.uint8).reshape(-1, 4)[:, : bits // 2].reshape(-1)[: packed_bytes(elements.shape, bits)]


def unpack(stream: NDArray, bits: int) -> NDArray:
    """From the stream to one element per byte, in whole groups."""
    group_bytes = bits // 2
    padded = np.zeros((ceil_div(len(stream), group_bytes), group_bytes), np.uint8)
    padded.reshape(-1)[: len(stream)] = stream
    words = np.zeros(len(padded), "<u4")
    for place in range(group_bytes):
        words |= padded[:, place].astype("<u4") << (place * 8)
    elements = np.zeros(len(words), "<u4")
    for place in range(_GROUP):
        elements |= (words >> (place * bits) & ((1 << bits) - 1)) << (place * 8)
    return elements.view(np.uint8)


class UnpackedArray(FlatArray):
    def __init__(self, stream: Array, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self._stream = remembering(stream)

    def _read_run(self, start: int, out: NDArray) -> None:
        bits, skip = self.dtype.bits, start % _GROUP
        stream = self._stream.values((slice((start - skip) * bits // 8, ceil_div((start + out.size) * bits, 8)),))
        out[...] = unpack(stream, bits)[skip : skip + out.size].reshape(out.shape)
