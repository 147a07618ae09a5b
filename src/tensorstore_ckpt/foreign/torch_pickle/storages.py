"""A torch storage as a range of a file, and the tensors that are views of it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, DeferredArray
from ...arrays.flat import FileArray
from ...arrays.strided import StridedArray, is_contiguous, span_of
from ...arrays.tensor_data import TensorData
from ...format.dtypes import DTYPES, DType, NDArray
from ...format.encodings import Kind, Packed
from ...format.limits import MAX_AXES, within_limits
from ...storage.files import File
from .graph import Name, typed
from .unknown import UnreadableError

TORCH = Kind("torch")
FLOAT4_PAIRS = "float4_e2m1fn_x2"
# The type of each class of storage. The classes of tensors that torch once had are named alike.
CLASS_TYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    **{"QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32", "QUInt4x2": "quint4x2", "QUInt2x4": "quint2x4"},
}
_STORAGE_TYPES = {
    f"{module}.{kind}Storage": dtype
    for module in ("torch", "torch.cuda", "torch.storage")
    for kind, dtype in CLASS_TYPES.items()
}


def counts(values: Any) -> tuple[int, ...]:
    """A shape or strides."""
    if len(typed(values, tuple, list)) > MAX_AXES:
        raise UnreadableError(f"a tensor of over {MAX_AXES} axes")
    if not all(0 <= typed(value, int) < 2**63 for value in values):
        raise ValueError("a size, a stride or an offset is out of range")
    return tuple(values)


def checked_shape(values: Any) -> tuple[int, ...]:
    if not within_limits(shape := counts(values)):
        raise UnreadableError("a tensor of over 2**53 elements")
    return shape


class Storage(NamedTuple):
    file: File
    offset: int
    nbytes: int
    # torch's name for it.
    dtype: str
    big_endian: bool = False

    @property
    def itemsize(self) -> int:
        return itemsize_of(self.dtype)

    def part(self, start: Any, count: Any) -> Storage:
        start, nbytes = (number * self.itemsize for number in counts((start, count)))
        if start + nbytes > self.nbytes:
            raise ValueError(f"it needs {start + nbytes:,} bytes of a storage that has {self.nbytes:,}")
        return self._replace(offset=self.offset + start, nbytes=nbytes)


def storage_type(node: Any) -> str:
    """torch's name for the type of a storage's class."""
    if type(node) is not Name:
        raise TypeError
    if node.text not in _STORAGE_TYPES:
        raise UnreadableError(f"a storage of the class {node.text!r:.200}")
    return _STORAGE_TYPES[node.text]


def itemsize_of(dtype: str) -> int:
    return DTYPES[dtype].itemsize if dtype in DTYPES else 4 if dtype == "qint32" else 1


def view(storage: Storage, start: Any, shape: Any, strides: Any, conj: bool = False, neg: bool = False) -> TensorData:
    """Raises `ValueError` unless every element lies in the storage."""
    dtype = DTYPES.get("uint8" if storage.dtype == FLOAT4_PAIRS else storage.dtype)
    shape, strides = checked_shape(shape), counts(strides)
    if dtype is None or dtype.bits < 8 or (storage.dtype == FLOAT4_PAIRS and not shape):
        raise UnreadableError(f"a tensor of torch.{storage.dtype}")
    if len(shape) != len(strides):
        raise ValueError(f"the shape {shape} has the strides {strides}")
    if (conj and dtype.kind != "complex") or (neg and (dtype.kind == "bool" or dtype.name.startswith("float8"))):
        raise ValueError(f"{dtype.name} has no such view")
    span = span_of(shape, strides)
    if span and not storage.nbytes:
        raise UnreadableError("a tensor whose memory was freed, as FSDP does to parameters")
    file, offset, *_ = storage.part(start, span) if span else storage
    swapped = storage.big_endian and dtype.itemsize > 1
    array: Array
    if is_contiguous(shape, strides) and not (swapped or conj or neg):
        array = FileArray(file, offset, shape, dtype)
    else:
        array = StridedArray(file, offset, shape, strides, dtype, functools.partial(_decode, dtype, swapped, conj, neg))
    identity = (id(file), offset, shape, strides, storage.dtype, conj, neg) if span else None
    if storage.dtype != FLOAT4_PAIRS:
        return TensorData(TORCH, (array,), identity)
    encoding = Packed("float4_e2m1fn", checked_shape((*shape[:-1], 2 * shape[-1])))
    stream: Array = FileArray(file, offset, (array.size,), dtype)
    if isinstance(array, StridedArray):
        stream = DeferredArray(functools.cache(lambda: array.values().reshape(-1)), stream.shape, dtype)
    return TensorData(Kind("torch", encoding), (stream,), identity)


def _decode(dtype: DType, swapped: bool, conj: bool, neg: bool, run: NDArray) -> None:
    """torch keeps a conjugate or a negative as a mark on the unchanged values."""
    halves = 2 if dtype.kind == "complex" else 1
    words = run.view(f"<u{dtype.itemsize // halves}")
    if swapped:
        words.byteswap(inplace=True)
    if dtype.kind in ("int", "uint"):
        if neg:
            np.negative(words, out=words)
        return
    for half, is_negated in enumerate((neg, neg != conj)[:halves]):
        if is_negated:
            words[half::halves] ^= words.dtype.type(1 << (8 * words.itemsize - 1))
