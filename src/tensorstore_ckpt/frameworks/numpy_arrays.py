"""NumPy arrays, with the narrow types of ml_dtypes."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..arrays.array import Array, DeferredArray, MemoryArray
from ..arrays.encodings import pack, packed_bytes
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import DTYPES, DType, NDArray, from_numpy
from ..format.encodings import FrameworkName, Kind, Packed
from ..format.grid import Shape
from ..format.limits import within_limits
from .base import Framework

_PLAIN = {"numpy": Kind("numpy"), "torch": Kind("torch"), "jax": Kind("jax")}


def checked_dtype(numpy_dtype: np.dtype[Any]) -> DType:
    dtype = from_numpy(numpy_dtype)
    if dtype is None:
        raise UnsupportedError(f"the format has no type {numpy_dtype}. Convert it to a numeric type, or to a list.")
    return dtype


@functools.lru_cache(maxsize=1024)
def _is_ordinary(theirs: np.dtype[Any], shape: Shape) -> bool:
    dtype = from_numpy(theirs)
    return dtype is not None and dtype.bits >= 8 and theirs.isnative and within_limits(shape)


def is_ordinary(value: Any) -> bool:
    """Whether a value is a NumPy array that can be stored just as it is."""
    return type(value) is np.ndarray and _is_ordinary(value.dtype, value.shape)


def array_identity(value: NDArray) -> Hashable | None:
    return (value.__array_interface__["data"][0], value.dtype, *value.shape, *value.strides) if value.size else None


def dense_tensor(framework: FrameworkName, elements: Array, identity: Any) -> TensorData:
    """A tensor whose sub-byte elements, if it has such, take a byte each in memory."""
    dtype = elements.dtype
    if dtype.bits >= 8:
        return TensorData(_PLAIN[framework], (elements,), identity)
    length = packed_bytes(elements.shape, dtype.bits)
    stream = DeferredArray(lambda: pack(elements.values(), dtype.bits), (length,), DTYPES["uint8"])
    return TensorData(Kind(framework, Packed(dtype.name, elements.shape)), (stream,), identity)


class NumpyFramework(Framework):
    name = "numpy"

    def capture(self, value: NDArray) -> TensorData:
        if type(value) is not np.ndarray:
            if hasattr(value, "mask"):
                raise UnsupportedError("its mask would be lost. Save its .data and its .mask as two arrays.")
            value = np.asarray(value)
        dtype, shape, identity = checked_dtype(value.dtype), value.shape, array_identity(value)
        if value.dtype.isnative:
            return dense_tensor("numpy", MemoryArray(value.view(dtype.carrier), dtype), identity)
        return dense_tensor(
            "numpy", DeferredArray(lambda: value.byteswap().view(dtype.carrier), shape, dtype), identity
        )

    def dtype(self, dtype: DType) -> np.dtype[Any]:
        return dtype.numpy

    def device(self, argument: Any) -> None:
        if argument is not None and str(argument) != "cpu":
            raise UsageError(f"NumPy arrays cannot be on {argument!r}. Pass framework='torch' or 'jax' as well.")

    def device_of(self, template: Any) -> None:
        return None

    def wrap(self, carrier: NDArray, dtype: DType, device: Any = None) -> NDArray:
        return carrier.view(dtype.numpy)

    def check_writable(self, tensor: NDArray) -> None:
        if not tensor.flags.writeable:
            raise UnsupportedError("it is read-only. Pass a copy.")

    def writable(self, tensor: NDArray) -> NDArray | None:
        return np.asarray(tensor).view(checked_dtype(tensor.dtype).carrier) if tensor.dtype.isnative else None

    def footprint(self, tensor: NDArray) -> NDArray | None:
        return tensor if tensor.size else None

    def assign(self, tensor: NDArray, carrier: NDArray, dtype: DType) -> None:
        tensor[...] = carrier.view(dtype.numpy)
