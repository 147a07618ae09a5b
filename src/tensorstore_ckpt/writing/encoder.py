"""The work that a thread does for one chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays.array import Array
from ..codecs.chunk import encode_chunk
from ..format.checksums import Bytes, crc32c, digest
from ..format.dtypes import as_bytes
from ..format.table import WHOLE
from ..rules import Choice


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


def encode(array: Array, choice: Choice, index: int) -> EncodedChunk:
    layout = choice.layout
    values = array.values(layout.grid.box(index))
    if not values.flags.c_contiguous:
        values = values.copy()
    data = encode_chunk(layout.codec, choice.level, values, layout.chunks)
    return EncodedChunk(WHOLE, data, crc32c(data), digest(as_bytes(values)), values.nbytes)
