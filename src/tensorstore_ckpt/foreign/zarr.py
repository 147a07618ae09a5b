"""Zarr groups and arrays, v2 or v3, that we did not write."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from ..containers.base import ATTRIBUTE, lost_manifest
from ..containers.directory_reader import is_ours
from ..containers.zip_reader import ZipDirectory
from ..containers.zip_records import LOCAL_SIGNATURE
from ..errors import CheckpointError, UnsupportedError, UsageError, damaged, restating, storage_error
from ..forks import Process
from ..format.grid import Box
from ..storage.addresses import store_for
from ..storage.files import File, closed_error, replaced
from ..storage.local.files import files_under
from .groups import GroupSource
from .left_out import in_zarr, set_folder
from .unreadable import unreadable
from .zarr_documents import NODE_NAMES, ZarrDocuments

_ARRAY_FIELDS = {2: ("shape", "dtype", "chunks"), 3: ("shape", "data_type", "chunk_grid", "codecs")}
_CODEC_FIELDS = ("codecs", "compressor", "filters")


def detects(file: File, head: bytes) -> bool:
    if not head.startswith(LOCAL_SIGNATURE):
        return False
    directory = ZipDirectory(file)
    return any(name in directory for name in NODE_NAMES)


def read(file: File, path: str | None) -> GroupSource:
    if path is None:
        raise unreadable(file)
    file.close()
    return _ZarrSource(file.label, path)


def detects_folder(names: Collection[str]) -> bool:
    return any(name in names for name in NODE_NAMES)


def read_folder(path: str) -> GroupSource:
    # Read as plain Zarr, a part of one of ours would be unchecked, and would lack the tensors that need a base.
    folder = os.path.realpath(path)
    while os.path.isdir(path) and (parent := os.path.dirname(folder)) != folder:
        folder = parent
        if not os.path.exists(os.path.join(folder, "zarr.json")):
            break
        if is_ours(folder):
            raise UsageError(f"{path!r} is a part of the checkpoint {folder!r}. Open that, with prefix=.")
    return _ZarrSource(path, path)


def _zarr_errors(label: str) -> contextlib.AbstractContextManager[None]:
    def restate(error: Exception) -> CheckpointError:
        if isinstance(error, OSError) and error.errno:
            return storage_error(error, f"read {label!r}")
        return damaged(label, f"zarr-python cannot read it ({error!r})")

    return restating(restate)


class _ZarrStore:
    """zarr-python takes a missing chunk for zeros. So after each read we check that the array is still the same one."""

    def __init__(self, label: str, path: str) -> None:
        self._label, self._path = label, path
        self._is_zip = not os.path.isdir(path)
        self._closed = False
        self.array_paths: list[str] = []
        self._open()

    def _open(self) -> None:
        import zarr

        self.opened = (zarr.storage.ZipStore if self._is_zip else zarr.storage.LocalStore)(self._path, read_only=True)
        self._process = Process()
        self._arrays: dict[str, Any] = {}

    def reader(self, name: str, array: Any) -> Callable[[Box], Any]:
        self._arrays[name] = array
        self.array_paths.append(name)
        document = os.path.join(self._path, name, "zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
        marker = self._path if self._is_zip else document
        return partial(self._read, name, marker, store_for(marker).version(marker))

    def _read(self, name: str, marker: str, version: object, box: Box) -> Any:
        import zarr

        if self._closed:
            raise closed_error(self._label)
        try:
            with _zarr_errors(self._label):
                if self._is_zip and not self._process.is_current:  # The parent's archive has one position for us both.
                    self._open()
                if name not in self._arrays:
                    self._arrays[name] = zarr.open_array(self.opened, path=name, mode="r")
                return self._arrays[name][box]
        finally:
            if version is None or store_for(marker).version(marker) != version:
                raise replaced(self._label)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(AttributeError):  # A ZipStore that never got to open has nothing to close.
            self.opened.close()


class _ZarrSource(GroupSource):
    format = "plain zarr"

    def __init__(self, label: str, path: str) -> None:
        if store_for(path).is_remote:
            raise UnsupportedError(
                f"{label!r} is Zarr that we did not write, which is read only from a disk. Download it."
            )
        super().__init__(label)
        self._path = os.path.realpath(path)
        self.version = store_for(path).version(path) or tuple(store_for(path).listing(path).items())
        with _zarr_errors(label):
            self._store = _ZarrStore(label, self._path)
            try:
                self._root = self._node(ZarrDocuments(self._path), "")
            except BaseException:
                self.close()
                raise
        if os.path.isdir(self._path):
            set_folder(self, self._path, in_zarr(self._store.array_paths))
        self._warn_of_left_out()

    def _node(self, documents: ZarrDocuments, name: str) -> Any:
        import zarr

        version, document = documents.document(name)
        if "pickle" in repr([document.get(key) for key in _CODEC_FIELDS]).lower():  # zarr-python may not refuse it.
            return self._leave_out(name, "that is stored as a pickle, which could run code")
        is_array = document.get("node_type") == "array"
        if lacking := [key for key in (_ARRAY_FIELDS[version] if is_array else ("node_type",)) if key not in document]:
            raise damaged(self.label, f"the metadata of {name!r} lacks {lacking[0]!r}")
        try:
            if is_array:
                node = zarr.open_array(self._store.opened, path=name, mode="r", zarr_format=version)
            else:
                node = zarr.open_group(
                    self._store.opened, path=name, mode="r", zarr_format=version, use_consolidated=False
                )
        except json.JSONDecodeError:
            raise
        except (ValueError, TypeError, LookupError, NotImplementedError) as error:
            return self._leave_out(name, f"with a type, codec or layout that zarr-python lacks: {str(error)[:120]}")
        if not name and "manifest" in _our_attribute(node):
            raise lost_manifest(self.label)
        self._add_attributes(name, dict(node.attrs))
        if is_array:
            read = self._store.reader(name, node)
            return self._leaf(name, node, node.chunks, _our_attribute(node).get("dtype"), (id(self), name), read)
        keys, start = documents.members(name), f"{name}/" if name else ""
        for key in sorted(documents.consolidated(name, document) - set(keys)):
            self._leave_out(start + key, "which only the consolidated metadata lists")
        branch = {key: self._node(documents, start + key) for key in keys}
        return {key: child for key, child in branch.items() if child is not None}

    def paths(self) -> set[str]:
        return {self._path}

    def stored_bytes(self) -> int:
        if not os.path.isdir(self._path):
            return os.path.getsize(self._path)
        return sum(os.path.getsize(os.path.join(self._path, key)) for key in files_under(self._path))

    def close(self) -> None:
        self._store.close()


def _our_attribute(node: Any) -> dict[str, Any]:
    value = node.attrs.get(ATTRIBUTE)
    return value if isinstance(value, dict) else {}
