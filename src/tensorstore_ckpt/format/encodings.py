"""How a tensor is made of stored arrays. A plain tensor, which is its one array, has the encoding None."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal, TypeAlias

import msgspec

from .limits import MAX_AXES

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Dimensions: TypeAlias = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_AXES)]
FrameworkName: TypeAlias = Literal["numpy", "torch", "jax"]


def dimensions_text(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


class _Encoding(msgspec.Struct, frozen=True, tag_field="type"):
    # What each stored array adds to the tensor's name to make its path.
    suffixes: ClassVar[tuple[str, ...]] = ("",)


class Packed(_Encoding, tag="packed", frozen=True):
    """Elements narrower than a byte, as one stream of bits."""

    dtype: str
    shape: Dimensions

    def identity(self) -> str:
        return f"packed:{self.dtype}:{dimensions_text(self.shape)}"


class SparseCoo(_Encoding, tag="coo", frozen=True):
    """Coordinates and values."""

    suffixes: ClassVar[tuple[str, ...]] = ("/indices", "/values")
    shape: Dimensions
    coalesced: bool

    def identity(self) -> str:
        return f"coo:{dimensions_text(self.shape)}"


class RandomKey(_Encoding, tag="key", frozen=True):
    """The words of a typed JAX random key."""

    impl: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_]+$")]

    def identity(self) -> str:
        return f"key:{self.impl}"


class Quantized(_Encoding, tag="quantized", frozen=True):
    """Codes, with a scale and a zero point for each `group` consecutive elements."""

    suffixes: ClassVar[tuple[str, ...]] = ("/codes", "/scales", "/zero_points")
    dtype: str
    shape: Dimensions
    bits: Annotated[int, msgspec.Meta(ge=2, le=8)]
    group: Annotated[int, msgspec.Meta(ge=1, le=2**53)]

    @property
    def scale_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def identity(self) -> str:
        return f"quantized:{self.dtype}:{dimensions_text(self.shape)}:{self.bits}:{self.group}"


Encoding: TypeAlias = Packed | SparseCoo | RandomKey | Quantized

# How the note of a cast begins. The name of the old type follows.
CAST_FROM = "cast from "


class Kind(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a tensor was when it was saved."""

    framework: FrameworkName
    encoding: Encoding | None = None
    # The steps that have changed its values, in words.
    lossy: tuple[str, ...] = ()

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.encoding.suffixes if self.encoding else ("",)
