"""The C coder of Blosc and zstd frames, against the libraries. `make sanitize` runs this file under ASan and UBSan."""

import struct
from random import Random
from unittest import mock

import ml_dtypes
import numcodecs.blosc
import numcodecs.zstd
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import random_bits, run_python, weights
from support.extensions import VECTORS, load_extension, using_vectors
from tensorstore_ckpt.codecs import blosc, chunk, extension, zstd

# The odds of each symbol in use.
SHAPES = {
    "one": np.ones(1),
    "two": np.ones(2),
    "lopsided": np.array([999.0, 1]),
    "exponents": np.repeat([25, 17, 5, 1.2, 0.8, 0.3, 0.1, 0.02, 0.005, 0.001], 2),
    "deep": 0.5 ** np.arange(24),
    "fibonacci": 0.618 ** np.arange(30),
    "flat 16": np.ones(16),
    "flat 128": np.ones(128),
    "flat 192": np.ones(192),
    "one common of 256": np.append(2000, np.ones(255)),
    "sloped 256": 0.98 ** np.arange(256),
    "noise": np.ones(256),
}
shapes = st.sampled_from(list(SHAPES))
HALF_THE_EXAMPLES = settings(max_examples=settings().max_examples // 2)
seeds = st.integers(0, 1 << 16)
EDGES = [255, 256, 1023, 1024, 4095, 4096, 16383, 16384, 49151, 49152, 65791, 65792, 131_071, 131_072, 131_073, 270_001]
lengths = st.integers(1, 300) | st.integers(300, 20_000) | st.sampled_from(EDGES)


@pytest.fixture(params=VECTORS)
def native(request):
    with using_vectors("_frames", request.param) as module, mock.patch.object(extension, "frames", module):
        yield module


def without_extension():
    return mock.patch.object(extension, "frames", None)


def symbols(shape, length, seed=0):
    """Odd seeds scatter the symbols over all bytes. Even ones keep them low, where weights may be nibbles."""
    random, odds = np.random.default_rng(seed), SHAPES[shape]
    alphabet = random.permutation(256 if seed % 2 else len(odds))[: len(odds)].astype("u1")
    shares = np.ceil(odds / odds.sum() * 16384).astype(int)
    return alphabet.repeat(shares)[random.integers(shares.sum(), size=length, dtype="u2")]


def elements(plane_shapes, count, seed=0):
    return np.stack([symbols(shape, count, seed + place) for place, shape in enumerate(plane_shapes)], 1).ravel()


def exact(frame):
    """A copy with nothing after it, so that ASan sees a read of even one byte too many."""
    return np.frombuffer(frame, "u1").copy()


def native_zstd(native, frames, length):
    out = np.full(length, 0xAA, "u1")
    return out.tobytes() if native.decode_zstd(exact(frames), out) else None


def native_blosc(native, frame, length):
    out = np.full(length, 0xAA, "u1")
    return out.tobytes() if native.decode_blosc(exact(frame), out, length) else None


def library(decode, frame, length):
    out = np.full(length, 0x55, "u1")
    with without_extension():
        decode(frame, out)
    return out.tobytes()


def blocks(frame):
    """The type and the body of each block of a zstd frame."""
    descriptor, last = frame[4], False
    position = 5 + (not descriptor & 0x20) + (1 << (descriptor >> 6))
    while not last:
        header = int.from_bytes(frame[position : position + 3], "little")
        last, kind = header & 1, header >> 1 & 3
        size = 1 if kind == 1 else header >> 3
        yield kind, frame[position + 3 : position + 3 + size]
        position += 3 + size


def check_zstd_frame(native, data):
    frame = bytes(zstd.compress_huffman(data))
    assert native_zstd(native, frame, len(data)) == data.tobytes()
    assert numcodecs.zstd.decompress(frame) == zstd._library().decompress(frame) == data.tobytes()
    return frame


@pytest.mark.parametrize("shape", SHAPES)
def test_zstd_frames_of_each_length_at_which_the_coding_changes(native, shape):
    for seed in (0, 1):
        data = symbols(shape, max(EDGES), seed)
        for length in [*range(1 + seed, 80, 2), *EDGES]:
            frame = check_zstd_frame(native, data[:length].copy())
        with without_extension():
            assert len(frame) <= 1.003 * len(zstd.compress_huffman(data))


@HALF_THE_EXAMPLES
@given(parts=st.lists(st.tuples(shapes, lengths, seeds), min_size=1, max_size=3))
def test_zstd_frames_whose_statistics_change(native, parts):
    pieces = [symbols(*part) for part in parts]
    joined = np.concatenate(pieces)
    check_zstd_frame(native, joined)
    frames = b"".join(check_zstd_frame(native, piece) for piece in pieces)
    assert native_zstd(native, frames, len(joined)) == joined.tobytes()
    assert native_zstd(native, frames, len(joined) - 1) is native_zstd(native, frames, len(joined) + 1) is None


def test_every_byte_gets_a_code_though_the_sample_misses_it(native):
    common = symbols("two", 50_007)
    for byte in range(256):
        data = common.copy()
        data[[251 * (byte % 199) + 32 + byte % 200, -1]] = byte, 255 - byte
        assert len(check_zstd_frame(native, data)) < len(data) / 4


def test_a_run_of_the_longest_codes(native):
    data = symbols("exponents", 100_000)
    data[251 + 40 : 251 + 70] = data[-30:] = np.arange(100, 130)
    assert len(check_zstd_frame(native, data)) < 0.36 * len(data)


def test_frames_that_the_library_wrote(native):
    seen = set()
    for seed, shape in enumerate(2 * list(SHAPES)):
        for length in (40, 200, 900, 9000, 140_000, 300_000):
            data = symbols(shape, length, seed + seed // len(SHAPES))
            with without_extension():
                frame = zstd.compress_huffman(data)
            found = native_zstd(native, frame, length)
            coded = [body for kind, body in blocks(frame) if kind == 2]
            if any(body[-1] for body in coded):  # It found a match after all.
                assert found is None
                continue
            assert found == data.tobytes()
            for body in (body for body in coded if body[0] & 2):
                kind, size_format = body[0] & 3, body[0] >> 2 & 3
                weights_as = "nibbles" if body[max(3, size_format + 2)] > 127 else "FSE"
                seen |= {size_format, "treeless" if kind == 3 else weights_as}
    assert seen == {0, 1, 2, 3, "nibbles", "FSE", "treeless"}


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize(("length", "header_bytes"), [(30, 1), (31, 1), (4000, 2), (70_000, 3)])
def test_plain_literals_in_a_compressed_block(native, repeated, length, header_bytes):
    data = symbols("one" if repeated else "noise", length, 1).tobytes()
    header = repeated | {1: length << 3, 2: length << 4 | 4, 3: length << 4 | 12}[header_bytes]
    body = header.to_bytes(header_bytes, "little") + (data[:1] if repeated else data) + b"\0"
    frame = struct.pack("<IBBI", 0xFD2FB528, 0x80, 7 << 3, length) + (len(body) << 3 | 5).to_bytes(3, "little") + body
    assert native_zstd(native, frame, length) == numcodecs.zstd.decompress(frame) == data


@pytest.mark.parametrize("itemsize", range(1, 17))
def test_blosc_frames_of_each_element_size(native, itemsize):
    kinds = ["noise", "exponents", "one", "noise", "sloped 256"]
    for count in (1, 127, 128, 1001, 4097, (600_000 // itemsize) | 1):
        data = elements([kinds[(itemsize + place) % len(kinds)] for place in range(itemsize)], count)
        frame = blosc.encode_zstd(data, itemsize, 1)
        assert native_blosc(native, frame, len(data)) == library(blosc.decode, frame, len(data)) == data.tobytes()
    assert bytes(frame) == bytes(extension.encode(native.encode_blosc, data, itemsize))


@HALF_THE_EXAMPLES
@given(planes=st.sampled_from([1, 2, 4, 8]).flatmap(lambda n: st.tuples(*[shapes] * n)), count=lengths, seed=seeds)
def test_each_path_decodes_the_other(native, planes, count, seed):
    data = elements(planes, count // len(planes) + 1, seed)
    ours = blosc.encode_zstd(data, len(planes), 1)
    with without_extension():
        theirs = blosc.encode_zstd(data, len(planes), 1)
    out = np.empty_like(data)
    blosc.decode(exact(theirs), out)
    assert out.tobytes() == library(blosc.decode, ours, len(data)) == data.tobytes()
    assert len(ours) <= len(data) + 16


@given(shape=shapes, length=lengths, seed=seeds)
def test_the_bytes_do_not_depend_on_the_cpu(shape, length, seed):
    data, frames = elements(["noise", shape, "one", "exponents"], length, seed), set()
    with using_vectors("_frames", "portable") as native, mock.patch.object(extension, "frames", native):
        for level in range(len(VECTORS)):
            native.use_vectors(level)
            frames.add((bytes(blosc.encode_zstd(data, 4, 1)), bytes(zstd.compress_huffman(data[1::4].copy()))))
    assert len(frames) == 1


@given(shape=shapes, sizes=st.lists(lengths, min_size=2, max_size=5), seed=seeds)
def test_pieces_in_one_call_are_their_frames_end_to_end(native, shape, sizes, seed):
    data = elements([shape], sum(sizes), seed)
    frames = [bytes(zstd.compress_huffman(piece)) for piece in np.split(data, np.cumsum(sizes[:-1]))]
    assert bytes(zstd.compress_huffman(data, sizes)) == b"".join(frames)


@pytest.mark.parametrize("types", [["bfloat16"], ["f2"], ["f4"], ["bfloat16", "f4"], ["f2", "f4"]], ids=str)
def test_weights_need_no_library_and_are_no_larger(native, types):
    values = weights(250_000, types[0]).astype(types[-1])
    data = values.view("u1")
    frame = extension.encode(native.encode_blosc, data, values.itemsize)
    assert native_blosc(native, frame, len(data)) == data.tobytes()
    assert chunk.least_bytes("auto", 1, values, values.shape) <= len(frame)
    with without_extension():
        assert len(frame) <= 1.001 * len(blosc.encode_zstd(data, values.itemsize, 1))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(100_000),
        np.tile(weights(1500), 100),
        np.tile(random_bits("u1", 700), 300),
        weights(10_000, ml_dtypes.bfloat16).repeat(16),
        weights(100_000) * (random_bits("u1", 100_000) < 9),
        np.concatenate([np.zeros(99_000, "f4"), weights(1000)]),
    ],
    ids=["counting", "tiled", "tiled noise", "runs", "pruned", "zero in the sample"],
)
def test_planes_with_repeats_still_get_matches(native, values):
    data = values.view("u1")
    frame = blosc.encode_zstd(data, values.itemsize, 1)
    assert native_blosc(native, frame, len(data)) is None
    with without_extension():
        assert len(frame) <= 1.003 * len(blosc.encode_zstd(data, values.itemsize, 1))


@pytest.mark.parametrize("shape", [(1, 300), (437, 300), (499, 300), (500, 299)])
@pytest.mark.parametrize("make", [weights, lambda shape: random_bits("f4", shape), lambda shape: np.ones(shape, "f4")])
def test_an_edge_chunk_fills_only_its_region(native, shape, make):
    values = make((500, 300)).view("u4")
    out = np.empty(shape, "u4")
    chunk.decode_chunk("auto", exact(chunk.encode_chunk("auto", 1, values, (500, 300))), out, (500, 300))
    assert np.array_equal(out, values[: shape[0], : shape[1]])


def damaged_copies(frame, count, seed):
    random = Random(seed)
    for _ in range(count):
        bad = exact(frame)
        for _ in range(random.randint(1, 2)):
            span = min(len(bad), random.choice([16, 80, len(bad)]))
            bad[random.randrange(span) * random.choice([1, 1, -1])] ^= 1 << random.randrange(8)
        yield bad[: random.randrange(len(bad))] if random.random() < 0.05 else bad


@pytest.mark.parametrize("shape", SHAPES)
def test_a_damaged_frame_is_declined_or_read_as_the_library_reads_it(native, shape):
    outcomes = set()
    for seed, length in enumerate([50, 300, 1100, 5000]):
        data = symbols(shape, length, seed)
        wide = elements(["exponents", shape], length, seed)
        for frame, size, ours, theirs in (
            (zstd.compress_huffman(data), length, native_zstd, zstd.decompress_into),
            (blosc.encode_zstd(wide, 2, 1), 2 * length, native_blosc, blosc.decode),
        ):
            for bad in damaged_copies(frame, 50, seed):
                found = ours(native, bad, size)
                assert found is None or found == library(theirs, bad, size)
                outcomes.add(found is None)
    assert outcomes == {True, False}


def test_frames_of_other_kinds_are_declined(native):
    data = elements(["noise", "exponents"], 5000)
    assert native_blosc(native, blosc.encode_lz4(data, 2, 9), len(data)) is None
    for shuffle in (numcodecs.blosc.NOSHUFFLE, numcodecs.blosc.BITSHUFFLE):
        frame = numcodecs.blosc.compress(data.view("u2"), b"zstd", 1, shuffle)
        assert native_blosc(native, frame, len(data)) is None
    assert native_zstd(native, numcodecs.zstd.compress(data, 1, checksum=True), len(data)) is None
    assert len(blosc.encode_zstd(data[:0], 2, 1)) == 16
    assert native_zstd(native, b"", 0) is native_blosc(native, b"", 0) is None


def test_the_extension_checks_its_arguments(native):
    eight, room = np.zeros(8, "u1"), np.zeros(9999, "u1")
    for function, *arguments in (
        (native.encode_blosc, eight, eight, 1),
        (native.encode_blosc, eight, room, 0),
        (native.encode_blosc, eight, room, 3),
        (native.encode_blosc, room[:17], room, 17),
        (native.encode_zstd, room, room, struct.pack("<I", len(room))),
        (native.encode_zstd, eight, room, struct.pack("<2I", 4, 5)),
        (native.encode_zstd, room[:20], room, struct.pack("<20I", *[1] * 20)),
        (native.survey, eight, 5),
        (native.decode_blosc, room, eight, 7),
        (native.decode_zstd, room, b"read-only"),
        (native.copy, eight, room),
        (native.copy, room, eight),
    ):
        with pytest.raises(TypeError):
            function(*arguments)


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 127, 128, 4099])
def test_a_copy_at_any_alignment_writes_its_bytes_and_no_others(native, length):
    data = symbols("noise", length + 3)[3:]
    for start in range(65):
        found, expected = np.full((2, length + 130), 0xAA, "u1")
        native.copy(data, found[start : start + length])
        expected[start : start + length] = data
        assert found.tobytes() == expected.tobytes()


def test_weights_are_saved_and_loaded_without_importing_a_codec_library():
    load_extension("_frames")
    code = """
        import sys, numpy as np, tensorstore_ckpt as tc
        tc.loads(tc.dumps(np.random.default_rng(0).normal(0, 0.02, 1 << 19).astype("f4")))
        names = sys.modules.keys() - {"compression.zstd"}  # From Python 3.14 on, shutil imports that.
        print([name for name in names if "numcodecs" in name or name.endswith((".zstd", "._zstd"))])
    """
    assert run_python(code).strip() == "['tensorstore_ckpt.codecs.zstd']"
