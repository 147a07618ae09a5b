"""HDF5 files that we did not write."""

from __future__ import annotations

import json
import weakref
from functools import partial
from typing import Any

import numpy as np

from ..containers.base import ATTRIBUTE
from ..containers.hdf5_io import hdf5_errors, is_hdf5, open_for_reading
from ..containers.zip_records import LOCAL_SIGNATURE
from ..format.grid import Box
from ..format.limits import MAX_NESTING
from ..storage.files import File
from .groups import GroupSource


def detects(file: File, head: bytes) -> bool:
    return not head.startswith(LOCAL_SIGNATURE) and is_hdf5(file)


def read(file: File, path: str | None) -> GroupSource:
    import hdf5plugin  # noqa: F401  Importing it lets h5py read Blosc, zstd and other filters.

    return _Hdf5Source(file)


class _Hdf5Source(GroupSource):
    format = "plain hdf5"

    def __init__(self, file: File) -> None:
        super().__init__(file.label)
        self.version = file.version
        self._file = file
        root = open_for_reading(file)
        # The library must let go of our file object before the interpreter does.
        self._close = weakref.finalize(self, root.close)
        with hdf5_errors(self.label):
            self._root = self._branch(root, "", [root.id])
        self._warn_of_left_out()

    def _branch(self, group: Any, group_path: str, ancestors: list[Any]) -> dict[str, Any]:
        import h5py

        branch = {}
        self._add_attributes(group_path[:-1], _attributes(group))
        for key in group:
            if isinstance(key, bytes):
                self._left_out.append(f"{key!r} (a name that is not UTF-8)")
                continue
            name = group_path + key
            node = None if isinstance(group.get(key, getlink=True), h5py.ExternalLink) else _local(group, key)
            if isinstance(node, h5py.Group) and node.id not in ancestors and len(ancestors) < MAX_NESTING:
                branch[key] = self._branch(node, f"{name}/", [*ancestors, node.id])
            elif isinstance(node, h5py.Dataset) and not (node.external or node.is_virtual or node.shape is None):
                self._add_attributes(name, _attributes(node))
                leaf = self._leaf(
                    name, node, node.chunks, _true_type(node), (id(self), node.id), partial(_read, self._file, node)
                )
                branch |= {} if leaf is None else {key: leaf}
            elif not isinstance(node, h5py.Datatype):
                self._left_out.append(f"{name!r} (a link, or data in another file)")
        return branch

    def paths(self) -> set[str]:
        return {self._file.path} if self._file.path else set()

    def stored_bytes(self) -> int:
        return self._file.size

    def close(self) -> None:
        self._close()
        self._file.close()


def _read(file: File, dataset: Any, box: Box) -> Any:
    try:
        with hdf5_errors(file.label):
            return dataset[box]
    finally:  # A file that was closed or overwritten is the cause of any other error.
        file.confirm_unchanged()


def _attributes(node: Any) -> dict[str, Any]:
    return {key: _plain(value) for key, value in node.attrs.items()}


def _local(group: Any, key: str) -> Any:
    """The node at a hard link. A soft link is followed only through hard links, so never into another file."""
    import h5py

    link = group.get(key, getlink=True)
    if isinstance(link, h5py.HardLink):
        return group[key]
    node = group.file if link.path.startswith("/") else group
    for segment in filter(None, link.path.split("/")):
        if not isinstance(node, h5py.Group) or not isinstance(node.get(segment, getlink=True), h5py.HardLink):
            return None
        node = node[segment]
    return node


def _true_type(dataset: Any) -> object:
    try:
        return json.loads(dataset.attrs[ATTRIBUTE])["dtype"]
    except (LookupError, TypeError, ValueError):
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | bytes | int | float | complex) else str(value)
