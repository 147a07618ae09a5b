"""A checkpoint of ours as a source."""

from __future__ import annotations

from typing import Any

from ..arrays.source import Source
from ..arrays.stored import StoredArray
from ..arrays.tensor_data import TensorData
from ..containers.base import ContainerReader, array_entry
from ..containers.chunk_table import ChunkTable
from ..delta.decoding import DeltaArray
from ..delta.link import BaseLink
from ..errors import damaged
from ..foreign.folder import BYTE, Folder, HasFolder, PackedFolder
from ..format.folder import FOLDER_PATH, MAX_LISTING_BYTES
from ..format.manifest import decode_manifest, plain_text
from ..format.paths import is_safe_path
from ..format.tree_json import decode_metadata, decode_tree


class StoredSource(Source, HasFolder):
    def __init__(self, container: ContainerReader) -> None:
        self.container = container
        self.format, self.label, self.path = container.name, container.label, container.path
        self.manifest = decode_manifest(container.read_manifest(), self.label)
        self.table = ChunkTable(container, self.manifest.table)
        self.id, self.version = self.manifest.id, self.manifest.write_id
        self.names = [
            name if type(name) is str else plain_text(name, self.label) for name in self.manifest.tensors.name
        ]
        # Whoever opens a delta sets it.
        self.link: BaseLink | None = None

    def tensor(self, index: int) -> TensorData:
        columns, name = self.manifest.tensors, self.names[index]
        kind, first = self.manifest.kinds[columns.kind[index]], columns.array[index]
        arrays = tuple(
            [self._array(name, first + array_number, array_number) for array_number in range(len(kind.suffixes))]
        )
        data = TensorData(kind, arrays, (id(self), first, kind))
        if kind.encoding is not None and not data.is_consistent():
            raise damaged(self.label, f"the arrays of {name!r} do not fit its encoding")
        return data

    def _array(self, name: str, index: int, array_number: int) -> StoredArray:
        if index >= len(self.manifest.arrays.path):
            raise damaged(self.label, f"{name!r} lacks an array")
        entry = array_entry(self.manifest, index)
        if not is_safe_path(entry.path):
            raise damaged(self.label, f"{name!r} has the forbidden path {entry.path!r}")
        if entry.first_row + entry.layout.grid.count > self.manifest.table.rows:
            raise damaged(self.label, f"{name!r} has more chunks than the chunk table")
        if entry.layout.placement != "blob":
            return StoredArray(name, entry, self.container, self.table)
        counterparts = self.manifest.arrays.base
        if self.link is None or not counterparts or (counterpart := counterparts[index]) is None:
            raise damaged(self.label, f"{name!r} needs a base, but names none")
        base = (plain_text(counterpart, self.label), array_number)
        return DeltaArray(name, entry, self.container, self.table, self.link, base)

    def packed_folder(self) -> PackedFolder | None:
        if (reference := self.manifest.folder) is None:
            return None
        array = self._array(FOLDER_PATH, reference.array, 0)
        is_bytes = type(array) is StoredArray and array.dtype is BYTE and len(array.shape) == 1
        if not is_bytes or reference.listing > min(array.nbytes, MAX_LISTING_BYTES):
            raise damaged(self.label, "the array of its folder does not fit its manifest")
        return PackedFolder(array, reference.listing)

    def folder(self) -> Folder:
        packed = self.packed_folder()
        return packed.unpacked(self.label) if packed else Folder()

    def tree(self) -> Any:
        return decode_tree(self.manifest.tree, len(self.names), self.label)

    def metadata(self) -> dict[Any, Any]:
        return decode_metadata(self.manifest.metadata, self.label)

    def stored_bytes(self) -> int:
        return self.container.stored_bytes()

    def paths(self) -> set[str]:
        own = {self.container.path} if self.container.path else set()
        return own | self.link.source.paths() if self.link else own

    @property
    def base(self) -> Source | None:
        return self.link.source if self.link else None

    def close(self) -> None:
        self.container.close()
        if self.link:
            self.link.close()
