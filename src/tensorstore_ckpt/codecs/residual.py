"""A chunk as its exact difference from a base.

A weight moves by about the same amount whatever its size, so its step in units of the last place depends on its
exponent. Grouping the steps by the base's exponent gives each group a narrow distribution, and a Huffman table for it.
"""

from __future__ import annotations

import struct
from types import ModuleType

import numpy as np

from ..format.checksums import Bytes
from ..format.dtypes import DType, NDArray, as_bytes
from ..format.grid import ceil_div
from . import extension, residual_numpy, zstd

implementation: ModuleType = extension.residuals or residual_numpy

_HEADER = struct.Struct("<IB")
_CELL_BYTES = 128
_LARGEST_GROUP_TABLE = 3 + 256 * 13
# A shorter piece shares its neighbour's frame: a table of its own would cost more than it saves.
_SHORTEST_FRAME = 400
# NumPy hands the GIL over for each step on more than 500.
_SAMPLE_ELEMENTS = 480

# The bits of the mantissa and of the exponent. A complex number counts as two floats, and other types as integers.
_FLOATS = {
    **dict.fromkeys(("float16", "complex32"), (10, 5)),
    **dict.fromkeys(("float32", "complex64"), (23, 8)),
    **dict.fromkeys(("float64", "complex128"), (52, 11)),
    **dict.fromkeys(("float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"), (3, 4)),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), (2, 5)),
    "float8_e3m4": (4, 3),
    "bfloat16": (7, 8),
}


def implementation_name() -> str:
    return "NumPy" if implementation is residual_numpy else "C"


def _elements(dtype: DType) -> tuple[int, int, int]:
    return dtype.itemsize // (2 if dtype.kind == "complex" else 1), *_FLOATS.get(dtype.name, (0, 0))


def sample_steps(values: NDArray, base: NDArray, dtype: DType) -> NDArray:
    width, _, exponent_bits = _elements(dtype)
    stride = values.size // _SAMPLE_ELEMENTS | 1
    samples = [as_bytes(array.ravel()[::stride].copy()) for array in (values, base)]
    return residual_numpy.differences(samples[0], samples[1], width, exponent_bits)[0]


def may_beat(steps: NDArray, ratio: float) -> bool:
    """Whether a sample of the steps suggests a residual of less than `ratio` times the raw size."""
    budget = 8 * steps.itemsize * ratio
    # A step costs its significant bits and one for its length. A huge one costs about what the value itself does.
    bits = np.minimum(np.log2(steps[steps != 0].astype(np.float64)) + 1.5, budget + 2)
    return bool(bits.sum() < budget * len(steps))


def _cells(data: NDArray) -> NDArray:
    """Whole cells as rows of words. The bytes past the last whole cell are left out."""
    return data[: len(data) // _CELL_BYTES * _CELL_BYTES].view(np.uint64).reshape(-1, _CELL_BYTES // 8)


def _only(data: NDArray, kept: NDArray) -> NDArray:
    return np.concatenate([as_bytes(_cells(data)[kept]), data[len(kept) * _CELL_BYTES :]])


def _changed_cells(values: NDArray, base: NDArray) -> NDArray | None:
    """The cells to keep, where changes come in dense runs, as in an embedding of which some rows were trained."""
    first, second = _cells(values), _cells(base)
    words, cells = implementation.count_changes(first, second)
    if 0 < cells < 0.98 * len(first) and words > 0.9 * cells * first.shape[1]:
        kept: NDArray = np.bitwise_or(*(first != second).view(np.uint64).T) != 0
        return kept
    return None


def encode(values: NDArray, base: NDArray, dtype: DType) -> bytes:
    values, base = as_bytes(values), as_bytes(base)
    content, skip = np.empty(_largest_content(len(values)), np.uint8), 0
    kept = _changed_cells(values, base)
    if kept is not None:
        values, base, skip = _only(values, kept), _only(base, kept), ceil_div(len(kept), 8)
        content[:skip] = np.packbits(kept, bitorder="little")
    ends = [skip, *(skip + end for end in implementation.encode(values, base, content[skip:], *_elements(dtype)))]
    sizes, start = [], 0
    for end, following in zip(ends, [*ends[1:], None], strict=True):
        if end > start and (following is None or max(end - start, following - end) >= _SHORTEST_FRAME):
            sizes.append(end - start)
            start = end
    return b"".join([_HEADER.pack(start, kept is not None), zstd.compress_huffman(content[:start], sizes)])


def decode(stored: Bytes, base: NDArray, dtype: DType, out: NDArray) -> bool:
    """Fill `out`, which is contiguous. False means the wrong base or invalid content; bad frames raise ValueError."""
    size, masked = _HEADER.unpack_from(stored) if len(stored) > _HEADER.size else (0, 0)
    base, out = as_bytes(base), as_bytes(out)
    cell_count = len(out) // _CELL_BYTES
    skip = masked * ceil_div(cell_count, 8)
    if masked > 1 or not skip < size <= _largest_content(len(out)):
        raise ValueError("the residual has an invalid header")
    content = np.empty(size, np.uint8)
    zstd.decompress_into(stored[_HEADER.size :], content)
    if not masked:
        return bool(implementation.decode(content, base, out, *_elements(dtype)))
    kept = np.unpackbits(content[:skip], count=cell_count, bitorder="little").view(bool)
    kept_base = _only(base, kept)
    kept_values, tail = np.empty_like(kept_base), len(out) % _CELL_BYTES
    valid = implementation.decode(content[skip:], kept_base, kept_values, *_elements(dtype))
    out[:] = base
    _cells(out)[kept] = _cells(kept_values)
    out[len(out) - tail :] = kept_values[len(kept_values) - tail :]
    return bool(valid)


def _largest_content(nbytes: int) -> int:
    return nbytes + ceil_div(nbytes // _CELL_BYTES, 8) + _LARGEST_GROUP_TABLE
