"""The codecs by name, and the coding of one chunk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import UsageError, suggestion
from ..format.checksums import Bytes
from ..format.dtypes import NDArray, as_bytes
from ..format.grid import Shape, whole_box
from ..format.layout import CodecName
from . import blosc, deflate, zstd
from .planes import choose_zstd_coders


class Codec(NamedTuple):
    # Of the bytes, the element size and the level.
    encode: Callable[[NDArray, int, int], Bytes]
    # Fills its second argument, or raises ValueError.
    decode: Callable[[Bytes, NDArray], None]
    levels: range = range(0)
    default_level: int = 0
    # Whether `codec=` may name it. The others stand in for one of those, in some container or grid.
    offered: bool = True
    # Whether a chunk at an array's edge is padded to the full shape, as Zarr requires.
    padded: bool = True
    # With the arguments of `encode`: a size that it cannot get below, found at a fraction of its cost.
    least_bytes: Callable[[NDArray, int, int], int] | None = None
    # Fills its second argument with the start of a chunk of the given size. False means that it cannot.
    decode_start: Callable[[Bytes, NDArray, int], bool] | None = None


def _filling(decompress: Callable[[Bytes, int], Bytes]) -> Callable[[Bytes, NDArray], None]:
    def decode(stored: Bytes, out: NDArray) -> None:
        np.copyto(out, np.frombuffer(decompress(stored, len(out)), np.uint8))

    return decode


def _unchanged(stored: Bytes, size: int) -> Bytes:
    if len(stored) != size:
        raise ValueError("the chunk has the wrong size")
    return stored


def _deflate(framing: int) -> Codec:
    decode = _filling(lambda stored, size: deflate.decompress(stored, size, framing))
    return Codec(lambda data, _, level: deflate.compress(data, level, framing), decode, range(10), 6)


def _uncoded_planes_bytes(data: NDArray, itemsize: int, level: int) -> int:
    return len(data) // itemsize * choose_zstd_coders(data, itemsize, level).count(None)


_UNCOMPRESSED = Codec(lambda data, *_: data, _filling(_unchanged), least_bytes=lambda data, *_: len(data))

CODECS: dict[CodecName, Codec] = {
    "auto": Codec(
        blosc.encode_zstd,
        blosc.decode,
        range(1, 23),
        1,
        least_bytes=_uncoded_planes_bytes,
        decode_start=blosc.decode_start,
    ),
    "zstd": Codec(lambda data, _, level: zstd.compress(data, level), zstd.decompress_into, range(1, 23), 3),
    "lz4": Codec(blosc.encode_lz4, blosc.decode, range(1, 10), 9),
    "gzip": _deflate(deflate.GZIP),
    "zlib": _deflate(deflate.ZLIB)._replace(offered=False),
    "bytes": _UNCOMPRESSED._replace(offered=False),
    "none": _UNCOMPRESSED._replace(padded=False),
}
CODEC_NAMES = tuple(name for name, codec in CODECS.items() if codec.offered)


def checked_codec(codec: str) -> CodecName:
    for known in CODEC_NAMES:
        if codec == known:
            return known
    raise UsageError(f"Unknown codec {codec!r}. {suggestion(str(codec), CODEC_NAMES, f'Use one of {CODEC_NAMES}.')}")


def encode_chunk(codec: CodecName, level: int, values: NDArray, chunks: Shape) -> Bytes:
    """The stored bytes of `values`, padded to `chunks` as Zarr requires. They may share memory with `values`."""
    if CODECS[codec].padded and values.shape != chunks:
        padded = np.zeros(chunks, values.dtype)
        padded[whole_box(values.shape)] = values
        values = padded
    return CODECS[codec].encode(as_bytes(values), values.itemsize, level)


def encode_stretch(codec: CodecName, level: int, values: NDArray, chunks: Shape) -> Iterator[tuple[Bytes, Bytes]]:
    """The raw and the stored bytes of each chunk of a stretch (see `Grid.stretches`), which is contiguous."""
    data, itemsize, encode, count = as_bytes(values), values.itemsize, CODECS[codec].encode, math.prod(chunks)
    if values.size <= count:
        yield data, encode_chunk(codec, level, values, chunks)
        return
    for start in range(0, len(data), step := count * itemsize):
        raw = data[start : start + step]
        if len(raw) == step:
            yield raw, encode(raw, itemsize, level)
        else:
            yield raw, encode_chunk(codec, level, raw.view(values.dtype), (count,))


def least_bytes(codec: CodecName, level: int, values: NDArray, chunks: Shape) -> int:
    """A size that `encode_chunk` cannot get below, found at a fraction of its cost."""
    least = CODECS[codec].least_bytes
    return least(as_bytes(values), values.itemsize, level) if least and values.shape == chunks else 0


def decode_chunk(codec: CodecName, stored: Bytes, out: NDArray, chunks: Shape) -> None:
    """Fill `out`, which is contiguous, or raise ValueError."""
    found = CODECS[codec]
    if not found.padded or out.shape == chunks:
        found.decode(stored, as_bytes(out))
        return
    start = found.decode_start if out.shape[1:] == chunks[1:] else None  # Then the padding comes last.
    if not (start and start(stored, as_bytes(out), math.prod(chunks) * out.itemsize)):
        padded = np.empty(chunks, out.dtype)
        found.decode(stored, as_bytes(padded))
        out[...] = padded[whole_box(out.shape)]


def decode_stretch(codec: CodecName, stored: Iterable[Bytes], out: NDArray, chunks: Shape) -> None:
    """`decode_chunk` for the chunks of a stretch of more than one."""
    data, decode, count = as_bytes(out), CODECS[codec].decode, math.prod(chunks)
    start, step = 0, count * out.itemsize
    for chunk in stored:
        if len(raw := data[start : (start := start + step)]) == step:
            decode(chunk, raw)
        else:
            decode_chunk(codec, chunk, raw.view(out.dtype), (count,))
