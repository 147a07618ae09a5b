"""What the reading and writing pipelines need from a container."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ..errors import UnsupportedError
from ..format.checksums import Bytes
from ..format.layout import Layout
from ..format.limits import MAX_MANIFEST_BYTES
from ..format.manifest import Manifest
from ..format.table import Row
from ..storage.files import File


class ArrayEntry(NamedTuple):
    path: str
    layout: Layout
    first_row: int


def array_entry(manifest: Manifest, index: int) -> ArrayEntry:
    arrays = manifest.arrays
    return ArrayEntry(arrays.path[index], manifest.layouts[arrays.layout[index]], arrays.row[index])


def array_entries(manifest: Manifest) -> Iterator[ArrayEntry]:
    return (array_entry(manifest, index) for index in range(len(manifest.arrays.path)))


def alignment(layout: Layout) -> int:
    """The multiple at which an uncompressed array starts in its file, so that it can be mapped."""
    return 4096 if layout.nbytes >= 1 << 20 else 64


def read_manifest_range(file: File, offset: int, length: int) -> bytes:
    if length > MAX_MANIFEST_BYTES:
        raise UnsupportedError(f"{file.label!r} has a manifest above the limit of 1 GiB. It is probably damaged.")
    return file.read(offset, length).tobytes()


class ContainerReader(ABC):
    """One version of a checkpoint, held open."""

    name: ClassVar[str]
    label: str
    # None if it is not on a local disk.
    path: str | None

    @abstractmethod
    def read_manifest(self) -> bytes: ...

    @abstractmethod
    def read_table(self, offset: int, length: int) -> Bytes: ...

    @abstractmethod
    def locate(self, array: ArrayEntry, chunk: int, confirm: bool = False) -> tuple[File, int]:
        """The file that holds a chunk's object, and where the object starts.

        `confirm` is for callers that check no checksum, and so would not notice a wrong place.
        """

    @abstractmethod
    def stored_bytes(self) -> int: ...

    @abstractmethod
    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        """Damage in the parts that only other tools read."""

    @abstractmethod
    def close(self) -> None: ...


class ContainerWriter(ABC):
    """Receives arrays one after another, and their chunks in order. Nothing is on the disk until `create`."""

    label: str
    # The real path of what will be written, or None for a file object.
    path: str | None

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def begin_array(self, path: str, layout: Layout, attributes: dict[str, Any]) -> Layout:
        """Returns the layout as this container stores it."""

    @abstractmethod
    def write_chunk(self, index: int, data: Bytes, crc32c: int) -> int:
        """Returns the chunk's offset within its object. `data` is not used after the call, and may be empty."""

    @abstractmethod
    def end_array(self) -> None: ...

    @abstractmethod
    def commit(self, manifest: bytes, table: Bytes) -> int:
        """Returns the size of the checkpoint."""

    @abstractmethod
    def discard(self) -> None:
        """Remove what was written and not committed. It never raises."""
