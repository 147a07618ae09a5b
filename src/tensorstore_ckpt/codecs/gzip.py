"""Gzip members."""

from __future__ import annotations

import zlib

from ..format.checksums import Bytes

_GZIP_FRAMING = 31


def compress(data: Bytes, level: int) -> bytes:
    return zlib.compress(data, level, _GZIP_FRAMING)


def decompress(member: Bytes, size: int) -> bytes:
    """The content of one member, which must be `size` bytes."""
    decompressor = zlib.decompressobj(_GZIP_FRAMING)
    try:
        data = decompressor.decompress(member, size + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise ValueError("the gzip member has the wrong size")
    return data
