"""Deflate, framed as a gzip member for Zarr and as a zlib stream for HDF5."""

from __future__ import annotations

import zlib

from ..format.checksums import Bytes

GZIP, ZLIB = 31, 15


def compress(data: Bytes, level: int, framing: int) -> bytes:
    return zlib.compress(data, level, framing)


def decompress(stored: Bytes, size: int, framing: int) -> bytes:
    """The content, which must be `size` bytes."""
    decompressor = zlib.decompressobj(framing)
    try:
        data = decompressor.decompress(stored, size + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise ValueError("the deflated chunk has the wrong size")
    return data
