"""MessagePack in Flax's layout: maps with string keys, and arrays as extension values."""

from __future__ import annotations

import math
from typing import Any

import msgspec
import numpy as np

from ..arrays.array import Array
from ..arrays.flat import FileArray, FlatArray
from ..arrays.tensor_data import TensorData
from ..errors import CheckpointError, UnsupportedError, damaged
from ..format.dtypes import DTYPES, NDArray
from ..format.encodings import Dimensions
from ..frameworks.numpy_arrays import dense_tensor
from ..storage.files import File, cut_short
from .foreign_source import ForeignSource, StateSource
from .notes import with_notes

# Flax's extension types, and ours.
ARRAY, COMPLEX, SCALAR, NOTES = 1, 2, 3, 116
# Flax splits a large array, since a MessagePack value is under 4 GiB.
CHUNKED = "__msgpack_chunked_array__"

_ARRAY_BODY = msgspec.msgpack.Decoder(tuple[Dimensions, str, memoryview])


def is_msgpack(head: bytes) -> bool:
    """A map whose first key is a string or a small integer, or one array."""
    if len(head) < 8:
        return False
    if head[0] in (0xC7, 0xC8, 0xC9):
        return head[1 + (1 << (head[0] - 0xC7)) :].startswith(bytes([ARRAY, 0x93]))
    key = head[{0xDE: 3, 0xDF: 5}.get(head[0], 1)]
    return (0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF)) and (0xA0 <= key <= 0xBF or key in (0, 1, 0xD9, 0xDA))


class _JoinedArray(FlatArray):
    def __init__(self, pieces: list[Array], shape: tuple[int, ...]) -> None:
        super().__init__(shape, pieces[0].dtype)
        self._pieces = pieces
        fitting = all(piece.dtype is self.dtype and len(piece.shape) == 1 for piece in pieces)
        if not fitting or sum(piece.nbytes for piece in pieces) != self.nbytes:
            raise ValueError("the pieces of an array do not fit its shape")

    def _read_run(self, start: int, out: NDArray) -> None:
        out = out.reshape(-1)
        for piece in self._pieces:
            count = min(piece.shape[0] - start, len(out))
            if count > 0:
                piece.read_box((slice(start, start + count),), out[:count])
                out = out[count:]
            start = max(0, start - piece.shape[0])


class _Parser:
    """Parses a mapping of the file, which touches no array's values, and keeps only where they lie."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._mapped = file.map(0, file.size)
        self.notes: bytes | None = None

    def parse(self) -> Any:
        return _joined(msgspec.msgpack.decode(self._mapped.data, ext_hook=self._extension))

    def _extension(self, code: int, data: memoryview) -> Any:
        if code == NOTES:
            self.notes = bytes(data)
            return None
        if code == COMPLEX:
            return complex(*msgspec.msgpack.decode(data, type=tuple[float, float]))
        if code not in (ARRAY, SCALAR):
            raise UnsupportedError(
                f"{self._file.label!r} has the MessagePack extension {code}, which is not Flax's. "
                "Load it with the library that wrote it, and pass the state to tensorstore_ckpt.save."
            )
        shape, name, values = _ARRAY_BODY.decode(data)
        if name not in DTYPES:
            raise UnsupportedError(f"{self._file.label!r} has an array of the type {name!r}. Make it a numeric one.")
        dtype = DTYPES[name]
        if len(values) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"an array's bytes do not fit its shape {shape}")
        if code == SCALAR:
            return np.frombuffer(bytes(values), dtype.numpy)[0]
        offset = np.frombuffer(values, np.uint8).ctypes.data - self._mapped.ctypes.data if len(values) else 0
        assert 0 <= offset <= self._file.size - len(values), "msgspec gives views of its input"
        return dense_tensor("numpy", FileArray(self._file, offset, shape, dtype), None)


def _joined(node: Any) -> Any:
    if type(node) is list:
        return list(map(_joined, node))
    if not isinstance(node, dict):
        return node
    if CHUNKED not in node:
        return {key: _joined(child) for key, child in node.items()}
    shape, pieces = ([node[key][str(place)] for place in range(len(node[key]))] for key in ("shape", "chunks"))
    if not all(isinstance(piece, TensorData) for piece in pieces):
        raise ValueError("a piece of an array is no array")
    joined = _JoinedArray([piece.dense() for piece in pieces], msgspec.convert(shape, Dimensions))
    return dense_tensor("numpy", joined, None)


def open_msgpack(file: File) -> ForeignSource:
    parser = _Parser(file)
    try:
        state = parser.parse()
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, msgspec.DecodeError) as error:
        if "truncated" in str(error):
            raise cut_short(file.label, "its MessagePack ends early") from None
        raise damaged(file.label, f"it is not valid MessagePack in Flax's layout ({error})") from None
    return with_notes(StateSource("msgpack", file.label, [file], state), parser.notes)
