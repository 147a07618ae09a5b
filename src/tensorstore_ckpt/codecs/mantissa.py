"""Floats rounded to fewer bits of mantissa, in their own type. The low bytes become zero, and cost next to nothing."""

from __future__ import annotations

import numpy as np

from ..format.dtypes import DType, NDArray, as_bytes
from . import extension

# The types that can be rounded, and the bits of mantissa that each stores.
MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def round_mantissas(values: NDArray, dtype: DType, kept: int) -> NDArray:
    """New carriers with `kept` bits after the leading one, which is fewer than the type has. Ties go to even.

    A subnormal keeps as many, so none becomes zero. What would round to infinity is rounded down.
    """
    stored = MANTISSA_BITS[dtype.name]
    if not extension.frames:
        return _with_numpy(values.ravel(), stored, kept).reshape(values.shape)
    out = np.empty(values.shape, values.dtype)
    extension.frames.round_mantissas(as_bytes(values), as_bytes(out), values.itemsize, stored, kept)
    return out


def _with_numpy(bits: NDArray, stored: int, kept: int) -> NDArray:
    word = bits.dtype.type
    sign, one = word(1 << 8 * bits.itemsize - 1), word(1)
    normal = one << word(stored)
    magnitudes, infinity = bits & ~sign, sign - normal
    dropped = np.full(len(bits), stored - kept, word)
    subnormal = np.flatnonzero((magnitudes < normal) & (magnitudes != 0))
    dropped[subnormal] = np.maximum(np.frexp(magnitudes[subnormal].astype(np.float64))[1] - 1 - kept, 0)
    low = (one << dropped) - one
    nearest = (magnitudes + (low >> one) + (magnitudes >> dropped & low & one)) & ~low
    rounded = np.where(nearest < infinity, nearest, magnitudes & ~low)
    return np.where(magnitudes < infinity, rounded | bits & sign, bits)
