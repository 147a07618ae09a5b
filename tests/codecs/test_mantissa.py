"""Rounding, in C and in NumPy, against arithmetic on the values. `make sanitize` runs it under ASan and UBSan."""

from unittest import mock

import numpy as np
import pytest

from support import random_bits
from support.extensions import VECTORS, load_extension, using_vectors
from tensorstore_ckpt.codecs import extension
from tensorstore_ckpt.codecs.mantissa import MANTISSA_BITS, round_mantissas
from tensorstore_ckpt.format.dtypes import DTYPES


@pytest.fixture(params=["NumPy", *VECTORS[:2]])
def _each_version(request):
    if request.param == "NumPy":
        with mock.patch.object(extension, "frames", None):
            yield
    else:
        with using_vectors("_frames", request.param) as module, mock.patch.object(extension, "frames", module):
            yield


def samples(dtype):
    """All values of 16 bits. Of wider types each exponent, subnormals of each length, ties and their neighbours."""
    high = np.arange(1 << 16).astype(dtype.carrier)
    if dtype.bits == 16:
        return high
    high, noise = high << dtype.bits - 16, random_bits(dtype.carrier, 1 << 12)
    short = noise >> (np.arange(len(noise)) % dtype.bits).astype(dtype.carrier)
    return np.concatenate([high, high[::3] + 1, high[1::3] - 1, noise, short, ~short])


def by_arithmetic(values, kept, largest):
    fractions, exponents = np.frexp(values)
    scaled = np.ldexp(fractions, kept + 1)
    nearest, down = (np.ldexp(whole(scaled), exponents - kept - 1) for whole in (np.rint, np.trunc))
    return np.where(np.abs(nearest) <= largest, nearest, down)


@pytest.mark.usefixtures("_each_version")
@pytest.mark.parametrize("name", MANTISSA_BITS)
def test_to_nearest_even_within_the_range(name):
    dtype, stored = DTYPES[name], MANTISSA_BITS[name]
    bits = samples(dtype)
    with np.errstate(all="ignore"):
        values = bits.view(dtype.numpy).astype("f8")
        ordinary = np.isfinite(values) & (values != 0)
        before = values[ordinary]
        for kept in (1, 4, stored - 1):
            rounded = round_mantissas(bits, dtype, kept)
            after = rounded[ordinary].view(dtype.numpy).astype("f8")
            assert np.array_equal(after, by_arithmetic(before, kept, np.abs(before).max()))
            assert np.abs((after - before) / before).max() <= 2.0 ** -(kept + 1)
            assert np.array_equal(rounded[~ordinary], bits[~ordinary])  # Zeros, infinities and each NaN
            assert np.array_equal(round_mantissas(rounded, dtype, kept), rounded)


@pytest.mark.usefixtures("_each_version")
@pytest.mark.parametrize("name", MANTISSA_BITS)
def test_any_length_alignment_and_strides(name):
    dtype = DTYPES[name]
    bits = random_bits(dtype.carrier, 600)
    expected = round_mantissas(bits, dtype, 3)
    for count in (0, 1, 31, 255, 256, 257, 600):
        unaligned = np.frombuffer(b"\0" + bits[:count].tobytes(), np.uint8)[1:].view(dtype.carrier)
        assert np.array_equal(round_mantissas(unaligned, dtype, 3), expected[:count])
    assert np.array_equal(round_mantissas(bits.reshape(20, 30).T[::-2], dtype, 3), expected.reshape(20, 30).T[::-2])


@pytest.mark.parametrize(
    ("size", "arguments"), [(4, (4, 23, 3)), (8, (3, 10, 3)), (8, (4, 23, 23)), (8, (4, 23, 0)), (8, (2, 23, 3))]
)
def test_the_c_code_refuses_what_it_cannot_do(size, arguments):
    with pytest.raises(TypeError, match="sizes differ|no such rounding"):
        load_extension("_frames").round_mantissas(bytes(8), bytearray(size), *arguments)
