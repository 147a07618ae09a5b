"""The sparse residual. `make sanitize` runs this file against the C code built with ASan and UBSan."""

import re
import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import zstd

from support import NARROW_TYPES, ROOT, STANDARD_TYPES, random_bits
from support.extensions import using_vectors
from tensorstore_ckpt.codecs import sparse, sparse_numpy
from tensorstore_ckpt.format.dtypes import DTYPES

TYPES = [DTYPES[dtype.name] for dtype in STANDARD_TYPES + NARROW_TYPES]
WIDTHS = [1, 2, 4, 8]


@pytest.fixture(scope="module", params=["portable", "AVX2"])
def native(request):
    """The code has one vector level, which any above the portable one selects."""
    with using_vectors("_residual", request.param) as module:
        yield module


def using(implementation):
    return mock.patch.object(sparse, "implementation", implementation)


def placed(array, offset):
    """A copy that starts `offset` bytes into its memory and ends with it, so that ASan sees one byte too many."""
    return np.append(np.zeros(offset, "u1"), array.view("u1"))[offset:].view(array.dtype)


def assert_exact_and_equal(native, values, base, dtype=None, offsets=(0, 0)):
    """Both implementations write the same bytes, and each returns every bit from them."""
    dtype, written = dtype or DTYPES[values.dtype.name], set()
    for implementation in (native, sparse_numpy):
        moved, out = placed(base, offsets[1]), placed(np.ones_like(base), offsets[1])
        with using(implementation):
            changes = sparse.advance(moved, placed(values, offsets[0]))
            assert moved.tobytes() == values.tobytes()
            if changes is None:
                assert base.tobytes() == values.tobytes()
            else:
                assert sparse.decode(changes.encode(), base, dtype, out)
                assert out.tobytes() == values.tobytes()
        written.add(changes and changes.encode())
    assert len(written) == 1
    if changes:
        new, old = (side.view(f"u{changes.width}") for side in (values, base))
        positions, moves = changes.expanded()
        assert np.array_equal(positions, np.flatnonzero(new != old))
        assert np.array_equal(old[positions] + moves, new[positions])
    return changes


def decoded_alike(native, stored, base):
    """The values, or None if both implementations refuse."""
    results = set()
    for implementation in (native, sparse_numpy):
        out = np.zeros_like(base)
        with using(implementation):
            try:
                sparse.decode(stored, base, DTYPES[base.dtype.name], out)
                results.add(out.tobytes())
            except ValueError:
                results.add(None)
    (result,) = results
    return result


def test_every_pair_of_8_bit_patterns(native):
    values, base = (grid.ravel().astype("u1") for grid in np.mgrid[:256, :256])
    changes = assert_exact_and_equal(native, values, base)
    assert (len(changes.steps), len(changes.wide)) == (256 * 255, 0)


def test_every_16_bit_step(native):
    steps = np.arange(1 << 16, dtype="u2")
    for base in (np.zeros_like(steps), np.full_like(steps, 0x8000), random_bits("u2", len(steps))):
        changes = assert_exact_and_equal(native, base + steps, base)
        assert len(changes.wide) == 2 * (0xFFFF - 255)


@pytest.mark.parametrize("width", [4, 8])
def test_every_pair_of_special_wide_words(native, width):
    centres = np.array([0, *(1 << bit for bit in range(7, 8 * width, 8)), 1 << 8 * width - 2], f"u{width}")
    specials = np.concatenate([centres - 1, centres, centres + 1])
    values, base = (grid.ravel() for grid in np.meshgrid(*[np.append(specials, 0 - specials)] * 2))
    assert_exact_and_equal(native, values, base)


@pytest.mark.parametrize("width", WIDTHS)
def test_each_bit_of_a_cache_line_alone(native, width):
    """Each line differs in one bit, and then so does each word of a tail that is shorter than a line."""
    flips = np.packbits(np.eye(512, dtype=bool), axis=1, bitorder="little").ravel()
    flips = np.append(flips, np.eye(width, dtype="u1")[:7]).view(f"u{width}")
    base = random_bits(flips.dtype, len(flips))
    assert len(assert_exact_and_equal(native, base ^ flips, base).steps) == 512 + min(width, 7)


@pytest.mark.parametrize("width", WIDTHS)
def test_gaps_around_the_escape(native, width):
    gaps = [255, 0, 1, 254, 256, 509, 510, 511, 255 * 300]
    positions = np.cumsum(np.add(gaps, 1)) - 1
    expected = [byte for gap in gaps for byte in [255] * (gap // 255) + [gap % 255]]
    for tail in (0, 600):
        base = np.zeros(positions[-1] + 1 + tail, f"u{width}")
        values = base.copy()
        values[positions] = 1
        assert assert_exact_and_equal(native, values, base).gaps.tolist() == expected


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)
def test_every_type(native, dtype):
    """No word stays, so that each part needs all its room."""
    base = random_bits("u1", 131 * dtype.itemsize)
    changes = assert_exact_and_equal(native, (base ^ 0x55).view(dtype.carrier), base.view(dtype.carrier), dtype)
    assert (changes.width, len(changes.steps)) == ((8, 262) if dtype.name == "complex128" else (dtype.itemsize, 131))


@pytest.mark.parametrize("width", WIDTHS)
def test_lengths_around_a_line_and_a_block_of_lines(native, width):
    for nbytes in (0, 8, 56, 64, 72, 128, 4032, 4096, 4160, 8192):
        for count in range(max(0, nbytes // width - 1), nbytes // width + 2):
            base = random_bits(f"u{width}", count)
            assert assert_exact_and_equal(native, base, base) is None
            values = base.copy()
            values[-1:] += 1
            assert_exact_and_equal(native, values, base)


@given(
    dtype=st.sampled_from(TYPES),
    count=st.integers(1, 80) | st.integers(80, 9000),
    changed=st.sampled_from([0, 0.001, 0.05, 0.33, 1]),
    run=st.sampled_from([1, 700]),
    most=st.sampled_from([2, 256]),
    low_byte_only=st.booleans(),
    offsets=st.tuples(st.integers(0, 17), st.integers(0, 17)),
)
def test_any_type_length_density_and_alignment(native, dtype, count, changed, run, most, low_byte_only, offsets):
    base, other = (random_bits("u1", (count, dtype.itemsize), seed, most) for seed in (1, 2))
    if low_byte_only:
        other[:, 1:] = base[:, 1:]
    chosen = (np.random.default_rng(count).random(count) < changed).repeat(run)[:count]
    pair = (side.ravel().view(dtype.carrier) for side in (np.where(chosen[:, None], other, base), base))
    assert_exact_and_equal(native, *pair, dtype, offsets)


@pytest.mark.parametrize("width", WIDTHS)
def test_both_decoders_agree_on_damaged_content(native, width):
    random, base = np.random.default_rng(width), random_bits(f"u{width}", 900)
    values = base.copy()
    values[[0, 1, 300, 301, 640, 899]] += np.array([1, 200, 3, 129, 255, 2], base.dtype)
    stored = assert_exact_and_equal(native, values, base).encode()
    plain, outcomes = stored[:12] + zstd.decompress(stored[12:]), []
    for at in range(len(plain)):
        for byte in {0, 255, (plain[at] + 1) % 256, (plain[at] - 1) % 256, random.integers(256)} - {plain[at]}:
            bad = plain[:at] + bytes([byte]) + plain[at + 1 :]
            outcomes.append(decoded_alike(native, bad[:12] + zstd.compress(bad[12:]), base))
    assert values.tobytes() not in outcomes
    assert min(outcomes.count(None), len(outcomes) - outcomes.count(None)) > 20
    assert {decoded_alike(native, stored[:length], base) for length in range(len(stored))} == {None}
    assert decoded_alike(native, stored + b"\0", base) is None
    assert decoded_alike(native, stored, base[:-1]) is None


@pytest.mark.parametrize(
    ("gaps", "steps", "wide", "fit"),
    [
        ([255, 44], [0], [], True),
        ([44, 255], [255], [0, 0], True),
        ([255, 45], [0], [], False),
        ([45, 255], [0], [], False),
        ([0, 0], [0], [], False),
        ([0, 255], [0, 0], [], False),
        ([0], [255], [], False),
        ([0], [0], [0, 0], False),
        ([0], [255], [0], False),
        ([0], [255], [0, 0, 0], False),
    ],
)
def test_changes_that_do_not_fit_touch_nothing(native, gaps, steps, wide, fit):
    parts = [np.array(part, "u1") for part in (gaps, steps, wide)]
    for implementation in (native, sparse_numpy):
        assert implementation.fits(*parts, 300, 2) is fit
        if not fit:
            with pytest.raises(ValueError, match="do not fit"):
                implementation.patch(*parts, values := np.zeros(600, "u1"), 2)
            assert not values.any()


def test_a_residual_without_a_change_is_refused(native):
    stored = struct.pack("<III", 1, 0, 0) + zstd.compress(b"\xff")
    assert decoded_alike(native, stored, np.zeros(300, "u2")) is None


def test_the_extension_checks_its_arguments(native):
    def arguments():
        return [np.full(8, 9, "u1"), *(np.zeros(size, "u1") for size in (8, 4, 4, 8))]

    assert native.advance(*arguments(), 2) == (4, 4, 4)
    for at in range(5):
        given = arguments()
        for wrong in [given[at][:-1]] + [given[at].tobytes()] * (at > 0):  # Too short, and read-only.
            with pytest.raises(TypeError):
                native.advance(*given[:at], wrong, *given[at + 1 :], 2)
    with pytest.raises(TypeError):
        native.advance(*(np.zeros(7, "u1") for _ in range(5)), 2)
    change = b"\0", b"\0", b""
    assert (native.fits(*change, 1, 2), native.fits(*change, -1, 2)) == (True, False)
    for width in (-1, 0, 3, 16):
        with pytest.raises(TypeError):
            native.advance(*(np.zeros(48, "u1") for _ in range(5)), width)
        with pytest.raises(ValueError, match="do not fit"):
            native.patch(*change, np.zeros(48, "u1"), width)
        assert not native.fits(*change, 48, width)
    with pytest.raises(ValueError, match="do not fit"):
        native.patch(*change, np.zeros(1, "u1"), 2)
    with pytest.raises(TypeError):
        native.patch(*change, bytes(2), 2)


def test_the_example_in_the_specification(native):
    section = (ROOT / "FORMAT.md").read_text().partition("### 12.5")[2].partition("\n## ")[0]
    moves = re.findall(r"(\d+)\s+(?:goes\s+)?from\s+`(\w{4})`\s+to\s+`(\w{4})`", section)
    base, values = np.zeros((2, 1000), "u2")
    for position, old, new in moves:
        base[int(position)], values[int(position)] = int(old, 16), int(new, 16)
    stored = assert_exact_and_equal(native, values, base, DTYPES["bfloat16"]).encode()
    listed = re.findall(r"^    ((?:[0-9a-f]{2} )+) ", section, re.MULTILINE)
    assert f"`{stored[:12].hex(' ')}`" in section
    assert zstd.decompress(stored[12:]) == bytes.fromhex("".join(listed))
