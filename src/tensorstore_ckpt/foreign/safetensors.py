"""safetensors files, alone or as shards. We parse the header ourselves, so that any range of a tensor can be read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, damaged
from ..format.dtypes import DTYPES, DType
from ..format.encodings import Count, Dimensions
from ..format.limits import within_limits
from ..storage.files import File, cut_short
from .foreign import unreadable
from .foreign_source import ForeignSource, tensor_in_file
from .notes import NOTES_KEY, with_notes
from .shards import misplaced

TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Dimensions
    data_offsets: tuple[Count, Count]


class _Located(NamedTuple):
    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: DType


def is_safetensors(head: bytes) -> bool:
    # The library takes white space before the header, with which a writer may align the tensors.
    return (
        len(head) > 8
        and head[8:].lstrip(b" \t\r\n")[:1] in (b"{", b"")
        and 2 <= int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES
    )


def _read_header(file: File) -> tuple[dict[str, _Located], dict[str, Any]]:
    head = file.head()
    if not is_safetensors(head):
        raise unreadable(file)
    start = 8 + int.from_bytes(head[:8], "little")
    try:
        header = msgspec.json.decode(file.read(8, start - 8).data)
        metadata = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, Any])
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(file.label, f"its safetensors header is invalid ({error})") from None
    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in TYPES:
            raise UnsupportedError(
                f"{file.label!r} has {name!r} of the unknown type {entry.dtype!r}. Upgrade tensorstore_ckpt."
            )
        dtype, (begin, end) = DTYPES[TYPES[entry.dtype]], entry.data_offsets
        bits = math.prod(entry.shape) * dtype.bits
        if not within_limits(entry.shape) or begin != position or 8 * (end - begin) != bits:
            raise damaged(file.label, f"the offsets of {name!r} do not fit its shape or its neighbours")
        tensors[name], position = _Located(file, start + begin, entry.shape, dtype), end
    if start + position > file.size:
        raise cut_short(file.label, f"it has {file.size:,} bytes, but its header promises {start + position:,}")
    if start + position < file.size:
        raise damaged(file.label, "it has bytes after its last tensor")
    return tensors, metadata


class _SafetensorsSource(ForeignSource):
    def __init__(self, label: str, files: Sequence[File], weight_map: dict[str, File]) -> None:
        super().__init__("safetensors", label, files)
        tensors: dict[str, _Located] = {}
        for file in files:
            found, metadata = _read_header(file)
            self._metadata |= metadata
            for name, located in found.items():
                if name not in tensors or weight_map.get(name) is file:
                    tensors[name] = located
        for name, file in weight_map.items():
            if name not in tensors or tensors[name].file is not file:
                raise misplaced(label, name, file, _read_header(file)[0])
        self.notes = self._metadata.pop(NOTES_KEY, None)
        self.names = list(tensors)
        self._tensors = list(tensors.values())

    def tensor(self, index: int) -> TensorData:
        return tensor_in_file(*self._tensors[index], (id(self), index))


def open_safetensors(label: str, files: Sequence[File], weight_map: dict[str, File] | None = None) -> ForeignSource:
    source = _SafetensorsSource(label, files, weight_map or {})
    return with_notes(source, source.notes)
