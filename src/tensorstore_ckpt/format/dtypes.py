"""Element types.

Inside the library values travel as their *carrier*, an unsigned integer of the same width. No arithmetic can then
change a bit pattern, and types that NumPy lacks need no special case.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ..caching import cached_property
from ..errors import UnsupportedError, UsageError

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    bits: int
    kind: Literal["bool", "int", "uint", "float", "complex"]
    # Whether NumPy and Zarr have the type themselves.
    standard: bool = False

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element in memory, where a sub-byte element takes a whole byte."""
        return max(1, self.bits // 8)

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        return np.dtype("<c16" if self.itemsize == 16 else f"<u{self.itemsize}")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.standard:
            return np.dtype(self.name)
        import ml_dtypes

        if not hasattr(ml_dtypes, self.name):
            raise UnsupportedError(f"This ml_dtypes has no {self.name}. Run `pip install -U ml_dtypes`.")
        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return narrow

    @property
    def zarr_name(self) -> str:
        return self.name if self.standard else self.carrier.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 8, "bool", True),
        *(DType(f"int{bits}", bits, "int", bits >= 8) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", bits, "uint", bits >= 8) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"float{bits}", bits, "float", True) for bits in (16, 32, 64)),
        *(DType(f"complex{bits}", bits, "complex", bits >= 64) for bits in (32, 64, 128)),
        DType("bfloat16", 16, "float"),
        *(DType(f"float8_{variant}", 8, "float") for variant in _FLOAT8),
        DType("float6_e2m3fn", 6, "float"),
        DType("float6_e3m2fn", 6, "float"),
        DType("float4_e2m1fn", 4, "float"),
    )
}

_SHORT_NAMES = {"fp8": "float8_e4m3fn", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_from_numpy: dict[np.dtype[Any], DType | None] = {}


def _named(name: str) -> DType:
    return DTYPES[name]


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    if dtype not in _from_numpy:  # `dtype.name` is slow.
        _from_numpy[dtype] = DTYPES.get(dtype.name)
    return _from_numpy[dtype]


def cast_target(argument: object) -> DType | None:
    """The type that a `dtype=` argument names: a string, or a type of NumPy, torch or JAX."""
    if argument is None:
        return None
    name = str(argument).removeprefix("torch.")
    dtype = DTYPES.get(_SHORT_NAMES.get(name, name))
    if dtype is None:
        try:
            dtype = from_numpy(np.dtype(argument))  # type: ignore[call-overload]
        except (TypeError, ValueError):
            dtype = None
    if dtype is None or dtype.kind != "float" or dtype.bits < 8:
        raise UsageError(f"dtype must be a floating type such as 'float32' or 'bfloat16', not {argument!r}.")
    return dtype


def as_bytes(array: NDArray) -> NDArray:
    """The C-order bytes of an array, without a copy if it is contiguous."""
    return array.ravel().view(np.uint8)
