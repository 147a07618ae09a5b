"""The codecs as functions of bytes. The C code must agree with the libraries and with NumPy."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorstore_ckpt.codecs import chunk, extension, residual, residual_numpy, sparse, sparse_numpy, zstd
from tensorstore_ckpt.format.dtypes import DTYPES

from .fuzz_input import Target, Variant
from .tally import require

_GUARD = 0xA5


def _fills(decode: Callable[[np.ndarray], object], like: np.ndarray) -> bytes | None:
    """What a decoder makes, or None if it refuses. It must fill all its output, and touch nothing beside it."""
    results = []
    for filler in (_GUARD, 0):
        memory = np.full(like.nbytes + 128, filler, np.uint8)
        try:
            accepted = decode(memory[64:-64].view(like.dtype)) is not False
        except ValueError:
            accepted = False
        require({*memory[:64].tobytes(), *memory[-64:].tobytes()} == {filler}, "it wrote outside its output")
        results.append(memory[64:-64].tobytes() if accepted else None)
    require(results[0] == results[1], "its output depends on what the memory held")
    return results[0]


def _exactly(data: bytes) -> np.ndarray:
    """In memory that ends where they do, so that a sanitizer sees a read of one byte more."""
    return np.frombuffer(data, np.uint8).copy()


def _decoded_both_ways(codec: Any, stored: bytes, like: np.ndarray, chunks: tuple[int, ...]) -> list[bytes | None]:
    """By the library, and by our decoder."""
    results, usual, memory = [], extension.frames, _exactly(stored)
    for extension.frames in (None, usual):
        results.append(_fills(lambda out: chunk.decode_chunk(codec, memory, out, chunks), like))
    return results


def _weights(dtype: str, count: int) -> np.ndarray:
    values = np.random.default_rng(0).normal(0, 20, count).astype(DTYPES[dtype].numpy)
    return values.view(DTYPES[dtype].carrier)


def frame(folder: Path) -> Target:
    """Past the checksum: the stored bytes of each codec, into our decoder and into the library's."""

    def parse(codec: Any, like: np.ndarray, chunks: tuple[int, ...], data: bytes) -> bool:
        results = _decoded_both_ways(codec, data, like, chunks)
        require(None in results or results[0] == results[1], "our decoder and the library give different values")
        return results[1] is not None

    arrays = [_weights("bfloat16", 600), _weights("float32", 100), _weights("int64", 300), np.zeros(70_001, "u4")]
    arrays.append(_weights("float16", 5000))
    variants = [
        Variant(bytes(chunk.encode_chunk(codec, 1, values, values.shape)), partial(parse, codec, values, values.shape))
        for codec in ("auto", "lz4", "zstd", "gzip")
        for values in arrays
    ]
    # An edge chunk, of which only the start is wanted, and bare frames of Huffman codes.
    variants.append(Variant(variants[0].seed, partial(parse, "auto", arrays[0][:333], arrays[0].shape)))
    for plane in (values.view(np.uint8)[1::2].copy() for values in (arrays[0], arrays[4])):
        variants.append(Variant(bytes(zstd.compress_huffman(plane)), partial(parse, "zstd", plane, plane.shape)))
    return Target(variants)


def encoder(folder: Path) -> Target:
    """Any values, through our encoder and back through each decoder."""

    def parse(carrier: str, length: int | None, data: bytes) -> bool:
        if length:  # The input gives only the odds of each byte, so that a short one makes several blocks.
            data = _exactly(data or b"0")[picks[:length] % max(1, len(data))].tobytes()
        values = _exactly(data[: len(data) - len(data) % np.dtype(carrier).itemsize]).view(carrier)
        if not len(values):
            return False
        frames = {"auto": chunk.encode_chunk("auto", 1, values, values.shape)}
        frames["zstd"] = zstd.compress_huffman(values.view(np.uint8))
        for codec, stored in frames.items():
            results = _decoded_both_ways(codec, bytes(stored), values, values.shape)
            require(results == [values.tobytes()] * 2, f"a frame of {codec} does not decode to its values")
        return True

    picks = np.random.default_rng(0).integers(0, 1 << 16, 270_002)
    seeds = {"u1": "float8_e4m3fn", "u2": "bfloat16", "u4": "float32", "u8": "float64", "c16": "float16"}
    variants = [Variant(_weights(dtype, 1500).tobytes(), partial(parse, name, None)) for name, dtype in seeds.items()]
    skewed = b"".join([bytes([symbol]) * 2**symbol for symbol in range(12)])
    return Target([*variants, *(Variant(skewed, partial(parse, *size)) for size in (("u1", 9000), ("u2", len(picks))))])


def residuals(folder: Path) -> Target:
    """A residual's stored bytes, and its content in a valid frame. The C and NumPy decoders must agree."""

    def parse(base: np.ndarray, dtype: str, data: bytes) -> bool:
        stored, results, usual = _exactly(data), [], residual.implementation
        for residual.implementation in (residual_numpy, usual):
            results.append(_fills(partial(residual.decode, stored, base, DTYPES[dtype]), base))
        require(results[0] == results[1], "the C and NumPy decoders disagree")
        return results[0] is not None

    def parse_content(base: np.ndarray, dtype: str, masked: int, content: bytes) -> bool:
        return parse(base, dtype, struct.pack("<IB", len(content), masked) + zstd.compress(content, 1))

    variants = []
    for dtype in ("bfloat16", "float32", "float64", "int8"):
        base = _weights(dtype, 400)
        for changed in (slice(None), slice(None, None, 37), slice(128, 256)):
            values = base.copy()
            values[changed] += 3
            stored = residual.encode(values, base, DTYPES[dtype])
            size, masked = struct.unpack_from("<IB", stored)
            zstd.decompress_into(stored[5:], content := np.empty(size, np.uint8))
            variants.append(Variant(stored, partial(parse, base, dtype)))
            variants.append(Variant(content.tobytes(), partial(parse_content, base, dtype, masked)))
    return Target(variants)


def sparse_residuals(folder: Path) -> Target:
    """Stored bytes, content in a valid frame, and any values to code. C and NumPy must agree."""

    def both_ways(job: Callable[[], bytes | None]) -> bytes | None:
        results, usual = [], sparse.implementation
        for sparse.implementation in (sparse_numpy, usual):
            results.append(job())
        require(results[0] == results[1], "C and NumPy disagree")
        return results[0]

    def decoded(base: np.ndarray, dtype: str, data: bytes) -> bytes | None:
        return both_ways(partial(_fills, partial(sparse.decode, _exactly(data), base, DTYPES[dtype]), base))

    def encoded(base: np.ndarray, values: np.ndarray) -> bytes | None:
        changes = sparse.advance(moved := base.copy(), values)
        require(moved.tobytes() == values.tobytes(), "the base has not become the values")
        return None if changes is None else changes.encode()

    def parse(base: np.ndarray, dtype: str, data: bytes) -> bool:
        return decoded(base, dtype, data) is not None

    def parse_content(base: np.ndarray, dtype: str, data: bytes) -> bool:
        return parse(base, dtype, data[:12] + zstd.compress(data[12:], 1))

    def parse_values(base: np.ndarray, dtype: str, flips: bytes) -> bool:
        base = base[: len(flips) // base.itemsize]
        values = (base.view(np.uint8) ^ _exactly(flips[: base.nbytes])).view(base.dtype)
        if (stored := both_ways(partial(encoded, base, values))) is None:
            return False
        require(decoded(base, dtype, stored) == values.tobytes(), "a residual does not decode to its values")
        return True

    variants = []
    for dtype in ("int8", "bfloat16", "float32", "float64", "complex128"):
        base = _weights(dtype, 700)
        for changed, step in ((slice(100, 200), 3), (slice(None, None, 37), 200), (slice(5, None, 300), 1)):
            values = base.copy()
            values.view(f"u{min(base.itemsize, 8)}")[changed] += step
            changes = sparse.advance(base.copy(), values)
            stored = changes.encode()
            zstd.decompress_into(stored[12:], content := np.empty(changes.nbytes, np.uint8))
            variants.append(Variant(stored, partial(parse, base, dtype)))
            variants.append(Variant(stored[:12] + content.tobytes(), partial(parse_content, base, dtype)))
        flips = base.view(np.uint8) ^ values.view(np.uint8)
        variants.append(Variant(flips.tobytes(), partial(parse_values, base, dtype)))
    return Target(variants)
