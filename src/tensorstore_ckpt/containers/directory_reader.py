"""Reads a checkpoint that is a Zarr group."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import msgspec

from ..errors import CorruptError
from ..format.checksums import Bytes
from ..format.manifest import Manifest
from ..format.paths import MANIFEST_KEY, OWN_FOLDER, TABLE_KEY, ZARR_JSON
from ..format.table import ROW, Row
from ..storage.addresses import store_for
from ..storage.files import File
from .base import ATTRIBUTE, ArrayEntry, ContainerReader, array_entries, read_manifest_range
from .zarr_metadata import TRAILER, array_document, shard_index, zarr_keys
from .zip_records import MARKER_KEY

# Settings of Zarr's codecs that do not affect decoding, and so are each writer's own choice.
_ONLY_FOR_WRITING = ("level", "clevel", "blocksize")


def is_ours(path: str) -> bool:
    """Whether a directory is one of our checkpoints, or what is left of one."""
    store = store_for(path)
    if store.is_remote:
        return any(store.version(store.join(path, key)) for key in (MANIFEST_KEY, TABLE_KEY, MARKER_KEY))
    if os.path.lexists(os.path.join(path, OWN_FOLDER)):
        return True
    try:
        with open(os.path.join(path, ZARR_JSON), "rb") as file:
            return "manifest" in msgspec.json.decode(file.read())["attributes"][ATTRIBUTE]
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        return False


class DirectoryReader(ContainerReader):
    name = "directory"

    def __init__(self, path: str) -> None:
        self._store = store_for(path)
        self._folder = self._store.open_folder(path)
        self.label, self.path = str(path), self._folder.path

    def _read_object(self, key: str) -> bytes:
        file = self._folder.file(key)
        return read_manifest_range(file, 0, file.size)

    def read_manifest(self) -> bytes:
        return self._read_object(MANIFEST_KEY)

    def read_table(self, offset: int, length: int) -> Bytes:
        return self._folder.file(TABLE_KEY).read(offset, length)

    def locate(self, array: ArrayEntry, chunk: int, row: Row) -> tuple[File, int]:
        return self._folder.file(array.layout.object_key(array.path, chunk)), 0

    def stored_bytes(self) -> int:
        if self._store.can_list:
            return self._folder.size()
        # What the table accounts for: all but the documents and trailers of Zarr.
        manifest, table = self._folder.file(MANIFEST_KEY), self._folder.file(TABLE_KEY)
        rows = ROW.iter_unpack(table.read(0, table.size - table.size % ROW.size).data)
        return manifest.size + table.size + sum(Row._make(row).length for row in rows)

    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        arrays = [array for array in array_entries(manifest) if array.layout.placement != "blob"]
        expected = {f"{array.path}/{ZARR_JSON}": array_document(array.layout) for array in arrays}
        for key in zarr_keys(manifest):
            if key.rpartition("/")[2] == ZARR_JSON and not self._document_has(key, expected):
                yield f"the file {key!r} is missing or changed"
        for array in arrays:
            yield from self._framing_flaws(array, rows[array.first_row : array.first_row + array.layout.grid.count])

    def _document_has(self, key: str, arrays: dict[str, dict[str, object]]) -> bool:
        try:
            document = msgspec.json.decode(self._read_object(key))
            wanted = arrays.get(key, {"zarr_format": 3, "node_type": "group"})
            if key == ZARR_JSON:
                copies = document["consolidated_metadata"]["metadata"]
                if not all(_agrees(copies[name.rpartition("/")[0]], arrays[name]) for name in arrays):
                    return False
            return _agrees(document, wanted)
        except (CorruptError, ValueError, LookupError, TypeError, msgspec.DecodeError):
            return False

    def _framing_flaws(self, array: ArrayEntry, rows: Sequence[Row]) -> Iterator[str]:
        """Checks the bytes between and after the chunks: Zarr's checksums and shard indexes."""
        layout = array.layout
        by_object: dict[str, dict[int, Row]] = {}
        for chunk, row in enumerate(rows):
            by_object.setdefault(layout.object_key(array.path, chunk), {})[chunk] = row
        for key, members in by_object.items():
            file, end = self._folder.file(key), max(row.offset + row.length for row in members.values())
            wanted = {}
            if layout.placement != "flat":
                wanted = {row.offset + row.length: TRAILER.pack(row.crc32c) for row in members.values()}
                end += TRAILER.size
            if layout.shard is not None:
                ranges = {chunk: (row.offset, row.length + TRAILER.size) for chunk, row in members.items()}
                wanted[end] = shard_index(layout, ranges)
                end += len(wanted[end])
            if file.size != end or any(file.read(at, len(data)).tobytes() != data for at, data in wanted.items()):
                yield f"the file {key!r} is damaged between or after its chunks"

    def close(self) -> None:
        self._folder.close()


def _agrees(found: object, wanted: object) -> bool:
    """Whether a document has all that we wrote. Other tools may add fields."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(
            key in found and (key in _ONLY_FOR_WRITING or _agrees(found[key], wanted[key])) for key in wanted
        )
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_agrees, found, wanted))
    return found == wanted
