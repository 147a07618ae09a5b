"""NumPy's arrays, scalars and types. Their bytes lie in the pickle, and so in memory.

NumPy's own functions for this are not used, since they would let a file make an array of pointers.
"""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import numpy as np

from ...format.dtypes import DTYPES, NDArray, from_numpy
from ...format.encodings import Kind
from ...frameworks.registry import framework_named
from .builder import Builder, Maker
from .graph import Call, Name, name_of, typed
from .storages import checked_shape, counts
from .unknown import UnreadableError

_TYPES = {f"{'numpy' if dtype.standard else 'ml_dtypes'}.{name}": dtype for name, dtype in DTYPES.items()}
_TYPES["numpy.bool_"] = DTYPES["bool"]
_ARRAY_CLASSES = ("numpy.ndarray", "numpy.matrix", "numpy.memmap")
_TEXT_COST = 16


def named(name: str) -> np.dtype[Any] | None:
    """A class such as `np.float32` is stored as its type."""
    return _TYPES[name].numpy if name in _TYPES else None


def _any_dtype(node: Any) -> np.dtype[Any]:
    """That of an array, which may be text or have the other byte order."""
    match node:
        case Call(Name("numpy.dtype"), (code, *_), (_, "<" | ">" | "|" | "=" as order, None, None, None, *_)):
            if type(code) is str and re.fullmatch(r"[biufc][0-9]{1,2}|[SU][0-9]{1,8}", code):
                dtype: np.dtype[Any] | None = np.dtype(order + code)
            else:
                dtype = named(name_of(code) or "") if order != ">" else None
            if dtype is not None and (dtype.kind in "SU" or from_numpy(dtype)):
                return dtype
    match node:
        case Call(Name("numpy.dtype"), (str(code), *_)):
            raise UnreadableError(f"values of numpy.dtype({code!r:.50})")
    raise TypeError


def _dtype(builder: Builder, call: Call) -> np.dtype[Any]:
    if (dtype := _any_dtype(call)).kind in "SU" or not dtype.isnative:
        raise UnreadableError(f"numpy.dtype({dtype.str!r})")
    return dtype


def _values(builder: Builder, data: Any, dtype_node: Any, shape: Any, order: Any) -> NDArray:
    dtype, shape = _any_dtype(dtype_node), checked_shape(shape)
    data = typed(builder.known(data), bytes, str)
    data = data.encode() if type(data) is str else data  # It is text if Python 2 wrote it.
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data):,} bytes for {dtype} {shape}")
    if dtype.kind in "SU":
        builder.spend(_TEXT_COST * len(shape) * math.prod(filter(None, shape)))
        if dtype.kind == "U" and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > sys.maxunicode:
            raise ValueError("text that is not Unicode")
    # A copy, since arrays at one address would be tied, and Python shares short bytes.
    return np.ndarray(shape, dtype, bytearray(data), order=order)


def _plain(values: NDArray) -> Any:
    return values.tolist() if values.dtype.kind in "SU" else values


def _from_state(builder: Builder, state: Any) -> Any:
    match state:
        case (1, shape, dtype, bool() | int() as is_fortran, data):
            return _plain(_values(builder, data, dtype, shape, "F" if is_fortran else "C"))
    raise TypeError


def _array(builder: Builder, call: Call) -> Any:
    if (kind := name_of(call.arguments[0])) not in _ARRAY_CLASSES and kind not in builder.allowed_classes:
        raise UnreadableError(f"an array of the class {kind!r:.200}")
    return _from_state(builder, call.state)


def _from_buffer(builder: Builder, call: Call) -> Any:
    """Protocol 5."""
    match call.arguments:
        case (data, dtype, shape, "C" | "F" as order, *_):
            return _plain(_values(builder, data, dtype, shape, order))
        case (data, dtype, shape, "K", axes):
            return _plain(_values(builder, data, dtype, shape, "C").transpose(counts(axes)))
    raise TypeError


def _scalar(builder: Builder, call: Call) -> Any:
    dtype, data = call.arguments
    values = _values(builder, data, dtype, (), "C")
    return values.item() if values.dtype.kind in "SU" else values[()]


def _jax_array(builder: Builder, call: Call) -> Any:
    _, _, state, _ = call.arguments
    data = framework_named("numpy").capture(typed(_from_state(builder, state), np.ndarray))
    return data._replace(kind=Kind("jax", data.kind.encoding))


MAKERS: dict[str, Maker] = {"numpy.dtype": _dtype, "jax._src.array._reconstruct_array": _jax_array}
MAKERS |= {
    f"numpy.{core}.{name}": make
    for core in ("core", "_core")
    for name, make in (
        ("multiarray._reconstruct", _array),
        ("multiarray.scalar", _scalar),
        ("numeric._frombuffer", _from_buffer),
    )
}
