"""A state as JSON: a tree as in a manifest, and each tensor as numbers or as base64."""

from __future__ import annotations

import math
from typing import Any

import msgspec
import numpy as np

from ..arrays.array import MemoryArray
from ..arrays.tensor_data import TensorData
from ..errors import damaged
from ..format.dtypes import DTYPES, DType, NDArray
from ..format.encodings import Count, Dimensions, FrameworkName, RandomKey
from ..format.tree import replace_refs
from ..format.tree_json import decode_metadata, decode_tree
from ..frameworks.numpy_arrays import dense_tensor
from ..storage.files import File
from .foreign_source import ForeignSource, StateSource
from .json_text import field
from .notes import NOTES_KEY, TensorNote, check_version

_NUMBER_LISTS: dict[str, Any] = {"bool": list[bool], "int": list[int], "uint": list[int], "float": list[float]}


class JsonTensor(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """It has one of `values`, `base64` and `tied_to`. Elements are in C order."""

    dtype: str
    shape: Dimensions
    framework: FrameworkName = "numpy"
    key: RandomKey | None = None
    values: list[Any] | None = None
    base64: bytes | None = None
    tied_to: Count | None = None


def from_numbers(numbers: list[Any], dtype: DType) -> NDArray:
    """Carriers. A number of the wrong kind or out of the type's range raises ValueError or OverflowError."""
    checked = msgspec.convert(numbers, _NUMBER_LISTS[dtype.kind])
    with np.errstate(all="ignore"):
        values = np.array(checked, dtype.numpy)
        fitting = np.isfinite(values.astype(np.float64)).all() if dtype.kind == "float" else values.tolist() == checked
    if not fitting:
        raise ValueError(f"a number is beyond the range of {dtype.name}")
    return values.view(dtype.carrier)


def _tensor(entry: JsonTensor, earlier: list[TensorData]) -> TensorData:
    if [entry.values, entry.base64, entry.tied_to].count(None) != 2:
        raise ValueError("it needs exactly one of values, base64 and tied_to")
    if entry.tied_to is not None:
        return earlier[entry.tied_to]
    dtype = DTYPES[entry.dtype]
    flat = (
        np.frombuffer(entry.base64 or b"", dtype.carrier) if entry.values is None else from_numbers(entry.values, dtype)
    )
    if flat.size != math.prod(entry.shape):
        raise ValueError(f"it has {flat.size} elements, but the shape {entry.shape}")
    data = dense_tensor("numpy", MemoryArray(flat.reshape(entry.shape), dtype), object())
    return TensorNote(entry.framework, entry.key).applied(data)


def open_json(file: File, document: dict[str, msgspec.Raw]) -> ForeignSource:
    label = file.label
    check_version(field(document, NOTES_KEY, int, label), label)
    tensors: list[TensorData] = []
    for entry in field(document, "tensors", list[JsonTensor], label):
        try:
            tensors.append(_tensor(entry, tensors))
        except (ValueError, LookupError, OverflowError, msgspec.DecodeError) as error:
            raise damaged(label, f"its tensor {len(tensors)} is invalid ({error!r})") from None
    tree = decode_tree(field(document, "state", msgspec.Raw, label), len(tensors), label)
    metadata = decode_metadata(field(document, "metadata", msgspec.Raw, label), label)
    return StateSource("json", label, [file], replace_refs(tree, lambda keys, ref: tensors[ref.index]), metadata)
