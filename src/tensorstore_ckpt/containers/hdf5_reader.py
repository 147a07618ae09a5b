"""Reads our HDF5 files by byte range. h5py is needed only to find the ranges in a file that another tool rewrote."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import CorruptError, corrupt
from ..format.checksums import Bytes, crc32c
from ..format.dtypes import DTYPES
from ..format.manifest import Manifest
from ..format.paths import BLOB_FOLDER, MANIFEST_KEY, OWN_FOLDER, TABLE_KEY
from ..format.table import ROW, Row
from ..storage.files import File
from .base import ATTRIBUTE, ArrayEntry, ContainerReader, FileReader, array_entries, lost_manifest, read_manifest_range
from .hdf5_io import chunk_ranges, hdf5_errors, open_for_reading
from .locator import open_located


def open_located_hdf5(file: File) -> ContainerReader | None:
    return open_located(file, b"hdf", _Hdf5Reader)


def open_hdf5(file: File) -> ContainerReader | None:
    """The container in an HDF5 file, or None if the file is not ours."""
    if located := open_located_hdf5(file):
        return located
    with _opened(file) as root:
        if ATTRIBUTE not in root.attrs and OWN_FOLDER not in root:
            return None
    return _Hdf5Reader(file)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Held only for a moment, so that no state of the library outlives a call or crosses a fork."""
    with hdf5_errors(file.label), open_for_reading(file) as root:
        yield root


class _Hdf5Reader(FileReader):
    name = "hdf5"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._starts: dict[str, list[int]] = {}
        with _opened(file) as root:
            if MANIFEST_KEY not in root:
                raise lost_manifest(self.label)
            self._manifest, self._table = (self._range(root, key) for key in (MANIFEST_KEY, TABLE_KEY))

    def read_manifest(self) -> bytes:
        return read_manifest_range(self._file, *self._manifest)

    def read_table(self, offset: int, length: int) -> Bytes:
        return self._file.read(self._table[0] + offset, length)

    def locate(self, array: ArrayEntry, chunk: int, row: Row) -> tuple[File, int]:
        if array.path not in self._starts:
            with _opened(self._file) as root:
                self._starts[array.path] = self._object_starts(root, array)
        return self._file, self._starts[array.path][chunk]

    def _object_starts(self, root: Any, array: ArrayEntry) -> list[int]:
        path, layout, first_row = array
        count = layout.grid.count
        if layout.placement == "blob":
            firsts = sorted(map(int, self._node(root, f"{BLOB_FOLDER}/{path}")))
            starts = [self._range(root, f"{BLOB_FOLDER}/{path}/{first}")[0] for first in firsts]
            return [starts[bisect.bisect(firsts, chunk) - 1] for chunk in range(count)]
        dataset = self._node(root, path)
        if dataset.shape != layout.shape or dataset.dtype != DTYPES[layout.dtype].zarr_name:
            raise self._rewritten(path)
        if layout.placement == "flat":
            return [self._range(root, path)[0]] * count
        rows = ROW.iter_unpack(self.read_table(first_row * ROW.size, count * ROW.size).data)
        ranges = chunk_ranges(dataset.id, layout) if dataset.chunks == layout.chunks else []
        if [length for _, length in ranges] != [Row._make(row).length for row in rows]:
            raise self._rewritten(path)
        return [start for start, _ in ranges]

    def _node(self, root: Any, key: str) -> Any:
        import h5py

        # Anything but a plain link could lead into another file.
        node = root
        for segment in key.split("/"):
            if not isinstance(node.get(segment, getlink=True), h5py.HardLink):
                raise self._rewritten(key)
            node = node[segment]
        return node

    def _range(self, root: Any, key: str) -> tuple[int, int]:
        dataset = self._node(root, key)
        if dataset.size and dataset.id.get_offset() is None:
            raise self._rewritten(key)
        return dataset.id.get_offset() or 0, dataset.nbytes

    def _rewritten(self, key: str) -> CorruptError:
        return corrupt(
            self.label,
            f"was changed by another tool: {key!r} is missing, or is stored differently. "
            "Use the original file. h5repack is safe only with no options; to recompress, use `convert`.",
        )

    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        with _opened(self._file) as root:
            for array in array_entries(manifest):
                if array.layout.placement == "blob":
                    continue
                try:
                    starts = self._object_starts(root, array)
                except CorruptError:
                    yield f"the dataset {array.path!r} is missing or changed"
                    continue
                for start, row in zip(starts, rows[array.first_row : array.first_row + len(starts)], strict=True):
                    if crc32c(self._file.read(start + row.offset, row.length)) != row.crc32c:
                        yield f"the dataset {array.path!r} points to other bytes"
                        break
