"""Zarr groups and arrays, v2 or v3, that we did not write."""

from __future__ import annotations

import contextlib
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

_ROOT_NAMES = ("zarr.json", ".zgroup", ".zarray")
_CODEC_FIELDS = ("codecs", "compressor", "filters")


def detects(file: File, head: bytes) -> bool:
    if not head.startswith(LOCAL_SIGNATURE):
        return False
    directory = ZipDirectory(file)
    return any(name in directory for name in _ROOT_NAMES)


def read(file: File, path: str | None) -> GroupSource:
    if path is None:
        raise unreadable(file)
    file.close()
    return _ZarrSource(file.label, path)


def detects_folder(names: Collection[str]) -> bool:
    return any(name in names for name in _ROOT_NAMES)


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
        return damaged(label, f"zarr-python cannot read it, or lacks one of its types or codecs ({error!r})")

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
        import zarr

        super().__init__(label)
        self._path = os.path.realpath(path)
        self.version = store_for(path).version(path) or tuple(store_for(path).listing(path).items())
        with _zarr_errors(label):
            self._store = _ZarrStore(label, self._path)
            try:
                root = zarr.open(self._store.opened, mode="r")
                if "manifest" in _our_attribute(root):
                    raise lost_manifest(label)
                self._root = self._node(root, "")
            except BaseException:
                self.close()
                raise
        if os.path.isdir(self._path):
            set_folder(self, self._path, in_zarr(self._store.array_paths))
        self._warn_of_left_out()

    def _node(self, node: Any, name: str) -> Any:
        import zarr

        self._add_attributes(name, dict(node.attrs))
        if isinstance(node, zarr.Group):
            members = sorted(node.members(), key=lambda member: member[0])
            branch = {key: self._node(child, f"{name}/{key}" if name else key) for key, child in members}
            return {key: child for key, child in branch.items() if child is not None}
        coding = {key: value for key, value in node.metadata.to_dict().items() if key in _CODEC_FIELDS}
        if "pickle" in repr(coding).lower():  # Not every release of zarr-python refuses it by itself.
            raise UnsupportedError(
                f"{self.label!r} stores {name!r} as a pickle, which could run code. Remove that array."
            )
        return self._leaf(
            name, node, node.chunks, _our_attribute(node).get("dtype"), (id(self), name), self._store.reader(name, node)
        )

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
