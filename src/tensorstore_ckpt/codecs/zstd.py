"""Zstandard frames."""

from __future__ import annotations

import sys
import threading

from ..format.checksums import Bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LITERAL_COMPRESSION_MODE = 1002
# A match finder too weak to find anything, and literals always coded: what remains is zstd's fast Huffman coder.
_HUFFMAN_ONLY: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.target_length: 131072,
    _LITERAL_COMPRESSION_MODE: 1,
}


class _Compressors(threading.local):
    def __init__(self) -> None:
        # Under None lies the Huffman-only one.
        self.by_level: dict[int | None, zstd.ZstdCompressor] = {}


_compressors = _Compressors()


def _frame(data: Bytes, level: int | None) -> bytes:
    compressor = _compressors.by_level.get(level)
    if compressor is None:
        compressor = zstd.ZstdCompressor(options=_HUFFMAN_ONLY) if level is None else zstd.ZstdCompressor(level)
        _compressors.by_level[level] = compressor
    return compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)


def compress(data: Bytes, level: int) -> bytes:
    return _frame(data, level)


def compress_huffman(data: Bytes) -> bytes:
    return _frame(data, None)


def decompress(frame: Bytes, size: int) -> bytes:
    """The content of one frame, which must be `size` bytes."""
    decompressor = zstd.ZstdDecompressor()
    try:
        data = decompressor.decompress(frame, max_length=size + 1)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise ValueError("the zstd frame has the wrong size")
    return data
