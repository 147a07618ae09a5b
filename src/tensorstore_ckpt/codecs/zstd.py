"""Zstandard frames."""

from __future__ import annotations

import sys
import threading

from ..format.checksums import Bytes
from ..format.dtypes import NDArray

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


def decompress_into(frames: Bytes, out: NDArray) -> None:
    """Fill `out` with the contents of one or more frames, which must state their sizes."""
    from numcodecs.zstd import decompress  # Unlike the standard module it decodes in place, several times as fast.

    rest, size = memoryview(frames), 0
    try:
        while rest:
            stated = zstd.get_frame_info(rest).decompressed_size
            if stated is None:
                raise ValueError("a zstd frame does not state its size")
            rest, size = rest[zstd.get_frame_size(rest) :], size + stated
        if size != len(out):
            raise ValueError("the zstd frames have the wrong size")
        decompress(frames, out)
    except (zstd.ZstdError, RuntimeError) as error:
        raise ValueError(f"a zstd frame is cut or invalid: {error}") from None
