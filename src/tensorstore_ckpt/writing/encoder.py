"""The work that a thread does for one chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..arrays.array import Array, MemoryArray, fill_region
from ..codecs import residual
from ..codecs.chunk import encode_chunk, least_bytes
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import NDArray, as_bytes
from ..format.grid import Box, flat_index
from ..format.table import RESIDUAL, SAME, WHOLE
from .choices import Choice

# A residual must save this share over the chunk itself, to be worth needing the base.
_MIN_GAIN = 0.02


class EncodedChunk(NamedTuple):
    kind: int
    data: Bytes
    crc32c: int
    digest: bytes
    raw_bytes: int


class ArrayPlan(NamedTuple):
    """How one stored array will be written."""

    tensor: str
    array: Array
    choice: Choice
    attributes: dict[str, Any]
    # The counterpart's name and its array, in a delta.
    base_name: str | None = None
    base: Array | None = None


class ArrayEncoder:
    def __init__(self, plan: ArrayPlan, copy: bool) -> None:
        """With `copy`, the encoder does not need the array's own memory."""
        self.plan = plan
        self.array = plan.array.prepared(plan.choice.layout.grid) if plan.array.nbytes else plan.array
        if copy:
            self.array = MemoryArray(self.array.values().copy(), self.array.dtype)
        # The pipeline clears it once it knows that no chunk will use the base.
        self.base = None if plan.base is None else plan.base.resident()

    @property
    def holds_copies(self) -> bool:
        return self.array is not self.plan.array or (self.base is not None and self.base is not self.plan.base)

    def encode(self, index: int) -> EncodedChunk:
        (layout, level), base = self.plan.choice, self.base
        box = layout.grid.box(index)
        values = self.array.values(box)
        if not values.flags.c_contiguous:
            values = values.copy()
        values_digest = digest(as_bytes(values))
        if base is not None and (not box or box[0].start < base.shape[0]):
            old = _differing_region(base, box, values, values_digest)
            if old is None:
                return EncodedChunk(SAME, b"", 0, values_digest, values.nbytes)
            kind, data = self._smaller_form(values, old)
        else:
            kind, data = WHOLE, encode_chunk(layout.codec, level, values, layout.chunks)
        return EncodedChunk(kind, data, crc32c(data), values_digest, values.nbytes)

    def _smaller_form(self, values: NDArray, old: NDArray) -> tuple[int, Bytes]:
        """A sample only decides whether to try a residual. To be kept, it must beat the chunk's real size."""
        (layout, level), dtype = self.plan.choice, self.array.dtype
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


def _differing_region(base: Array, box: Box, values: NDArray, values_digest: bytes) -> NDArray | None:
    """The base's values in `box`, or None if they are `values`."""
    index = flat_index([span.start // step for span, step in zip(box, base.grid.chunks, strict=True)], base.grid.counts)
    known = base.digest(index) if base.grid.count and base.grid.box(index) == box else None
    if known == values_digest:
        return None
    old = np.empty_like(values)
    fill_region(base, box, old)
    return None if known is None and digest(as_bytes(old)) == values_digest else old
