"""HDF5 files that we did not write, those of Keras among them."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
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

# Soft links may lead in a circle.
_MOST_STEPS = 256


def detects(file: File, head: bytes) -> bool:
    return not head.startswith(LOCAL_SIGNATURE) and is_hdf5(file)


def read(file: File, path: str | None) -> GroupSource:
    return Hdf5Source(file)


class Hdf5Source(GroupSource):
    format = "plain hdf5"

    def __init__(self, file: File, check: Callable[[], None] = lambda: None) -> None:
        import hdf5plugin  # noqa: F401  Importing it lets h5py read Blosc, zstd and other filters.

        super().__init__(file.label, check)
        self.version = file.version
        self._file = file
        self._opened = _Opened(file)
        root = self._opened.root
        try:
            with hdf5_errors(self.label):
                self._root = self._branch(root, "", [root.id])
            self._warn_of_left_out()
        except BaseException:
            self._opened.close()
            raise

    def _branch(self, group: Any, group_path: str, ancestors: list[Any]) -> dict[str, Any]:
        import h5py

        branch: dict[str, Any] = {}
        self._add_attributes(group_path[:-1], self._attributes(group, group_path[:-1]))
        keys = list(group)
        for stored_key in keys:
            key = _as_text(stored_key)
            name, node, child = group_path + key, _local(group, stored_key), None
            if key != stored_key and key in keys:
                self._leave_out(stored_key, "a name that is not UTF-8")
            elif node is None:
                self._leave_out(name, "a link to another file, or to nothing")
            elif isinstance(node, h5py.Dataset):
                child = self._dataset(node, name)
            elif isinstance(node, h5py.Group) and (node.id in ancestors or len(ancestors) >= MAX_NESTING):
                self._leave_out(name, f"a group that holds itself, or lies over {MAX_NESTING} deep")
            elif isinstance(node, h5py.Group):
                child = self._branch(node, f"{name}/", [*ancestors, node.id])
            branch |= {} if child is None else {key: child}
        return branch

    def _dataset(self, dataset: Any, name: str) -> Any:
        if reason := _why_unread(dataset):
            return self._leave_out(name, reason)
        attributes = self._attributes(dataset, name)
        self._add_attributes(name, attributes)
        read = partial(self._opened.read, dataset)
        return self._leaf(name, dataset, dataset.chunks, _true_type(dataset, attributes), (id(self), dataset.id), read)

    def _attributes(self, node: Any, name: str) -> dict[str, Any]:
        found = {}
        for key in node.attrs:
            if _is_convertible(node.attrs.get_id(key)):
                found[_as_text(key)] = _plain(node.attrs[key])
            else:
                self._left_out.append(f"the attribute {key!r} of {name or '/'!r} (of a type that NumPy lacks)")
        return found

    def paths(self) -> set[str]:
        return {self._file.path} if self._file.path else set()

    def stored_bytes(self) -> int:
        return self._file.size

    def close(self) -> None:
        self._opened.close()
        self._file.close()


class _Opened:
    """Each array holds it, since a stream may outlive its source."""

    def __init__(self, file: File) -> None:
        self._file, self.root = file, open_for_reading(file)
        # The library must let go of our file object before the interpreter does.
        self.close = weakref.finalize(self, self.root.close)

    def read(self, dataset: Any, box: Box) -> Any:
        try:
            with hdf5_errors(self._file.label):
                return dataset[box]
        finally:  # A file that was closed or overwritten is the cause of any other error.
            self._file.confirm_unchanged()


def _as_text(key: str | bytes) -> str:
    """h5py gives bytes for a name that is not UTF-8."""
    return key if isinstance(key, str) else key.decode(errors="backslashreplace")


def _is_convertible(stored: Any) -> bool:
    """Whether h5py can read the type of a low-level dataset or attribute. It cannot read 128-bit integers, say."""
    import h5py

    try:
        wanted = h5py.h5t.py_create(stored.dtype)
    except (TypeError, ValueError):
        return False
    return h5py.h5t.find(stored.get_type(), wanted) is not None


def _why_unread(dataset: Any) -> str | None:
    import h5py

    if dataset.external or dataset.is_virtual:
        return "virtual, or with its data in another file"
    if dataset.shape is None:
        return "with no shape and no values"
    if not _is_convertible(dataset.id):
        return "of a type that NumPy lacks"
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    lacking = [number for number in filters if not h5py.h5z.filter_avail(number)]
    return f"compressed with the filter {lacking[0]}, which h5py and hdf5plugin lack" if lacking else None


def _local(group: Any, key: str | bytes) -> Any:
    """The node at a link, or None. A soft link is followed one step at a time, so never into another file."""
    import h5py

    node, steps = group, [key if isinstance(key, bytes) else key.encode()]
    for _ in range(_MOST_STEPS):
        if not steps:
            return node
        step = steps.pop(0)
        if not isinstance(node, h5py.Group) or not node.id.links.exists(step):
            return None
        kind = node.id.links.get_info(step).type
        if kind == h5py.h5l.TYPE_HARD:
            node = node[step]
        elif kind == h5py.h5l.TYPE_SOFT:
            path = node.id.links.get_val(step)
            node = node.file if path.startswith(b"/") else node
            steps[:0] = [part for part in path.split(b"/") if part not in (b"", b".")]
        else:
            return None
    return None


def _true_type(dataset: Any, attributes: dict[str, Any]) -> object:
    """From our own attribute, or from the one with which Keras marks the opaque bytes of bfloat16."""
    try:
        return json.loads(attributes[ATTRIBUTE])["dtype"]
    except (LookupError, TypeError, ValueError):
        return "bfloat16" if dataset.dtype.kind == "V" and attributes.get("dtype") == "bfloat16" else None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | bytes | int | float | complex) else str(value)
