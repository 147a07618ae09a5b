"""Reads the single file, through its locator or, if another tool has rewritten it, through ZIP's own directory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..errors import CorruptError, damaged
from ..format.checksums import Bytes
from ..format.manifest import MANIFEST_START, Manifest
from ..format.paths import MANIFEST_KEY, TABLE_KEY
from ..format.table import PAGE_ROWS, Row
from ..storage.files import File, cut_short
from .base import ArrayEntry, ContainerReader, read_manifest_range
from .zarr_metadata import zarr_keys
from .zip_directory import ZipDirectory
from .zip_records import LOCAL_HEADER, LOCAL_SIGNATURE, LOCATOR_BYTES, MARKER_KEY, Locator

# A page of padding, a zip64 field and the padding's own heading.
_LONGEST_EXTRA = 4096 + 20 + 6


def open_zip(file: File) -> ContainerReader | None:
    """The container in a ZIP archive, or None if the archive is not ours."""
    if file.size >= LOCATOR_BYTES:
        locator = Locator.parse(file.read(file.size - LOCATOR_BYTES, LOCATOR_BYTES).tobytes())
        # A tool that rewrites the archive may keep the comment.
        if (
            locator is not None
            and locator.archive_bytes == file.size
            and locator.manifest + max(locator.manifest_bytes, len(MANIFEST_START)) <= file.size
            and file.read(locator.manifest, len(MANIFEST_START)).tobytes() == MANIFEST_START
        ):
            return _LocatedReader(file, locator)
    head = file.head()[: LOCAL_HEADER.size + len(MARKER_KEY)]
    marked = head.endswith(MARKER_KEY.encode())
    if not marked and not head.startswith(LOCAL_SIGNATURE):
        return None
    try:
        directory = ZipDirectory(file)
    except CorruptError:
        if marked or len(head) < LOCAL_HEADER.size + len(MARKER_KEY):
            raise cut_short(file.label, "the directory at the end of the archive is missing or damaged") from None
        raise
    if MANIFEST_KEY in directory:
        return _RezippedReader(file, directory)
    if marked or TABLE_KEY in directory:
        raise damaged(file.label, f"its manifest, {MANIFEST_KEY}, is missing")
    return None


class _ZipReader(ContainerReader):
    name = "file"

    def __init__(self, file: File) -> None:
        self.label, self.path = file.label, file.path
        self._file = file

    def stored_bytes(self) -> int:
        return self._file.size

    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        try:
            directory = ZipDirectory(self._file)
        except CorruptError:
            yield "the ZIP directory is unreadable"
            return
        yield from (f"the entry {key!r} is missing" for key in zarr_keys(manifest) if key not in directory)
        yield from (f"the entry {key!r} fails ZIP's own checks" for key in directory.failing_entries())

    def close(self) -> None:
        self._file.close()


class _LocatedReader(_ZipReader):
    def __init__(self, file: File, locator: Locator) -> None:
        super().__init__(file)
        self._locator = locator
        self._offset_pages: dict[int, list[int]] = {}

    def read_manifest(self) -> bytes:
        return read_manifest_range(self._file, self._locator.manifest, self._locator.manifest_bytes)

    def read_table(self, offset: int, length: int) -> Bytes:
        return self._file.read(self._locator.table + offset, length)

    def locate(self, array: ArrayEntry, chunk: int, confirm: bool = False) -> tuple[File, int]:
        page, row = divmod(array.first_row + chunk, PAGE_ROWS)
        if page not in self._offset_pages:
            # The last page runs on into the manifest. No row points there.
            start = self._locator.offsets + 8 * page * PAGE_ROWS
            count = max(row + 1, min(PAGE_ROWS, (self._file.size - start) // 8))
            self._offset_pages[page] = self._file.read(start, 8 * count).view("<u8").tolist()
        offset = self._offset_pages[page][row]
        if offset > self._file.size or (
            confirm and not self._starts(offset, array.layout.object_key(array.path, chunk))
        ):
            raise damaged(self.label, f"{array.path!r} is not where the table of offsets says")
        return self._file, offset

    def _starts(self, offset: int, key: str) -> bool:
        """Whether the local header of `key` ends at `offset`."""
        name = key.encode()
        start = max(0, offset - LOCAL_HEADER.size - len(name) - _LONGEST_EXTRA)
        before = self._file.read(start, offset - start).tobytes()
        header = before.rfind(name) - LOCAL_HEADER.size
        if header < 0:
            return False
        signature, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack_from(before, header)
        length = LOCAL_HEADER.size + name_bytes + extra_bytes
        return bool(signature == LOCAL_SIGNATURE and name_bytes == len(name) and header + length == len(before))


class _RezippedReader(_ZipReader):
    def __init__(self, file: File, directory: ZipDirectory) -> None:
        super().__init__(file)
        self._directory = directory

    def read_manifest(self) -> bytes:
        file, offset = self._directory.locate(MANIFEST_KEY)
        return read_manifest_range(file, offset, self._directory.size(MANIFEST_KEY))

    def read_table(self, offset: int, length: int) -> Bytes:
        file, start = self._directory.locate(TABLE_KEY)
        return file.read(start + offset, length)

    def locate(self, array: ArrayEntry, chunk: int, confirm: bool = False) -> tuple[File, int]:
        return self._directory.locate(array.layout.object_key(array.path, chunk))
