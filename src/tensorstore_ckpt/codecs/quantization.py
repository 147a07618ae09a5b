"""Affine quantization in groups: `value = (code - zero_point) * scale`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..format.dtypes import NDArray


def quantize(groups: NDArray, bits: int) -> tuple[NDArray, NDArray, NDArray]:
    """The codes of finite values, with a scale and a zero point for each row. The scales have the values' type."""
    top, real = (1 << bits) - 1, groups.dtype.type
    least, most = groups.min(axis=1).astype(np.float64), groups.max(axis=1).astype(np.float64)
    # The range includes zero and the zero point is a code, so that a zero stays zero.
    low, high = np.minimum(least, 0), np.maximum(most, 0)
    with np.errstate(under="ignore"):
        scales = np.nextafter((high / top - low / top).astype(real), real(np.inf))  # Up, to cover the whole range.
    constant = least == most
    scales[constant] = np.where(most[constant], np.abs(most[constant]), 1)  # One step, which returns it exactly.
    zero_points = np.clip(np.rint(-low / scales), 0, top).astype(real)
    codes = np.rint(groups / scales[:, None])
    codes += zero_points[:, None]
    return np.clip(codes, 0, top, out=codes).astype(np.uint8), scales, zero_points.astype(np.uint8)


def dequantize(codes: NDArray, scales: NDArray, zero_points: NDArray, largest: Any) -> NDArray:
    """In the type of `scales`. Half a step past the `largest` finite value of the tensor's type would be infinite."""
    with np.errstate(all="ignore"):
        values: NDArray = (codes.astype(scales.dtype) - zero_points) * scales
    return np.clip(values, -largest, largest, out=values)
