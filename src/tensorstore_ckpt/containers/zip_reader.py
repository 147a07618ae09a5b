"""Reads the single file through its locator. If another tool has rewritten it, `zipfile` reads ZIP's own directory."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..errors import CorruptError, UnsupportedError, damage_errors, damaged
from ..format.checksums import Bytes
from ..format.manifest import Manifest
from ..format.paths import MANIFEST_KEY, TABLE_KEY
from ..format.table import Row
from ..storage.files import File, FileCursor, cut_short
from .base import ArrayEntry, ContainerReader, FileReader, lost_manifest, read_manifest_range
from .locator import open_located
from .zarr_metadata import zarr_keys
from .zip_records import LOCAL_HEADER, LOCAL_SIGNATURE, MARKER_KEY

_UTF8_NAME = 0x800
# Stored and deflated.
_METHODS = (0, 8)
_MOST_DEFLATE_GAINS = 1032
# A manifest is read whole. Real ones shrink to a tenth or so, and a small one does no harm.
_MOST_MANIFEST_GAINS = 100
_SMALL_MANIFEST_BYTES = 4 << 20
_STEP_BYTES = 256 << 10
_LEAST_READ_BYTES = 4 << 10
_RESUME_BYTES = 4 << 20
# A read mostly starts where another ended, but reads of other threads come between them.
_RECENT_READS = 32


_zip_errors = partial(damage_errors, cause="it is not a valid ZIP archive")


def _open_archive(file: File) -> Any:
    import zipfile

    with _zip_errors(file.label):
        return zipfile.ZipFile(FileCursor(file))


class ZipDirectory:
    def __init__(self, file: File) -> None:
        self._file = file
        self._entries = {entry.filename: entry for entry in _open_archive(file).infolist()}
        # `zip -r a.zip a.zarr` puts everything under one folder.
        roots = [name.removesuffix(MANIFEST_KEY) for name in self._entries if name.endswith("/" + MANIFEST_KEY)]
        self._root = roots[0] if len(roots) == 1 and MANIFEST_KEY not in self._entries else ""
        self._inflated: _DeflatedEntry | None = None

    def __contains__(self, key: str) -> bool:
        return self._root + key in self._entries

    def size(self, key: str) -> int:
        return int(self._entries[self._root + key].file_size)

    def locate(self, key: str) -> tuple[File, int]:
        label = self._file.label
        entry = self._entries.get(self._root + key)
        if entry is None or entry.header_offset < 0:
            raise damaged(label, f"its entry {key!r} is missing")
        signature, _, flags, method, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack(
            self._file.read(entry.header_offset, LOCAL_HEADER.size).data
        )
        name_offset = entry.header_offset + LOCAL_HEADER.size
        name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
        if signature != LOCAL_SIGNATURE or self._file.read(name_offset, name_bytes).tobytes() != name:
            raise damaged(label, f"its entry {key!r} is not where the ZIP directory says")
        if entry.flag_bits & 1 or entry.compress_type not in _METHODS:
            if (flags & 1, method) != (entry.flag_bits & 1, entry.compress_type):
                raise damaged(label, f"the two headers of its entry {key!r} disagree")
            raise UnsupportedError(f"{label!r} was encrypted or compressed by another tool. Unpack it and open that.")
        offset = name_offset + name_bytes + extra_bytes
        if entry.compress_type == 0:
            return self._file, offset
        if entry.file_size > _MOST_DEFLATE_GAINS * entry.compress_size or entry.compress_size > self._file.size:
            raise damaged(label, f"its entry {key!r} claims an impossible size")
        believable = max(_SMALL_MANIFEST_BYTES, _MOST_MANIFEST_GAINS * entry.compress_size)
        if key == MANIFEST_KEY and entry.file_size > believable:
            raise UnsupportedError(
                f"{label!r} has a manifest that would inflate from {entry.compress_size:,} bytes to "
                f"{entry.file_size:,}. If you trust the archive, unpack it and open that."
            )
        inflated = self._inflated
        if inflated is None or inflated.offset != offset:
            inflated = self._inflated = _DeflatedEntry(self._file, offset, entry.compress_size, entry.file_size)
        return inflated, 0

    def failing_entries(self) -> Iterator[str]:
        archive = _open_archive(self._file)
        room = self._file.size
        for entry in archive.infolist():
            # Entries that overlap, or that use a stronger method than deflate, could take any time to check.
            if entry.compress_size > room or entry.compress_type not in _METHODS:
                yield entry.filename
                continue
            room -= entry.compress_size
            try:
                with _zip_errors(self._file.label), archive.open(entry) as stream:
                    while stream.read(_STEP_BYTES):
                        pass
            except CorruptError:
                yield entry.filename


class _DeflatedEntry(File):
    """An entry that another tool deflated. A read inflates from the nearest point that an earlier read passed."""

    def __init__(self, archive: File, offset: int, packed_bytes: int, size: int) -> None:
        self.label, self.size, self.offset = archive.label, size, offset
        self._archive = archive
        self._end = offset + packed_bytes
        # By position in the content: the position in the archive, and the state of the inflater there.
        self._resume = {0: (offset, zlib.decompressobj(-zlib.MAX_WBITS))}
        self._recent_ends: deque[tuple[int, tuple[int, Any]]] = deque(maxlen=_RECENT_READS)

    def _read_some(self, offset: int, out: memoryview) -> int:
        points = self._resume | dict(self._recent_ends.copy())
        position = max(known for known in points if known <= offset)
        source, inflater = points[position]
        inflater = inflater.copy()
        filled = 0
        while filled < len(out):
            step = min(_STEP_BYTES, offset + len(out) - position)
            packed = self._archive.read(source, min(max(step, _LEAST_READ_BYTES), self._end - source))
            with _zip_errors(self.label):
                data = inflater.decompress(packed.data, step)
            if not data and (inflater.eof or len(packed) == len(inflater.unconsumed_tail)):
                raise cut_short(self.label, "a deflated entry ends early")
            source += len(packed) - len(inflater.unconsumed_tail)
            wanted = data[offset + filled - position :]
            out[filled : filled + len(wanted)] = wanted
            filled += len(wanted)
            if position // _RESUME_BYTES != (position + len(data)) // _RESUME_BYTES:
                self._resume[position + len(data)] = (source, inflater.copy())
            position += len(data)
        self._recent_ends.append((position, (source, inflater)))
        return filled

    def close(self) -> None:
        self._archive.close()


def open_located_zip(file: File) -> ContainerReader | None:
    return open_located(file, b"zip", _ZipReader)


def open_zip(file: File) -> ContainerReader | None:
    """The container in a ZIP archive, or None if the archive is not ours."""
    if located := open_located_zip(file):
        return located
    head = file.head()[: LOCAL_HEADER.size + len(MARKER_KEY)]
    marked = head.endswith(MARKER_KEY.encode())
    try:
        reader = _ZipReader(file)
    except CorruptError:
        if marked or len(head) < LOCAL_HEADER.size + len(MARKER_KEY):
            raise cut_short(file.label, "the directory at the end of the archive is missing or damaged") from None
        raise
    if MANIFEST_KEY in reader.directory:
        return reader
    if marked or TABLE_KEY in reader.directory:
        raise lost_manifest(file.label)
    return None


class _ZipReader(FileReader):
    name = "file"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.directory = ZipDirectory(file)

    def read_manifest(self) -> bytes:
        file, offset = self.directory.locate(MANIFEST_KEY)
        return read_manifest_range(file, offset, self.directory.size(MANIFEST_KEY))

    def read_table(self, offset: int, length: int) -> Bytes:
        file, start = self.directory.locate(TABLE_KEY)
        return file.read(start + offset, length)

    def locate(self, array: ArrayEntry, chunk: int, row: Row) -> tuple[File, int]:
        key = array.layout.object_key(array.path, chunk)
        found = self.directory.locate(key)
        if array.layout.placement == "flat" and self.directory.size(key) < array.layout.nbytes:
            raise cut_short(self.label, f"its entry {key!r} is smaller than its array")  # A map would not notice.
        return found

    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        yield from (f"the entry {key!r} is missing" for key in zarr_keys(manifest) if key not in self.directory)
        yield from (f"the entry {key!r} fails ZIP's own checks" for key in self.directory.failing_entries())
