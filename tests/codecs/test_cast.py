"""The C cast from float32 to bfloat16, against ml_dtypes. `make sanitize` runs this file under ASan and UBSan."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import random_bits
from support.extensions import VECTORS, using_vectors
from tensorstore_ckpt.arrays.array import MemoryArray
from tensorstore_ckpt.arrays.cast import cast
from tensorstore_ckpt.codecs import extension
from tensorstore_ckpt.format.dtypes import DTYPES

# Exact, a tie, and their neighbours. Under the high half of an infinity, all but the first make a NaN.
LOW_HALVES = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]


@pytest.fixture(params=VECTORS)
def native(request):
    with using_vectors("_frames", request.param) as module, mock.patch.object(extension, "frames", module):
        yield module


def expected(values):
    with np.errstate(all="ignore"):
        return values.view("f4").astype(ml_dtypes.bfloat16).view("u2")


def test_every_high_half(native):
    high = np.arange(1 << 16, dtype="u4") << 16
    for low in (*LOW_HALVES, random_bits("u2", len(high))):
        native.to_bfloat16(high | low, out := np.empty(len(high), "u2"))
        assert np.array_equal(out, expected(high | low))


def test_any_length_and_alignment(native):
    """The special values reach every lane, and the loop's tail. Both buffers end with their memory, for ASan."""
    specials = [0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0xFF800000, 0x3F808000, 0x3F818000, 0x80000001]
    for count in (*range(70), 127, 129, 255, 1001):
        for values in (random_bits("u4", count, seed=count), np.resize(np.array(specials, "u4"), count)):
            for before_values, before_out in ((0, 0), (1, 0), (2, 1), (3, 3), (4, 2)):
                memory = np.append(np.zeros(before_values, "u1"), values.view("u1"))
                out = np.full(before_out + 2 * count, 0xAA, "u1")
                native.to_bfloat16(memory[before_values:], out[before_out:])
                assert out.tobytes() == b"\xaa" * before_out + expected(values).tobytes()


def test_the_extension_checks_its_arguments(native):
    for values, out in ((8, 2), (8, 6), (9, 4), (6, 3)):
        with pytest.raises(TypeError, match="sizes differ"):
            native.to_bfloat16(bytes(values), bytearray(out))
    with pytest.raises(TypeError):
        native.to_bfloat16(bytes(8), bytes(4))


@pytest.mark.parametrize("chunks", [(37, 50), (8, 50), (16, 7)], ids=["whole", "rows", "tiles"])
def test_a_load_casts_with_any_grid(native, tmp_path, chunks):
    """A tile is no contiguous part of the output."""
    values = random_bits("f4", (37, 50))
    tc.save({"x": values}, tmp_path / "x.tsckpt", rules=[tc.Rule("x", chunks=chunks)])
    assert np.array_equal(tc.load(tmp_path / "x.tsckpt", dtype="bfloat16")["x"].view("u2"), expected(values))


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2], np.s_[::-1], np.s_[:, 3:9], np.s_[:, 5]], ids=str)
def test_input_and_output_need_not_be_contiguous(native, view):
    for values in (random_bits("u4", (37, 50))[view], random_bits("u4", (50, 37)).T[view]):
        array = cast(MemoryArray(values, DTYPES["float32"]), DTYPES["bfloat16"])
        with mock.patch.object(native, "to_bfloat16", wraps=native.to_bfloat16) as called:
            assert np.array_equal(array.values(), expected(values))
        assert called.call_count == 1
        out = np.zeros((*values.shape, 2), "u2")
        array.read_box(tuple(slice(0, length) for length in values.shape), out[..., 0])
        assert np.array_equal(out, np.stack([expected(values), np.zeros(values.shape, "u2")], -1))
