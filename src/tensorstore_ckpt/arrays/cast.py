"""Floating values as another floating type, converted a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from ..codecs import extension
from ..format.dtypes import DType, NDArray, as_bytes
from ..format.grid import Box, Grid
from ..storage.files import Extent
from .array import Array


def cast(array: Array, dtype: DType | None, overflowed: Callable[[], object] | None = None) -> Array:
    """A 0-d tensor is left alone: it is a counter such as Adam's step, which bf16 would round.

    `overflowed` is called if a finite value is beyond the range of `dtype`.
    """
    if dtype is None or dtype is array.dtype or array.dtype.kind != "float" or not array.shape:
        return array
    return _CastArray(array, dtype, overflowed)


def convert(values: NDArray, dtype: np.dtype[np.generic]) -> NDArray:
    """`astype`, also between two narrow types that have no direct conversion."""
    with np.errstate(all="ignore"):
        if not np.can_cast(values.dtype, dtype, "unsafe"):
            values = values.astype(np.complex64 if values.dtype.name == "complex32" else np.float32)
        return values.astype(dtype, copy=False)


def largest_finite(dtype: DType) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def has_infinity(dtype: DType) -> bool:
    return bool(np.isinf(convert(convert(np.array(np.inf), dtype.numpy), np.dtype(np.float32))))


class _CastArray(Array):
    def __init__(self, source: Array, dtype: DType, overflowed: Callable[[], object] | None) -> None:
        self.dtype = dtype
        self.grid = source.grid
        self.remote = source.remote
        self._source, self._overflowed = source, overflowed
        self._to_bfloat16 = (source.dtype.name, dtype.name) == ("float32", "bfloat16")

    def extents(self, box: Box) -> Iterable[Extent]:
        return self._source.extents(box)

    def read_box(self, box: Box, out: NDArray) -> None:
        values = self._source.values(box)
        if extension.frames and self._to_bfloat16 and out.flags.c_contiguous:
            extension.frames.to_bfloat16(as_bytes(values), as_bytes(out))
            return
        values = values.view(self._source.dtype.numpy)
        if self._overflowed and largest_finite(self._source.dtype) > largest_finite(self.dtype):
            magnitudes = np.abs(convert(values, np.dtype(np.float64)) if values.itemsize < 4 else values)
            if np.any(np.isfinite(magnitudes) & (magnitudes > largest_finite(self.dtype))):
                self._overflowed()
        if not has_infinity(self.dtype):  # As torch does; NumPy would give NaN.
            largest = largest_finite(self.dtype)
            values = convert(values, np.dtype(np.float64)).clip(-largest, largest)
        out[...] = convert(values, self.dtype.numpy).view(self.dtype.carrier)

    def resident(self) -> Array:
        return _CastArray(self._source.resident(), self.dtype, self._overflowed)

    def prepared(self, grid: Grid) -> Array:
        return _CastArray(self._source.prepared(grid), self.dtype, self._overflowed)
