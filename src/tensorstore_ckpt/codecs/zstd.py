"""Zstandard frames."""

from __future__ import annotations

import importlib
import itertools
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from ..format.checksums import Bytes
from ..format.dtypes import NDArray
from . import extension

_LITERAL_COMPRESSION_MODE = 1002


class _Compressors(threading.local):
    def __init__(self) -> None:
        # Under None lies the Huffman-only one.
        self.by_level: dict[int | None, Any] = {}


_compressors = _Compressors()


@cache
def _library() -> ModuleType:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _new_compressor(level: int | None) -> Any:
    zstd = _library()
    if level is not None:
        return zstd.ZstdCompressor(level)
    # A match finder too weak to find anything, and literals always coded: what remains is zstd's fast Huffman coder.
    huffman_only = {
        zstd.CompressionParameter.strategy: zstd.Strategy.fast,
        zstd.CompressionParameter.min_match: 7,
        zstd.CompressionParameter.hash_log: 6,
        zstd.CompressionParameter.target_length: 131072,
        _LITERAL_COMPRESSION_MODE: 1,
    }
    return zstd.ZstdCompressor(options=huffman_only)


def _frame(data: Bytes, level: int | None) -> Bytes:
    compressor = _compressors.by_level.get(level)
    if compressor is None:
        compressor = _compressors.by_level[level] = _new_compressor(level)
    return compressor.compress(data, compressor.FLUSH_FRAME)


def compress(data: Bytes, level: int) -> Bytes:
    return _frame(data, level)


def compress_huffman(data: Bytes, sizes: Sequence[int] = ()) -> Bytes:
    """With `sizes`, a frame for each such piece of `data`."""
    sizes = sizes or [len(data)]
    listed = struct.pack(f"<{len(sizes)}I", *sizes)
    if extension.frames and (frames := extension.encode(extension.frames.encode_zstd, data, listed, len(sizes))):
        return frames
    edges = itertools.accumulate(sizes, initial=0)
    return b"".join([_frame(data[start:stop], None) for start, stop in itertools.pairwise(edges)])


def decompress_into(frames: Bytes, out: NDArray) -> None:
    """Fill `out` with the contents of one or more frames, which must state their sizes."""
    if extension.frames and extension.frames.decode_zstd(frames, out):
        return
    from numcodecs.zstd import decompress  # Unlike the standard module it decodes in place, several times as fast.

    zstd, rest, size = _library(), memoryview(frames), 0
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
