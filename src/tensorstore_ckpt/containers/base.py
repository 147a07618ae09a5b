"""What the reading and writing pipelines need from a container."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import CorruptError, UnsupportedError, damaged
from ..format.checksums import Bytes
from ..format.dtypes import DTYPES
from ..format.layout import CodecName, Layout
from ..format.limits import MAX_MANIFEST_BYTES
from ..format.manifest import Manifest
from ..format.paths import MANIFEST_KEY
from ..format.table import Row
from ..storage.files import File

# Marks the root group as ours, and gives an array its true type.
ATTRIBUTE = "tensorstore_ckpt"


class SmallArrays(NamedTuple):
    """Arrays of one chunk each, by column, which keeps the loops over them in C."""

    paths: list[str]
    layouts: list[Layout]
    stored: list[bytes]
    crc32cs: list[int]


class ArrayEntry(NamedTuple):
    path: str
    layout: Layout
    first_row: int


def array_entry(manifest: Manifest, index: int) -> ArrayEntry:
    arrays = manifest.arrays
    return ArrayEntry(arrays.path[index], manifest.layouts[arrays.layout[index]], arrays.row[index])


def array_entries(manifest: Manifest) -> Iterator[ArrayEntry]:
    return (array_entry(manifest, index) for index in range(len(manifest.arrays.path)))


def true_type(layout: Layout) -> dict[str, Any]:
    """What an array's attribute must say, if other tools are shown unsigned integers."""
    return {} if DTYPES[layout.dtype].standard else {"dtype": layout.dtype}


def lost_manifest(label: str) -> CorruptError:
    return damaged(label, f"its manifest, {MANIFEST_KEY}, is missing")


def read_manifest_range(file: File, offset: int, length: int) -> bytes:
    if length > MAX_MANIFEST_BYTES:
        raise UnsupportedError(f"{file.label!r} has a manifest above the limit of 1 GiB. It is probably damaged.")
    return file.read(offset, length).tobytes()


class ContainerReader(ABC):
    """One version of a checkpoint, held open."""

    # As `container=` spells it.
    name: str
    # What messages call the checkpoint.
    label: str
    # On a disk, or a `Url`. None for bytes.
    path: str | None

    @abstractmethod
    def read_manifest(self) -> bytes:
        """As it is stored. The caller checks it."""

    @abstractmethod
    def read_table(self, offset: int, length: int) -> Bytes:
        """A range of the chunk table, unchecked too. One past its end raises."""

    def check_table(self, nbytes: int) -> None:
        """Raise unless the table can have this size."""
        self.read_table(nbytes - 1, 1)

    @abstractmethod
    def locate(self, array: ArrayEntry, chunk: int, row: Row) -> tuple[File, int]:
        """The file that holds a chunk's object, and where the object starts."""

    @abstractmethod
    def stored_bytes(self) -> int:
        """The size of all its files, without any base."""

    @abstractmethod
    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        """Damage in the parts that only other tools read."""

    @abstractmethod
    def close(self) -> None:
        """Release the files. What was mapped stays valid."""


class FileReader(ContainerReader):
    """A container that is one file."""

    def __init__(self, file: File) -> None:
        self.label, self.path = file.label, file.path
        self._file = file

    def stored_bytes(self) -> int:
        return self._file.size

    def close(self) -> None:
        self._file.close()


class ContainerWriter(ABC):
    """Receives arrays one after another, and their chunks in order. Nothing is on the disk until `create`."""

    # As `container=` spells it.
    name: str
    label: str
    # The real path of what will be written, or None for a file object.
    path: str | None

    def stored_codec(self, codec: CodecName) -> CodecName:
        """The variant of a codec that this container's other readers know."""
        return codec

    @abstractmethod
    def create(self, raw_bytes: int | None) -> None:
        """`raw_bytes` is the size of all the arrays, if it is known."""

    @abstractmethod
    def begin_array(self, path: str, layout: Layout, attributes: dict[str, Any]) -> Layout:
        """Returns the layout as this container stores it."""

    @abstractmethod
    def write_chunk(self, index: int, data: Bytes, crc32c: int) -> int:
        """Returns the chunk's offset within its object. `data` is not used after the call, and may be empty."""

    def write_chunks(self, indexes: range, stored: Sequence[Bytes], crc32cs: Sequence[int]) -> list[int]:
        """`write_chunk` for each."""
        return list(map(self.write_chunk, indexes, stored, crc32cs))

    @abstractmethod
    def end_array(self) -> list[int]:
        """Returns, for each chunk, where its object starts in the file."""

    def write_small(self, arrays: SmallArrays) -> list[int]:
        """Returns where the object of each starts in the file."""
        starts = []
        for path, layout, data, crc32c in zip(*arrays, strict=True):
            self.begin_array(path, layout, {})
            self.write_chunk(0, data, crc32c)
            starts += self.end_array()
        return starts

    @abstractmethod
    def commit(self, manifest: bytes, table: Bytes) -> int:
        """Returns the size of the checkpoint."""

    @abstractmethod
    def discard(self) -> None:
        """Remove what was written and not committed. It never raises."""
