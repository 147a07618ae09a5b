"""One tensor through the lossy steps of a rule: prune, then quantize, or cast and round."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays.array import Array
from ..arrays.cast import convert, has_infinity, largest_finite
from ..arrays.encodings import pack, packed_bytes
from ..codecs.mantissa import round_mantissas
from ..codecs.quantization import dequantize, quantize
from ..errors import UnsupportedError
from ..format.dtypes import DTYPES, DType, NDArray
from ..format.encodings import Quantized
from ..format.grid import Shape, ceil_div, flat_span
from ..parallel import Workers
from .pruning import Cut, below_cut

_PIECE_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class TensorLoss:
    """How far a tensor's finite values moved.

    `overflowed` counts those that a cast clamped to its largest value, and `underflowed` those that it made zero.
    `underflowed_fraction` is their share of the values that were not zero before the cast.
    """

    relative_error: float
    max_error: float
    overflowed: int
    underflowed: int
    underflowed_fraction: float


class Steps(NamedTuple):
    # The type that reads return.
    dtype: DType
    quantized: Quantized | None
    cut: Cut | None
    threshold: float | None
    mantissa_bits: int | None

    def stored_arrays(self, shape: Shape) -> list[tuple[Shape, DType]]:
        if self.quantized is None:
            return [(shape, self.dtype)]
        groups, byte = (ceil_div(math.prod(shape), self.quantized.group),), DTYPES["uint8"]
        scale = DTYPES[self.quantized.scale_dtype]
        return [((packed_bytes(shape, self.quantized.bits),), byte), (groups, scale), (groups, byte)]


class _Piece(NamedTuple):
    error_norm: float
    norm: float
    max_error: float
    overflowed: int
    underflowed: int
    nonzero: int


def transform(source: Array, steps: Steps, workers: Workers) -> tuple[list[NDArray], TensorLoss]:
    """The carriers of the stored arrays."""
    outputs = [np.empty(shape, dtype.carrier) for shape, dtype in steps.stored_arrays(source.shape)]
    source, count = source.resident(), source.size
    # A piece has whole groups, and its codes fill whole bytes.
    unit = 4 * steps.quantized.group if steps.quantized else 1
    length = max(1, _PIECE_ELEMENTS // unit) * unit
    jobs = (
        partial(_transform_piece, source, steps, at, min(count, at + length), outputs) for at in range(0, count, length)
    )
    pieces = list(workers.map((job, min(count, length) * 4) for job in jobs))
    error_norm, norm = (math.hypot(*column) for column in zip(*(piece[:2] for piece in pieces), strict=True))
    underflowed = sum(piece.underflowed for piece in pieces)
    return outputs, TensorLoss(
        error_norm / norm if norm else 0.0,
        max(piece.max_error for piece in pieces),
        sum(piece.overflowed for piece in pieces),
        underflowed,
        underflowed / max(1, sum(piece.nonzero for piece in pieces)),
    )


def _run(source: Array, start: int, stop: int) -> NDArray:
    """The elements between two C-order positions, read as the smallest box that holds them."""
    first, last = (np.unravel_index(position, source.shape) for position in (start, stop - 1))
    box, split = [], False
    for low, high, length in zip(first, last, source.shape, strict=True):
        box.append(slice(0, length) if split else slice(int(low), int(high) + 1))
        split = split or low != high
    skip = start - flat_span(tuple(box), source.shape)[0]
    return source.values(tuple(box)).ravel()[skip : skip + stop - start].view(source.dtype.numpy)


def _transform_piece(source: Array, steps: Steps, start: int, stop: int, outputs: list[NDArray]) -> _Piece:
    raw = _run(source, start, stop)
    original = values = convert(
        raw, np.dtype(np.float64 if 64 in (source.dtype.bits, steps.dtype.bits) else np.float32)
    )
    finite, largest = np.isfinite(original), largest_finite(steps.dtype)
    pruned = np.zeros(len(raw), bool)
    if steps.cut is not None:
        pruned = below_cut(original, steps.cut)
    elif steps.threshold is not None:
        pruned = np.abs(original) < np.array([steps.threshold], np.float64)  # NumPy 1 would round a scalar.
    values = np.where(pruned, 0, values)
    overflowing = (np.abs(values) > largest) & (finite | (not has_infinity(steps.dtype)))
    np.copyto(values, np.copysign(largest, values), where=overflowing, casting="unsafe")

    if steps.quantized is not None:
        if not finite.all():
            raise UnsupportedError("it holds NaN or infinity, which no code stands for. Exclude it from the rule.")
        values = _quantize_piece(values, steps.quantized, start, outputs, largest)
    result = convert(values, steps.dtype.numpy)
    if steps.quantized is None:
        if steps.dtype is source.dtype:  # What pruning spares keeps its very bits.
            result = (raw.view(steps.dtype.carrier) * ~pruned).view(raw.dtype)
        if steps.mantissa_bits is not None:
            result = round_mantissas(result.view(steps.dtype.carrier), steps.dtype, steps.mantissa_bits)
            result = result.view(steps.dtype.numpy)
        outputs[0].reshape(-1)[start:stop] = result.view(steps.dtype.carrier)

    before, after = original[finite], convert(result, original.dtype)
    errors = np.abs(after[finite] - before)
    # Pruning and quantization make zeros on purpose, so only those of the cast count.
    nonzero = values != 0
    counts = (int(np.count_nonzero(mask)) for mask in (overflowing, nonzero & (after == 0), nonzero))
    return _Piece(_norm(errors), _norm(np.abs(before)), float(errors.max(initial=0)), *counts)


def _norm(magnitudes: NDArray) -> float:
    peak = magnitudes.max(initial=0)
    with np.errstate(under="ignore"):
        return float(peak) * math.sqrt(np.square(magnitudes / peak).sum()) if peak else 0.0


def _quantize_piece(
    values: NDArray, encoding: Quantized, start: int, outputs: list[NDArray], largest: float
) -> NDArray:
    """Fill this piece's part of the outputs, and return the values that it will read back as."""
    count, group, bits = len(values), encoding.group, encoding.bits
    values = convert(values, DTYPES[encoding.scale_dtype].numpy)
    codes, scales, zero_points = quantize(np.pad(values, (0, -count % group), "edge").reshape(-1, group), bits)
    stream = codes.ravel()[:count] if bits == 8 else pack(codes.ravel()[:count], bits)
    outputs[0][start * bits // 8 :][: len(stream)] = stream
    outputs[1][start // group :][: len(scales)] = scales.view(outputs[1].dtype)
    outputs[2][start // group :][: len(scales)] = zero_points
    return dequantize(codes, scales[:, None], zero_points[:, None], largest).ravel()[:count]
