"""Writes a checkpoint as a Zarr group."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any

from ..errors import CorruptError, UnsupportedError, UsageError
from ..format.checksums import Bytes
from ..format.index import INDEX_NAME
from ..format.layout import Layout
from ..format.manifest import decode_manifest
from ..format.paths import MANIFEST_KEY, TABLE_KEY, ZARR_JSON
from ..storage.addresses import store_for
from ..storage.local.files import files_under
from ..storage.outputs import Output
from .base import ContainerWriter, array_entries
from .directory_reader import DirectoryReader, is_ours
from .zarr_metadata import TRAILER, ZarrHierarchy, parent_groups, shard_index, zarr_keys
from .zip_records import MARKER_KEY, MARKER_TEXT


def _check_replaceable(label: str, path: str) -> None:
    remedy = "Move it away, or save under another name."
    if os.path.exists(os.path.join(path, INDEX_NAME)):
        raise UsageError(f"Cannot replace {label!r}: it is a sharded checkpoint, which only ranks save over. {remedy}")
    ours = set()
    if is_ours(path):
        try:
            with contextlib.closing(DirectoryReader(path)) as reader:
                manifest = decode_manifest(reader.read_manifest(), label)
        except (CorruptError, UnsupportedError) as error:
            raise UsageError(
                f"Cannot replace {label!r}: its manifest is unreadable, so its files may not be ours. {remedy}"
            ) from error
        ours = {MANIFEST_KEY, TABLE_KEY, MARKER_KEY, *zarr_keys(manifest)}
        ours |= {layout.object_key(at, 0) for at, layout, _ in array_entries(manifest) if layout.placement == "blob"}
    ours |= {folder for key in ours for folder in parent_groups(key)}
    for key in files_under(path):
        if key not in ours:
            raise UsageError(f"Cannot replace {label!r}: it holds {key!r}, which is no part of a checkpoint. {remedy}")


class DirectoryWriter(ContainerWriter):
    name = "directory"

    def __init__(self, label: str, write_id: str) -> None:
        self.label = str(label)
        check, claim = partial(_check_replaceable, label), (MARKER_KEY, MARKER_TEXT)
        self._staged = store_for(label).stage_folder(label, write_id, check, claim)
        self.path = self._staged.target
        self._hierarchy = ZarrHierarchy()
        self._size = 0
        # The object being written, and the ranges of its chunks.
        self._key = ""
        self._output: Output | None = None
        self._ranges: dict[int, tuple[int, int]] = {}

    def create(self, raw_bytes: int | None) -> None:
        self._staged.create()

    def begin_array(self, path: str, layout: Layout, attributes: dict[str, Any]) -> Layout:
        if layout.placement == "chunks" and layout.grid.count > 1:
            layout = layout.sharded()
        if layout.placement != "blob":
            self._write_file(f"{path}/{ZARR_JSON}", self._hierarchy.add_array(path, layout, attributes))
        self._path, self._layout = path, layout
        return layout

    def write_chunk(self, index: int, data: Bytes, crc32c: int) -> int:
        if not len(data):
            return 0
        key = self._layout.object_key(self._path, index)
        if self._output is None or key != self._key:
            self._end_object()
            self._key, self._ranges, self._output = key, {}, self._staged.begin(key, self._layout.nbytes)
        offset = self._output.position
        self._output.write(data)
        if self._layout.placement in ("chunks", "shards"):
            self._output.write(TRAILER.pack(crc32c))
        self._ranges[index] = offset, self._output.position - offset
        return offset

    def end_array(self) -> list[int]:
        self._end_object()
        return [0] * self._layout.grid.count

    def _end_object(self) -> None:
        if self._output is not None:
            if self._layout.shard is not None:
                self._output.write(shard_index(self._layout, self._ranges))
            self._size += self._output.position
            self._output = None

    def commit(self, manifest: bytes, table: Bytes) -> int:
        for key, data in (*self._hierarchy.group_documents(), (TABLE_KEY, table), (MANIFEST_KEY, manifest)):
            self._write_file(key, data)
        self._staged.publish()
        return self._size

    def discard(self) -> None:
        self._staged.discard()

    def _write_file(self, key: str, data: Bytes) -> None:
        self._staged.begin(key, len(data)).write(data)
        self._size += len(data)
