"""Tensors in GGUF's quantized blocks. Each is its bytes, in rows of whole blocks, and a note that names their type."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..arrays.array import Array, remembering
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import DTYPES, NDArray
from ..format.encodings import Kind
from ..format.grid import Box, Grid, Shape, ceil_div, row_grid
from ..storage.files import Extent
from .unreadable import library

# As one of the tensor's lossy steps, the note stays with it through any copy, selection or renaming.
_NOTE = "quantized to GGUF's "


def in_blocks(rows: Array, type_name: str) -> TensorData:
    return TensorData(Kind("numpy", None, (_NOTE + type_name,)), (rows,))


def block_type(data: TensorData) -> str | None:
    """Such as "Q4_K". None for any other tensor, also for the floats that such blocks became."""
    steps = data.kind.lossy
    if steps and steps[-1].startswith(_NOTE) and data.kind.encoding is None and data.dtype.name == "uint8":
        return steps[-1].removeprefix(_NOTE)
    return None


def element_shape(byte_shape: Shape, type_name: str) -> Shape:
    elements, nbytes = _block_size(type_name)
    if not byte_shape or byte_shape[-1] % nbytes:
        raise UsageError(f"Bytes of the shape {byte_shape} are not whole blocks of {type_name}. Keep whole rows.")
    return (*byte_shape[:-1], byte_shape[-1] // nbytes * elements)


def as_floats(data: TensorData) -> TensorData:
    """Blocks as the float32 values that they stand for, computed as they are read. Any other tensor as it is."""
    if (type_name := block_type(data)) is None:
        return data
    identity = None if data.identity is None else (data.identity, "as floats")
    return TensorData(data.kind, (_Floats(data.arrays[0], type_name),), identity)


def parameter_count(data: TensorData) -> int:
    """Blocks count by their values, or by their bytes where the gguf package cannot tell those."""
    try:
        return as_floats(data).dense().size
    except UnsupportedError:
        return data.dense().size


def _block_size(type_name: str) -> tuple[int, int]:
    """The elements and the bytes of one block."""
    gguf = library("gguf", type_name)
    if type_name not in gguf.GGMLQuantizationType.__members__:
        raise UnsupportedError(f"This gguf does not know the type {type_name}. Run `pip install -U gguf`.")
    elements, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return elements, nbytes


class _Floats(Array):
    dtype = DTYPES["float32"]

    def __init__(self, rows: Array, type_name: str) -> None:
        self.grid, self.remote = row_grid(element_shape(rows.shape, type_name), self.dtype.itemsize), rows.remote
        self._elements, self._nbytes = _block_size(type_name)
        self._rows, self._type_name = rows, type_name
        self._recent = remembering(rows)  # A chunk of blocks makes several chunks of floats.

    def _bytes_box(self, box: Box) -> Box:
        first, stop = box[-1].start // self._elements, ceil_div(box[-1].stop, self._elements)
        return (*box[:-1], slice(first * self._nbytes, stop * self._nbytes))

    def extents(self, box: Box) -> Iterable[Extent]:
        return self._rows.extents(self._bytes_box(box))

    def read_box(self, box: Box, out: NDArray) -> None:
        gguf, blocks = library("gguf", self._type_name), self._recent.values(self._bytes_box(box))
        try:
            with np.errstate(all="ignore"):  # A scale may be infinite, as any weight may.
                values = gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[self._type_name])
        except NotImplementedError:
            raise UnsupportedError(
                f"This gguf cannot turn {self._type_name} into floats. Run `pip install -U gguf`, or pass no dtype."
            ) from None
        start = box[-1].start % self._elements
        out[...] = values[..., start : start + out.shape[-1]].view(self.dtype.carrier)

    def resident(self) -> Array:
        return _Floats(self._rows.resident(), self._type_name)

    def prepared(self, grid: Grid) -> Array:
        return self.resident() if grid.contiguous else super().prepared(grid)
