"""The header of a GGUF file: typed metadata, and where each tensor lies.

The gguf package's own reader and writer need a path, and the reader makes two NumPy arrays for each token of a
vocabulary, which takes seconds and hundreds of megabytes.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import UnsupportedError, damaged
from ..format.grid import Shape
from ..format.limits import MAX_AXES, MAX_NESTING
from ..storage.files import File, cut_short

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# In the order of their numbers, each with its letter for `struct`.
_LETTERS = {
    **{"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "FLOAT32": "f"},
    **{"BOOL": "?", "STRING": "", "ARRAY": "", "UINT64": "Q", "INT64": "q", "FLOAT64": "d"},
}
_TYPES = tuple(_LETTERS)
_READ_BYTES = 1 << 20

# That of a value, or of the items of a list. A list of lists has one for each of them.
ValueType: TypeAlias = "str | list[ValueType]"


class Field(NamedTuple):
    value: Any
    type: ValueType


class TensorInfo(NamedTuple):
    name: str
    # In elements and in NumPy's order, which is the reverse of the file's.
    shape: Shape
    type_number: int
    offset: int


class Header:
    def __init__(self, file: File) -> None:
        self._file, self._buffer, self._buffer_start = file, b"", 0
        self.size, self.byte_order = len(MAGIC), "<"
        version = self._number("I")
        if version and not version & 0xFFFF:
            self.byte_order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
        if version not in _VERSIONS:
            raise UnsupportedError(
                f"{file.label!r} is in version {version} of GGUF, and we read 2 and 3. Convert it with llama.cpp."
            )
        tensor_count, field_count = self._count(), self._count()
        self.fields = {self._name(): self._field(self._type(), 0) for _ in range(field_count)}
        self.tensors = [self._tensor() for _ in range(tensor_count)]
        if len(self.fields) < field_count:
            raise damaged(file.label, "two of its metadata entries have the same key")
        self._buffer = b""

    def _take(self, length: int) -> bytes:
        start = self.size - self._buffer_start
        if start + length > len(self._buffer):
            left = self._check_room(length)
            self._buffer = self._file.read(self.size, min(left, max(length, _READ_BYTES))).tobytes()
            self._buffer_start, start = self.size, 0
        self.size += length
        return self._buffer[start : start + length]

    def _check_room(self, length: int) -> int:
        if length > (left := self._file.size - self.size):
            raise cut_short(self._file.label, "its GGUF header ends early, or is damaged")
        return left

    def _numbers(self, letter: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(f"<{letter}"))
        return list(struct.unpack(f"{self.byte_order}{count}{letter}", data))

    def _number(self, letter: str) -> int:
        return int(self._numbers(letter, 1)[0])

    def _count(self) -> int:
        """Of things that follow, each of which takes at least a byte."""
        count = int.from_bytes(self._take(8), "little" if self.byte_order == "<" else "big")
        self._check_room(count)
        return count

    def _text(self) -> str | bytes:
        data = self._take(self._count())
        try:
            return data.decode()
        except UnicodeDecodeError:  # A token may be a part of a letter.
            return data

    def _name(self) -> str:
        if isinstance(name := self._text(), bytes):
            raise damaged(self._file.label, f"the name {name[:80]!r} in its header is not UTF-8")
        return name

    def _type(self) -> str:
        if (number := self._number("I")) >= len(_TYPES):
            raise damaged(self._file.label, f"its header has a value of the type {number}, which GGUF lacks")
        return _TYPES[number]

    def _items(self, type_name: str, count: int) -> list[Any]:
        if type_name == "STRING":
            return [self._text() for _ in range(count)]
        return self._numbers(_LETTERS[type_name], count)

    def _field(self, type_name: str, depth: int) -> Field:
        if type_name != "ARRAY":
            return Field(self._items(type_name, 1)[0], type_name)
        type_name, count = self._type(), self._count()
        if type_name != "ARRAY":
            return Field(self._items(type_name, count), type_name)
        if depth >= MAX_NESTING // 2:
            raise damaged(self._file.label, "the lists in its header are nested without end")
        inner = [self._field(type_name, depth + 1) for _ in range(count)]
        return Field([field.value for field in inner], [field.type for field in inner])

    def _tensor(self) -> TensorInfo:
        name, axes = self._name(), self._number("I")
        if axes > MAX_AXES:
            raise damaged(self._file.label, f"its tensor {name!r} has {axes:,} axes")
        return TensorInfo(name, tuple(self._numbers("Q", axes)[::-1]), self._number("I"), self._number("Q"))


def usual_type(value: Any) -> str | None:
    """The type that llama.cpp's files give such a value, if it holds the value exactly. None if GGUF has none."""
    items = value if type(value) is list else [value]
    kinds = set(map(type, items))
    if kinds == {bool}:
        return "BOOL"
    if kinds == {float}:
        with np.errstate(all="ignore"):
            return "FLOAT32" if np.array_equal(np.array(items, np.float32), items, equal_nan=True) else "FLOAT64"
    if kinds == {int}:
        least, most = min(items), max(items)
        names = ("INT32", "INT64", "UINT64") if items is value else ("UINT32", "INT32", "INT64", "UINT64")
        ranges = {name: np.iinfo(name.lower()) for name in names}
        return next((name for name in names if ranges[name].min <= least and most <= ranges[name].max), None)
    return "STRING" if kinds == {str} else None


def _packed_text(text: str | bytes) -> bytes:
    data = text if isinstance(text, bytes) else str.encode(text)
    return struct.pack("<Q", len(data)) + data


def _packed_value(value: Any, value_type: ValueType) -> bytes:
    if isinstance(value_type, list):
        inner = (_packed_value(list.copy(item), item_type) for item, item_type in zip(value, value_type, strict=True))
        return struct.pack("<IQ", _TYPES.index("ARRAY"), len(value)) + b"".join(inner)
    items = value if isinstance(value, list) else [value]
    start = struct.pack("<IQ", _TYPES.index(value_type), len(items)) if items is value else b""
    if value_type == "STRING":
        return start + b"".join(map(_packed_text, items))
    return start + struct.pack(f"<{len(items)}{_LETTERS[value_type]}", *items)


def packed_field(key: str, field: Field) -> bytes | None:
    """None if the type cannot hold the value."""
    try:
        number = _TYPES.index("ARRAY" if isinstance(field.value, list) else str(field.type))
        return _packed_text(key) + struct.pack("<I", number) + _packed_value(*field)
    except (ValueError, TypeError, OverflowError, struct.error):
        return None


def packed_header(fields: list[bytes], tensors: list[TensorInfo]) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(tensors), len(fields)), *fields]
    for name, shape, type_number, offset in tensors:
        parts += _packed_text(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_number, offset)
    return b"".join(parts)
