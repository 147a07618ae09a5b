"""The content of a residual, in NumPy: the fallback for `_residual.c`, and the oracle that tests it.

All buffers are bytes. `exponent_bits` is 0 for integers.
"""

from __future__ import annotations

import struct

import numpy as np

from ..format.dtypes import NDArray

_HEADER = struct.Struct("<BH")
_MAX_DEPTH = 10
# Only 256 of a double's exponents get a group of their own: those around 1.
_LOWEST_WIDE_EXPONENT = 896


def _keys(base: NDArray, mantissa_bits: int, exponent_bits: int) -> NDArray:
    exponents = (base >> mantissa_bits) & ((1 << exponent_bits) - 1)
    if base.itemsize == 8:
        exponents = np.clip(exponents.astype(np.int32) - _LOWEST_WIDE_EXPONENT, 0, 255)
    return exponents.astype(np.uint8)


def _signed(values: NDArray) -> NDArray:
    return values.view(f"<i{values.itemsize}")


def _ordered(values: NDArray, exponent_bits: int, shift: int) -> NDArray:
    """Floats as signed integers that sort alike. It is its own inverse."""
    if not exponent_bits:
        return values
    bits = 8 * values.itemsize
    flip = ((1 << bits - 1) - 1) >> shift << shift
    return values ^ ((_signed(values) >> bits - 1) & flip).view(values.dtype)


def differences(values: NDArray, base: NDArray, width: int, exponent_bits: int) -> tuple[NDArray, int]:
    """The zigzagged steps from `base` to `values`, and the number of low bits that neither uses."""
    values, base = values.view(f"<u{width}"), base.view(f"<u{width}")
    used = int(np.bitwise_or.reduce(values | base))
    shift = (used & -used).bit_length() - 1 if used else 0
    steps = _signed(_ordered(values, exponent_bits, shift) - _ordered(base, exponent_bits, shift))
    return ((steps >> shift << 1) ^ (steps >> 8 * width - 1)).view(values.dtype), shift


def count_changes(values: NDArray, base: NDArray) -> tuple[int, int]:
    """Of cells, as rows of sixteen 64-bit words: the number of words that differ, and of cells."""
    differing = values != base
    return int(np.count_nonzero(differing)), int(np.count_nonzero(differing.any(1)))


def _sparse_pieces(plane: NDArray) -> list[NDArray]:
    if len(plane) <= 8 or 3 * np.count_nonzero(plane) > len(plane):
        return [plane]
    nonzero = plane != 0
    return [*_sparse_pieces(np.packbits(nonzero, bitorder="little")), plane[nonzero]]


def encode(
    values: NDArray, base: NDArray, content: NDArray, width: int, mantissa_bits: int, exponent_bits: int
) -> list[int]:
    """Write the content, and return where each piece with statistics of its own ends."""
    zigzag, shift = differences(values, base, width, exponent_bits)
    keys = _keys(base.view(zigzag.dtype), mantissa_bits, exponent_bits)
    grouped = zigzag[np.argsort(keys, kind="stable")].view(np.uint8).reshape(-1, width)
    counts = np.bincount(keys)
    header, pieces, start = _HEADER.pack(shift, np.count_nonzero(counts)), [], 0
    for key in np.flatnonzero(counts).tolist():
        planes = [_sparse_pieces(plane.copy()) for plane in grouped[start : start + counts[key]].T]
        header += struct.pack("<BI", key, counts[key]) + bytes(len(plane) - 1 for plane in planes)
        pieces += [piece for plane in planes for piece in plane]
        start += counts[key]
    pieces.insert(0, np.frombuffer(header, np.uint8))
    ends: list[int] = np.cumsum([len(piece) for piece in pieces]).tolist()
    np.concatenate(pieces, out=content[: ends[-1]])
    return ends


class _Input:
    def __init__(self, content: NDArray) -> None:
        self.rest = content

    def take(self, length: int) -> NDArray:
        if length > len(self.rest):
            raise ValueError
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def take_sparse(self, length: int, depth: int) -> NDArray:
        if depth == 0:
            return self.take(length)
        nonzero = np.unpackbits(self.take_sparse((length + 7) // 8, depth - 1), bitorder="little").view(bool)
        if depth > _MAX_DEPTH or nonzero[length:].any():
            raise ValueError
        plane = np.zeros(length, np.uint8)
        plane[nonzero[:length]] = self.take(int(np.count_nonzero(nonzero)))
        return plane


def decode(
    content: NDArray, base: NDArray, values: NDArray, width: int, mantissa_bits: int, exponent_bits: int
) -> bool:
    """Fill `values`. False means that the content is invalid, or was not made against this base."""
    base = base.view(f"<u{width}")
    keys = _keys(base, mantissa_bits, exponent_bits)
    counts = np.bincount(keys)
    grouped, source, start = np.empty((len(base), width), np.uint8), _Input(content), 0
    try:
        shift, groups = _HEADER.unpack(source.take(_HEADER.size).data)
        entries = list(struct.iter_unpack(f"<BI{width}s", source.take(groups * (5 + width)).data))
        if shift >= 8 * width or [entry[:2] for entry in entries] != [(k, n) for k, n in enumerate(counts) if n]:
            return False
        for _, count, depths in entries:
            for place, depth in enumerate(depths):
                grouped[start : start + count, place] = source.take_sparse(count, depth)
            start += count
    except ValueError:
        return False
    zigzag = np.empty_like(base)
    zigzag[np.argsort(keys, kind="stable")] = grouped.view(base.dtype).ravel()
    steps = (zigzag >> 1) ^ -(zigzag & 1)
    values.view(base.dtype)[:] = _ordered(_ordered(base, exponent_bits, shift) + (steps << shift), exponent_bits, shift)
    return not len(source.rest)
