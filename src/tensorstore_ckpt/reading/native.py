"""A checkpoint of ours as a source."""

from __future__ import annotations

from typing import Any

from ..arrays.tensor_data import TensorData
from ..containers.base import ContainerReader, array_entry
from ..errors import damaged
from ..format.manifest import decode_manifest
from ..format.paths import is_safe_path
from ..format.tree_json import decode_tree
from ..sources.base import Source
from .chunk_table import ChunkTable
from .stored_array import StoredArray


class NativeSource(Source):
    def __init__(self, container: ContainerReader) -> None:
        self.container = container
        self.format, self.label = container.name, container.label
        self.manifest = decode_manifest(container.read_manifest(), self.label)
        self.table = ChunkTable(container, self.manifest.table)
        self.id, self.version = self.manifest.id, self.manifest.write_id
        try:
            self.names = self.manifest.names()
        except ValueError:
            raise damaged(self.label, "its manifest has an invalid name") from None

    def tensor(self, index: int) -> TensorData:
        columns, name = self.manifest.tensors, self.names[index]
        kind, first = self.manifest.kinds[columns.kind[index]], columns.array[index]
        arrays = tuple([self._array(name, first + place) for place in range(len(kind.suffixes))])
        data = TensorData(kind, arrays, (id(self), first, kind))
        if kind.encoding is not None and not data.is_consistent():
            raise damaged(self.label, f"the arrays of {name!r} do not fit its encoding")
        return data

    def _array(self, name: str, index: int) -> StoredArray:
        if index >= len(self.manifest.arrays.path):
            raise damaged(self.label, f"{name!r} lacks an array")
        entry = array_entry(self.manifest, index)
        if not is_safe_path(entry.path):
            raise damaged(self.label, f"{name!r} has the forbidden path {entry.path!r}")
        if entry.first_row + entry.layout.grid.count > self.manifest.table.rows:
            raise damaged(self.label, f"{name!r} has more chunks than the chunk table")
        return StoredArray(name, entry, self.container, self.table)

    def tree(self) -> Any:
        return decode_tree(self.manifest.tree, len(self.names), self.label)

    def metadata(self) -> dict[Any, Any]:
        metadata = decode_tree(self.manifest.metadata, 0, self.label)
        if not isinstance(metadata, dict):
            raise damaged(self.label, "its metadata is not a mapping")
        return metadata

    def stored_bytes(self) -> int:
        return self.container.stored_bytes()

    def close(self) -> None:
        self.container.close()
