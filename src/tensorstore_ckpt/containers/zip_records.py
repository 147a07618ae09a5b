"""ZIP records, written by hand: `zipfile` is several times slower for many entries, and cannot align them."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..format.checksums import Bytes, zip_crc32
from ..format.dtypes import NDArray
from ..format.paths import OWN_FOLDER
from ..storage.outputs import Output
from .locator import LOCATOR_BYTES, Locator

T = TypeVar("T")

LOCAL_SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL_SIGNATURE = b"PK\x01\x02"
_CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
_ALIGNMENT_FIELD = struct.Struct("<HHH")

# The first entry. It tells a checkpoint that was cut short from a foreign archive.
MARKER_KEY = f"{OWN_FOLDER}/format"
MARKER_TEXT = b"tensorstore_ckpt\n"

# Sizes and counts from these up go into zip64 fields.
ZIP64_SIZE = 0xFFFFFFFF
ZIP64_COUNT = 0xFFFF

_STORED, _DEFLATED = 0, 8
_HAS_DESCRIPTOR = 0x08
_JANUARY_1980 = 0x21
_MADE_ON_UNIX = 3 << 8 | 45
_REGULAR_FILE = 0o100644 << 16
# The version, flags, method, time and date of an entry with nothing special.
_PLAIN = (20, 0, _STORED, 0, _JANUARY_1980)
_plain_header = partial(LOCAL_HEADER.pack, LOCAL_SIGNATURE, *_PLAIN)


@cache
def _padding(excess: int, alignment: int) -> bytes:
    """The extra field for a header that would end `excess` bytes past a multiple of `alignment`."""
    zeros = -(excess + _ALIGNMENT_FIELD.size) % alignment
    return _ALIGNMENT_FIELD.pack(0xD935, 2 + zeros, alignment) + bytes(zeros) if excess else b""


@cache
def _paddings(alignment: int) -> list[bytes]:
    return [_padding(excess, alignment) for excess in range(alignment)]


def _pack_columns(header: struct.Struct, count: int, *fields: Any) -> list[bytes]:
    """`header.pack` for many. A field is one value for all, or a column."""
    records = np.empty(count, ",<".join(["S4", *header.format.removeprefix("<4s")]))
    for name, field in zip(records.dtype.names or (), fields, strict=True):
        records[name] = field
    packed: list[bytes] = records.view(f"V{header.size}").tolist()
    return packed


def interleaved(*columns: list[T]) -> list[T]:
    items = columns[0] * len(columns)
    for place, column in enumerate(columns):
        items[place :: len(columns)] = column
    return items


class _OpenEntry(NamedTuple):
    name: bytes
    header_offset: int
    data_offset: int
    zip64: bool


class ZipStream:
    """Writes an archive front to back."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._directory = bytearray()
        self._count = 0
        self._entry: _OpenEntry | None = None
        self._crc = 0

    def add(self, key: str, data: Bytes, alignment: int = 1) -> int:
        """Write an entry, and return the offset of its data."""
        name, header_offset, crc, size = key.encode(), self._output.position, zip_crc32(data, 0), len(data)
        data_offset = self._write_header(name, 0, _STORED, crc, size, size, size >= ZIP64_SIZE, alignment)
        self._output.write(data)
        self._record(name, 0, _STORED, crc, size, size, header_offset)
        return data_offset

    def add_chunks(self, keys: Sequence[str], chunks: Sequence[Bytes], trailers: Iterable[bytes]) -> list[int]:
        """`add` for each chunk with its trailer, in one write. The format keeps a chunk far below 4 GiB."""
        position, parts, offsets = self._output.position, [], []
        for name, chunk, trailer in zip(map(str.encode, keys), chunks, trailers, strict=True):
            crc, size = zip_crc32(trailer, zip_crc32(chunk, 0)), len(chunk) + len(trailer)
            header = _plain_header(crc, size, size, len(name), 0) + name
            self._record(name, 0, _STORED, crc, size, size, position)
            parts += [header, chunk, trailer]
            offsets.append(position := position + len(header))
            position += size
        self._output.write(*parts)
        return offsets

    def add_small(self, keys: list[str], contents: list[bytes], aligned: NDArray, alignment: int) -> list[int]:
        """`add` for many, by column. The entries with the numbers in `aligned` get the `alignment`."""
        names, count = list(map(str.encode, keys)), len(keys)
        lengths, sizes = (np.fromiter(map(len, column), np.int64, count) for column in (names, contents))
        headers = LOCAL_HEADER.size + lengths
        offsets = self._output.position + np.cumsum(headers + sizes) - sizes
        # The entry that was aligned last starts at a multiple, so only the bytes since then count.
        excess = np.zeros(count, np.int64)
        excess[aligned] = np.diff(offsets[aligned], prepend=0) % alignment
        extras = list(map(_paddings(alignment).__getitem__, excess.tolist()))
        extra_lengths = np.fromiter(map(len, extras), np.int64, count)
        offsets += np.cumsum(extra_lengths)
        if offsets[-1] + sizes[-1] >= ZIP64_SIZE:
            return list(map(self.add, keys, contents, np.where(np.isin(range(count), aligned), alignment, 1).tolist()))
        fields = (*_PLAIN, np.fromiter(map(zip_crc32, contents, repeat(0)), np.uint32, count), sizes, sizes, lengths)
        local = _pack_columns(LOCAL_HEADER, count, LOCAL_SIGNATURE, *fields, extra_lengths)
        self._output.write(b"".join(interleaved(local, names, extras, contents)))
        rest = (0, 0, 0, 0, _REGULAR_FILE, offsets - extra_lengths - headers)
        central = _pack_columns(_CENTRAL_HEADER, count, _CENTRAL_SIGNATURE, _MADE_ON_UNIX, *fields, *rest)
        self._directory += b"".join(interleaved(central, names))
        self._count += count
        found: list[int] = offsets.tolist()
        return found

    def add_deflated(self, key: str, data: bytes) -> None:
        name, header_offset = key.encode(), self._output.position
        crc, packed = zip_crc32(data, 0), zlib.compress(data, 1, -zlib.MAX_WBITS)
        self._write_header(name, 0, _DEFLATED, crc, len(packed), len(data), len(data) >= ZIP64_SIZE, 1)
        self._output.write(packed)
        self._record(name, 0, _DEFLATED, crc, len(packed), len(data), header_offset)

    def begin(self, key: str, size: int | None, alignment: int = 1) -> int:
        """Start an entry whose checksum, or size too, is known only at its end. Returns the offset of its data."""
        name, header_offset, zip64 = key.encode(), self._output.position, size is None or size >= ZIP64_SIZE
        size = size or 0
        # Most writers leave the sizes at zero here, but TensorStore and streaming readers need them.
        data_offset = self._write_header(name, _HAS_DESCRIPTOR, _STORED, 0, size, size, zip64, alignment)
        self._entry, self._crc = _OpenEntry(name, header_offset, data_offset, zip64), 0
        return data_offset

    def append(self, data: Bytes) -> int:
        """Continue the entry, and return the offset of `data` within it."""
        assert self._entry is not None
        offset = self._output.position - self._entry.data_offset
        self._crc = zip_crc32(data, self._crc)
        self._output.write(data)
        return offset

    def end(self) -> None:
        entry, self._entry = self._entry, None
        if entry is not None:
            size = self._output.position - entry.data_offset
            self._output.write(struct.pack("<4sIQQ" if entry.zip64 else "<4sIII", b"PK\x07\x08", self._crc, size, size))
            self._record(entry.name, _HAS_DESCRIPTOR, _STORED, self._crc, size, size, entry.header_offset, entry.zip64)

    def finish(self, locator: Locator) -> None:
        """Write the central directory, and `locator` as the archive's comment."""
        start, size, count = self._output.position, len(self._directory), self._count
        self._output.write(self._directory)
        if count >= ZIP64_COUNT or max(start, size) >= ZIP64_SIZE:
            end = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _MADE_ON_UNIX, 45, 0, 0, count, count, size, start)
            self._output.write(end + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1))
            count, size, start = 0xFFFF, 0xFFFFFFFF, 0xFFFFFFFF
        self._output.write(struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, size, start, LOCATOR_BYTES))
        self._output.write(locator.encode(self._output.position))

    def _write_header(
        self, name: bytes, flags: int, method: int, crc: int, packed: int, size: int, zip64: bool, alignment: int
    ) -> int:
        extra = b""
        if zip64:
            extra, packed, size = struct.pack("<HHQQ", 1, 16, size, packed), 0xFFFFFFFF, 0xFFFFFFFF
        end = self._output.position + LOCAL_HEADER.size + len(name) + len(extra)
        extra += _padding(end % alignment, alignment)
        fields = (45 if zip64 else 20, flags, method, 0, _JANUARY_1980, crc, packed, size, len(name), len(extra))
        self._output.write(LOCAL_HEADER.pack(LOCAL_SIGNATURE, *fields) + name + extra)
        return self._output.position

    def _record(
        self, name: bytes, flags: int, method: int, crc: int, packed: int, size: int, offset: int, zip64: bool = False
    ) -> None:
        extra = b""
        if size >= ZIP64_SIZE or offset >= ZIP64_SIZE:
            wide = []
            if size >= ZIP64_SIZE:
                wide, packed, size = [size, packed], 0xFFFFFFFF, 0xFFFFFFFF
            if offset >= ZIP64_SIZE:
                wide, offset = [*wide, offset], 0xFFFFFFFF
            extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)
        header = _CENTRAL_HEADER.pack(
            _CENTRAL_SIGNATURE, _MADE_ON_UNIX, 45 if extra or zip64 else 20, flags, method, 0, _JANUARY_1980, crc,
            packed, size, len(name), len(extra), 0, 0, 0, _REGULAR_FILE, offset,
        )  # fmt: skip
        self._directory += header + name + extra
        self._count += 1
