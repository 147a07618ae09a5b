"""The work that a thread does for one chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays.array import Array, MemoryArray
from ..codecs.chunk import encode_chunk
from ..delta.encoding import encode_against
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import as_bytes
from ..format.table import WHOLE
from .choices import Choice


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
            kind, data = encode_against(base, box, values, values_digest, layout, level)
        else:
            kind, data = WHOLE, encode_chunk(layout.codec, level, values, layout.chunks)
        return EncodedChunk(kind, data, crc32c(data), values_digest, values.nbytes)
