"""One chunk against its base: the same, a residual, or whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arrays.array import Array, fill_region
from ..codecs import residual, sparse
from ..codecs.chunk import encode_chunk, least_bytes
from ..format.checksums import Bytes, digest
from ..format.dtypes import DTYPES, NDArray, as_bytes
from ..format.grid import Box, flat_index
from ..format.layout import Layout
from ..format.table import RESIDUAL, SAME, WHOLE

# A residual must save this share over the chunk itself, to be worth needing the base.
_MIN_GAIN = 0.02
# Only nearly constant values compress below this share, so such a sparse residual is kept with no comparison.
_SURELY_SMALLER = 0.25


def encode_against(
    base: Array, box: Box, values: NDArray, values_digest: bytes, layout: Layout, level: int
) -> tuple[int, Bytes]:
    """The kind of chunk, and its bytes. A sample only decides whether a residual is tried."""
    old = _differing_region(base, box, values, values_digest)
    if old is None:
        return SAME, b""
    dtype = DTYPES[layout.dtype]
    difference, least = None, least_bytes(layout.codec, level, values, layout.chunks)
    steps = residual.sample_steps(values, old, dtype)
    if residual.may_beat(steps, least / values.nbytes):
        difference = residual.encode(values, old, dtype)
        if len(difference) < (1 - _MIN_GAIN) * least:
            return RESIDUAL, difference
    whole = encode_chunk(layout.codec, level, values, layout.chunks)
    if difference is None and residual.may_beat(steps, len(whole) / values.nbytes):
        difference = residual.encode(values, old, dtype)
    if difference is not None and len(difference) < (1 - _MIN_GAIN) * len(whole):
        return RESIDUAL, difference
    return WHOLE, whole


class CodedChunk(NamedTuple):
    kind: int
    # A whole chunk is left for the save to code, so that none is held in memory.
    stored: bytes
    digest: bytes


def advance_chunk(base: NDArray, values: NDArray, layout: Layout, level: int) -> CodedChunk:
    """Make a chunk of a base in memory equal to `values`, and return its sparse residual if that pays."""
    values = np.ascontiguousarray(values).reshape(base.shape)
    moved = base if base.flags.c_contiguous else base.copy()
    values_digest, changes = digest(as_bytes(values)), sparse.advance(moved, values)
    if changes is None:
        return CodedChunk(SAME, b"", values_digest)
    if moved is not base:
        base[...] = moved
    stored = changes.encode()
    pays = len(stored) < _SURELY_SMALLER * values.nbytes or len(stored) < (1 - _MIN_GAIN) * len(
        encode_chunk(layout.codec, level, values, layout.chunks)
    )
    return CodedChunk(RESIDUAL, stored, values_digest) if pays else CodedChunk(WHOLE, b"", values_digest)


class OvertakenBase(Array):
    """A base that `advance_chunk` has overwritten with the new values. What is left is each chunk's coding."""

    def __init__(self, layout: Layout, chunks: Mapping[int, CodedChunk]) -> None:
        self.dtype, self.grid, self.chunks = DTYPES[layout.dtype], layout.grid, chunks

    def read_box(self, box: Box, out: NDArray) -> None:
        raise AssertionError("The base's values are gone.")


def _differing_region(base: Array, box: Box, values: NDArray, values_digest: bytes) -> NDArray | None:
    """The base's values in `box`, or None if they are `values`."""
    index = flat_index([span.start // step for span, step in zip(box, base.grid.chunks, strict=True)], base.grid.counts)
    known = base.digest(index) if base.grid.count and base.grid.box(index) == box else None
    if known == values_digest:
        return None
    old = np.empty_like(values)
    fill_region(base, box, old)
    return None if known is None and digest(as_bytes(old)) == values_digest else old
