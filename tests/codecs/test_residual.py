"""The residual codec. `make sanitize` runs this file against the C code built with ASan and UBSan."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import zstd

from support import NARROW_TYPES, ROOT, STANDARD_TYPES, random_bits, weights
from support.extensions import using_vectors
from tensorstore_ckpt.codecs import residual, residual_numpy
from tensorstore_ckpt.format.dtypes import DTYPES

TYPES = [DTYPES[dtype.name] for dtype in STANDARD_TYPES + NARROW_TYPES]


@pytest.fixture(scope="module", params=["portable", "AVX-512"])
def native(request):
    with using_vectors("_residual", request.param) as module:
        yield module


def assert_exact_and_equal(native, values, base, dtype):
    """Both implementations write the same bytes, and each returns every bit from them."""
    written = set()
    for implementation in (native, residual_numpy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(residual, "implementation", implementation)
            stored, out = residual.encode(values, base, dtype), np.ones_like(values)
            assert residual.decode(stored, base, dtype, out)
        assert out.tobytes() == values.tobytes()
        written.add(stored)
    (stored,) = written
    return stored


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype.bits == 8], ids=lambda dtype: dtype.name)
def test_every_pair_of_8_bit_patterns(native, dtype):
    values, base = (grid.ravel().astype("u1") for grid in np.mgrid[:256, :256])
    assert_exact_and_equal(native, values, base, dtype)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_pattern_on_both_sides(native, name):
    patterns = np.arange(1 << 16, dtype="u2")
    others = [np.roll(patterns, step) for step in (1, -1, 1 << 15)] + [np.random.default_rng(0).permutation(patterns)]
    others += [np.full_like(patterns, special) for special in (0, 0x8000, 0x7C00, 0x7F80, 0x7FFF, 0xFFFF)]
    for other in others:
        assert_exact_and_equal(native, patterns, other, DTYPES[name])
        assert_exact_and_equal(native, other, patterns, DTYPES[name])


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "complex128", "int32", "uint64"])
def test_every_pair_of_special_wide_values(native, name):
    dtype = DTYPES[name]
    real = np.dtype(f"f{dtype.itemsize // (2 if dtype.kind == 'complex' else 1)}")
    info = np.finfo(real)
    magnitudes = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan], real)
    centres = np.concatenate([magnitudes, -magnitudes]).view(f"u{real.itemsize}")
    specials = np.concatenate([centres - 1, centres, centres + 1])
    values, base = (grid.ravel().view(dtype.carrier) for grid in np.meshgrid(specials, specials))
    assert_exact_and_equal(native, values, base, dtype)


@given(
    dtype=st.sampled_from(TYPES),
    count=st.integers(1, 80) | st.integers(80, 9000),
    changed=st.sampled_from([0, 0.001, 0.05, 0.33, 1]),
    run=st.sampled_from([1, 700]),
    most=st.sampled_from([2, 256]),
    low_bits=st.sampled_from([0, 1, 3]),
    misaligned=st.booleans(),
)
def test_any_type_length_and_density(native, dtype, count, changed, run, most, low_bits, misaligned):
    base, other = (random_bits("u1", (count, dtype.itemsize), seed, most) << low_bits for seed in (1, 2))
    chosen = (np.random.default_rng(count).random(count) < changed).repeat(run)[:count]
    pair = [np.append(np.uint8([0] * misaligned), side) for side in (np.where(chosen[:, None], other, base), base)]
    assert_exact_and_equal(native, *(side[misaligned:].view(dtype.carrier) for side in pair), dtype)


def test_what_the_codec_gains(native):
    bfloat16, float32 = DTYPES["bfloat16"], DTYPES["float32"]
    old = weights(400_000)
    moved = (old + weights(400_000, seed=1) / 2000, old)

    def size(pair, dtype):
        return len(assert_exact_and_equal(native, *(side.view(dtype.carrier) for side in pair), dtype))

    narrow = size([side.astype(bfloat16.numpy) for side in moved], bfloat16)
    assert narrow < 0.08 * 800_000
    assert size([side.astype(bfloat16.numpy).astype("f4") for side in moved], float32) < 1.02 * narrow
    half_of_the_rows = np.where(np.arange(400_000) // 800 % 2, *moved)
    assert size((half_of_the_rows, old), float32) < 0.51 * size(moved, float32)


@given(data=st.data(), dtype=st.sampled_from(TYPES), sparse=st.booleans())
@pytest.mark.slow
def test_both_decoders_agree_on_damaged_content_and_wrong_bases(native, data, dtype, sparse):
    elements = residual._elements(dtype)
    base = random_bits("u1", 3008 * dtype.itemsize, most=3)
    values = base ^ (
        random_bits("u1", len(base), seed=1) * (random_bits("u1", len(base), seed=2) < (9 if sparse else 255))
    )
    content = np.empty(len(base) + 4000, "u1")
    content = content[: native.encode(values, base, content, *elements)[-1]].copy()
    for _ in range(20):
        bad, other = content.copy(), base.copy()
        target = data.draw(st.sampled_from([bad[:40], bad, other]))
        target[data.draw(st.integers(0, len(target) - 1))] = data.draw(st.integers(0, 255))
        bad = bad[: data.draw(st.just(len(bad)) | st.integers(0, len(bad)))].copy()
        other = data.draw(st.sampled_from([other, other, np.full_like(other, 2)]))
        first, second = np.zeros_like(base), np.zeros_like(base)
        valid = native.decode(bad, other, first, *elements)
        assert valid == residual_numpy.decode(bad, other, second, *elements)
        assert not valid or np.array_equal(first, second)


def test_the_extension_checks_its_arguments(native):
    eight, room = np.zeros(8, "u1"), np.zeros(9999, "u1")
    for arguments in ((eight, eight[:4], room, 2, 7, 8), (eight, eight, room, 3, 0, 0), (eight, eight, eight, 1, 0, 0)):
        with pytest.raises(TypeError):
            native.encode(*arguments)
    with pytest.raises(TypeError):
        native.decode(room, eight, eight, 2, 9, 8)


def test_the_example_in_the_specification():
    section = (ROOT / "FORMAT.md").read_text().partition("### 12.4")[2].partition("### 12.5")[0]
    rows = [line.split("|") for line in section.splitlines() if re.match(r"\| -?\d", line)]
    base, values = (np.array([float(row[column]) for row in rows], "bfloat16").view("u2") for column in (1, 4))
    stored = residual.encode(values, base, DTYPES["bfloat16"])
    listed = re.findall(r"^    ((?:[0-9a-f]{2} )+) ", section, re.MULTILINE)
    assert (stored[:5].hex(" "), zstd.decompress(stored[5:])) == ("19 00 00 00 00", bytes.fromhex("".join(listed)))
