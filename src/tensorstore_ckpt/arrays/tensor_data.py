"""A tensor as an encoding and its arrays, on its way into or out of a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from ..format.dtypes import DTYPES, DType
from ..format.encodings import CAST_FROM, Kind, Packed, Quantized, SparseCoo
from ..format.grid import Shape, ceil_div
from ..format.limits import within_limits
from .array import Array
from .encodings import DenseView, DequantizedArray, UnpackedArray, packed_bytes


class TensorData(NamedTuple):
    kind: Kind
    arrays: tuple[Array, ...]
    # Equal for tied tensors, as long as both are alive.
    identity: Hashable | None = None

    def dense(self) -> Array:
        """The tensor's elements."""
        if (encoding := self.kind.encoding) is None:
            return self.arrays[0]
        if isinstance(encoding, Packed):
            return UnpackedArray(self.arrays[0], encoding.shape, DTYPES[encoding.dtype])
        if isinstance(encoding, SparseCoo):
            return DenseView(self.arrays[0], self.arrays[1], encoding.shape)
        if isinstance(encoding, Quantized):
            return DequantizedArray(encoding, self.arrays)
        return self.arrays[0]

    @property
    def shape(self) -> Shape:
        return self.dense().shape

    @property
    def dtype(self) -> DType:
        return self.dense().dtype

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays])

    @property
    def raw_bytes(self) -> int:
        """The size before compression and quantization."""
        return self.dense().nbytes if isinstance(self.kind.encoding, Quantized) else self.nbytes

    @property
    def original_bytes(self) -> int:
        """The size before any lossy step, a cast too."""
        dtype = type_before_casts(self.kind.lossy)
        return self.raw_bytes if dtype is None else math.prod(self.shape) * dtype.itemsize

    def is_consistent(self) -> bool:
        """Whether the arrays are those that the encoding needs."""
        encoding, first = self.kind.encoding, self.arrays[0]
        if isinstance(encoding, Packed | SparseCoo | Quantized) and not within_limits(encoding.shape):
            return False
        if isinstance(encoding, Packed):
            bits = DTYPES[encoding.dtype].bits if encoding.dtype in DTYPES else 8
            return bits < 8 and (first.dtype.name, first.shape) == ("uint8", (packed_bytes(encoding.shape, bits),))
        if isinstance(encoding, SparseCoo):
            if first.dtype.name != "int64" or len(first.shape) != 2 or first.shape[0] > len(encoding.shape):
                return False
            sparse_axes, count = first.shape
            return self.arrays[1].shape == (count, *encoding.shape[sparse_axes:])
        if isinstance(encoding, Quantized):
            dtype, groups = DTYPES.get(encoding.dtype), (ceil_div(math.prod(encoding.shape), encoding.group),)
            wanted = [
                ("uint8", (packed_bytes(encoding.shape, encoding.bits),)),
                (encoding.scale_dtype, groups),
                ("uint8", groups),
            ]
            sound = dtype is not None and dtype.kind == "float" and dtype.bits >= 8 and encoding.bits in (2, 4, 8)
            return sound and [(array.dtype.name, array.shape) for array in self.arrays] == wanted
        return encoding is None or (first.dtype.name == "uint32" and len(first.shape) > 0)


def type_before_casts(lossy: tuple[str, ...]) -> DType | None:
    return next((DTYPES.get(note.removeprefix(CAST_FROM)) for note in lossy if note.startswith(CAST_FROM)), None)


def known_equal(first: TensorData, second: TensorData) -> bool:
    """Whether two tensors are the same, or have the same digests. It reads no values."""
    if first.identity is not None and first.identity == second.identity:
        return True
    one, other = first.arrays[0], second.arrays[0]
    if first.kind.encoding or second.kind.encoding or (one.dtype, one.grid) != (other.dtype, other.grid):
        return False
    return all((found := one.digest(index)) and found == other.digest(index) for index in range(one.grid.count))


def same_values(first: TensorData, second: TensorData) -> bool:
    """Whether two tensors are equal bit for bit. It stops at the first chunk that differs."""
    if known_equal(first, second):
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    one, other = first.dense().resident(), second.dense().resident()
    boxes = map(one.grid.box, range(one.grid.count))
    return all(one.values(box).tobytes() == other.values(box).tobytes() for box in boxes)
