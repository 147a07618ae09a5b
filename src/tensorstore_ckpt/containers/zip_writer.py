"""Writes the single file: the Zarr group as a ZIP archive."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from ..errors import CheckpointWarning
from ..format.checksums import Bytes
from ..format.layout import Layout
from ..format.paths import MANIFEST_KEY, TABLE_KEY, ZARR_JSON
from ..storage.outputs import Output, StreamOutput
from ..storage.store import StagedFile
from .base import ContainerWriter, SmallArrays
from .locator import Locator
from .zarr_metadata import TRAILER, ZarrHierarchy
from .zip_records import MARKER_KEY, MARKER_TEXT, ZipStream, interleaved

# TensorStore takes a larger entry for a missing one.
_LARGEST_PORTABLE_ENTRY = 2 << 30
_CACHE_LINE = 64


def _alignment(layout: Layout) -> int:
    """The multiple at which an uncompressed array starts in the file, so that it can be mapped."""
    return 4096 if layout.nbytes >= 1 << 20 else _CACHE_LINE


class ZipWriter(ContainerWriter):
    name = "file"

    def __init__(self, label: str, target: StagedFile | IO[bytes]) -> None:
        self.label = label
        self.path = target.target if isinstance(target, StagedFile) else None
        self._target = target
        self._hierarchy = ZarrHierarchy()

    def create(self, raw_bytes: int | None) -> None:
        self._output: Output = (
            self._target.create(raw_bytes) if isinstance(self._target, StagedFile) else StreamOutput(self._target)
        )
        self._zip = ZipStream(self._output)
        self._zip.add(MARKER_KEY, MARKER_TEXT)

    def begin_array(self, path: str, layout: Layout, attributes: dict[str, Any]) -> Layout:
        self._path, self._layout, self._object_start = path, layout, 0
        self._starts: list[int] = []
        self._keys = layout.object_keys(path) if layout.placement == "chunks" else []
        if layout.placement != "blob":
            self._zip.add(f"{path}/{ZARR_JSON}", self._hierarchy.add_array(path, layout, attributes))
        if layout.placement == "flat" and layout.nbytes > _LARGEST_PORTABLE_ENTRY:
            warnings.warn(
                f"{path!r} is uncompressed and above 2 GiB. TensorStore reads such a ZIP entry as zeros; "
                "if it must read this checkpoint, save a directory (*.zarr).",
                CheckpointWarning,
                stacklevel=2,
            )
        return layout

    def write_chunks(self, indexes: range, stored: Sequence[Bytes], crc32cs: Sequence[int]) -> list[int]:
        if self._layout.placement != "chunks":
            return super().write_chunks(indexes, stored, crc32cs)
        keys = self._keys[indexes.start : indexes.stop]
        self._starts += self._zip.add_chunks(keys, stored, map(TRAILER.pack, crc32cs))
        return [0] * len(stored)

    def write_chunk(self, index: int, data: Bytes, crc32c: int) -> int:
        """Of an array that is one entry."""
        layout, offset = self._layout, 0
        if layout.placement == "flat" and layout.grid.count == 1:
            self._object_start = self._zip.add(layout.object_key(self._path, 0), data, alignment=_alignment(layout))
        elif len(data):
            if not self._object_start:
                size, multiple = (layout.nbytes, _alignment(layout)) if layout.placement == "flat" else (None, 1)
                self._object_start = self._zip.begin(layout.object_key(self._path, 0), size, multiple)
            offset = self._zip.append(data)
        self._starts.append(self._object_start)
        return offset

    def end_array(self) -> list[int]:
        self._zip.end()
        return self._starts

    def write_small(self, arrays: SmallArrays) -> list[int]:
        paths, layouts, stored, crc32cs = arrays
        flat = [layout.placement == "flat" for layout in layouts]
        keys = interleaved(
            [f"{path}/{ZARR_JSON}" for path in paths],
            [path + layout.key_suffixes[0] for path, layout in zip(paths, layouts, strict=True)],
        )
        if not all(flat):
            trailers = [b"" if is_flat else TRAILER.pack(crc) for crc, is_flat in zip(crc32cs, flat, strict=True)]
            stored = list(map(bytes.__add__, stored, trailers))
        contents = interleaved(self._hierarchy.add_arrays(paths, layouts), stored)
        return self._zip.add_small(keys, contents, 2 * np.flatnonzero(flat) + 1, _CACHE_LINE)[1::2]

    def commit(self, manifest: bytes, table: Bytes) -> int:
        for key, text in self._hierarchy.group_documents():
            if key == ZARR_JSON:  # It repeats every array's document, a third of the cost of a small tensor.
                self._zip.add_deflated(key, text)
            else:
                self._zip.add(key, text)
        self._zip.finish(
            Locator(b"zip", self._zip.add(TABLE_KEY, table), self._zip.add(MANIFEST_KEY, manifest), len(manifest))
        )
        if isinstance(self._output, StreamOutput):
            self._output.finish()
        elif isinstance(self._target, StagedFile):
            self._target.publish()
        return self._output.position

    def discard(self) -> None:
        if isinstance(self._target, StagedFile):
            self._target.discard()
