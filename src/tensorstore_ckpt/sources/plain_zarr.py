"""Zarr groups and arrays, v2 or v3, that we did not write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import zarr

from ..containers.base import ATTRIBUTE, lost_manifest
from ..containers.directory_reader import files_under
from ..errors import CheckpointError, UnsupportedError, damaged, storage_error
from .library_array import GroupSource

_CODEC_FIELDS = ("codecs", "compressor", "filters")


@contextlib.contextmanager
def _zarr_errors(label: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Each codec raises types of its own.
        if isinstance(error, OSError) and error.errno:
            raise storage_error(error, f"read {label!r}") from error
        raise damaged(label, f"zarr-python cannot read it, or lacks one of its types or codecs ({error!r})") from None


class PlainZarrSource(GroupSource):
    format = "plain zarr"

    def __init__(self, label: str, path: str) -> None:
        super().__init__(label, partial(_zarr_errors, label))
        self._path = os.path.realpath(path)
        self.version = os.stat(path).st_mtime_ns
        with self._errors():
            kind = zarr.storage.LocalStore if os.path.isdir(path) else zarr.storage.ZipStore
            self._store = kind(self._path, read_only=True)
            try:
                root = zarr.open(self._store, mode="r")
                self._metadata = dict(root.attrs)
                if "manifest" in _our_attribute(root):
                    raise lost_manifest(label)
                self._root = self._node(root, "")
            except BaseException:
                self.close()
                raise
        self._warn_of_left_out()

    def _node(self, node: Any, name: str) -> Any:
        if isinstance(node, zarr.Group):
            members = sorted(node.members(), key=lambda member: member[0])
            branch = {key: self._node(child, f"{name}/{key}" if name else key) for key, child in members}
            return {key: child for key, child in branch.items() if child is not None}
        coding = {key: value for key, value in node.metadata.to_dict().items() if key in _CODEC_FIELDS}
        if "pickle" in repr(coding).lower():  # Not every release of zarr-python refuses it by itself.
            raise UnsupportedError(
                f"{self.label!r} stores {name!r} as a pickle, which could run code. Remove that array."
            )
        return self._leaf(name, node, node.chunks, _our_attribute(node).get("dtype"), (id(self), name))

    def metadata(self) -> dict[Any, Any]:
        return dict(self._metadata)

    def paths(self) -> set[str]:
        return {self._path}

    def stored_bytes(self) -> int:
        if not os.path.isdir(self._path):
            return os.path.getsize(self._path)
        return sum(os.path.getsize(os.path.join(self._path, key)) for key in files_under(self._path))

    def close(self) -> None:
        with contextlib.suppress(AttributeError):  # A ZipStore that never got to open has nothing to close.
            self._store.close()


def _our_attribute(node: Any) -> dict[str, Any]:
    value = node.attrs.get(ATTRIBUTE)
    return value if isinstance(value, dict) else {}
