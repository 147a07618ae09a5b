"""The `zarr.json` documents, which only stock Zarr readers use."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ..format.checksums import crc32c
from ..format.dtypes import DTYPES
from ..format.grid import flat_index
from ..format.layout import Layout
from ..format.manifest import Manifest
from ..format.paths import MANIFEST_KEY, ZARR_JSON
from .base import ATTRIBUTE, array_entries, true_type

# What Zarr's crc32c codec appends.
TRAILER = struct.Struct("<I")

_GROUP = {"zarr_format": 3, "node_type": "group"}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_FILL_VALUES = {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}
_NO_CHUNK = b"\xff" * 16


def _blosc(name: str, layout: Layout) -> dict[str, Any]:
    sizes = {"typesize": DTYPES[layout.dtype].itemsize, "blocksize": 0}
    return {"name": "blosc", "configuration": {"cname": name, "clevel": 1, "shuffle": "shuffle"} | sizes}


# Each codec as Zarr describes it. The levels only matter to a tool that writes to the array.
_CODECS: dict[str, Callable[[Layout], list[dict[str, Any]]]] = {
    "auto": lambda layout: [_blosc("zstd", layout), _CRC32C],
    "lz4": lambda layout: [_blosc("lz4", layout), _CRC32C],
    "zstd": lambda _: [{"name": "zstd", "configuration": {"level": 3, "checksum": False}}, _CRC32C],
    "gzip": lambda _: [{"name": "gzip", "configuration": {"level": 6}}, _CRC32C],
    # Only HDF5 stores this one, but any manifest may name it.
    "zlib": lambda _: [_CRC32C],
    "bytes": lambda _: [_CRC32C],
    "none": lambda _: [],
}


def array_document(layout: Layout) -> dict[str, Any]:
    codecs, chunk_shape = [_LITTLE_ENDIAN, *_CODECS[layout.codec](layout)], list(layout.chunks)
    if layout.placement == "flat":
        chunk_shape = [max(1, length) for length in layout.shape]
    elif layout.shard is not None:
        settings = {"chunk_shape": chunk_shape, "codecs": codecs, "index_codecs": [_LITTLE_ENDIAN, _CRC32C]}
        codecs = [{"name": "sharding_indexed", "configuration": settings}]
        chunk_shape = [step * count for step, count in zip(layout.chunks, layout.shard, strict=True)]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(layout.shape),
        "data_type": DTYPES[layout.dtype].zarr_name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL_VALUES.get(layout.dtype, 0),
        "codecs": codecs,
    }


def shard_index(layout: Layout, ranges: Mapping[int, tuple[int, int]]) -> bytes:
    """The end of a shard. `ranges` has the offset and length of each chunk in it, trailer included, by its number."""
    shard = layout.object_grid.chunks
    slots = [_NO_CHUNK] * math.prod(shard)
    for chunk, entry in ranges.items():
        within = [coord % count for coord, count in zip(layout.grid.coords(chunk), shard, strict=True)]
        slots[flat_index(within, shard)] = struct.pack("<QQ", *entry)
    index = b"".join(slots)
    return index + TRAILER.pack(crc32c(index))


def parent_groups(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class ZarrHierarchy:
    """Collects the documents of a group's arrays, and makes those of the groups above them."""

    def __init__(self, view: bool = False) -> None:
        """A `view` has decoded chunks, and no manifest."""
        self._view = view
        self._arrays: dict[str, msgspec.Raw] = {}
        self._by_layout: dict[Layout, tuple[bytes, msgspec.Raw]] = {}

    def add_array(self, path: str, layout: Layout, attributes: dict[str, Any]) -> bytes:
        text, self._arrays[path] = self._document(layout, attributes)
        return text

    def _document(self, layout: Layout, attributes: dict[str, Any]) -> tuple[bytes, msgspec.Raw]:
        known = None if attributes else self._by_layout.get(layout)
        if known is None:
            document = array_document(layout)
            if self._view:
                document["codecs"] = [_LITTLE_ENDIAN]
            if described := true_type(layout) | attributes:
                document["attributes"] = {ATTRIBUTE: described}
            text = msgspec.json.encode(document)
            known = text, msgspec.Raw(text)
            if not attributes:
                self._by_layout[layout] = known
        return known

    def add_arrays(self, paths: list[str], layouts: list[Layout]) -> list[bytes]:
        """`add_array` for many with no attributes."""
        for layout in set(layouts).difference(self._by_layout):
            self._document(layout, {})
        documents = list(map(self._by_layout.__getitem__, layouts))
        self._arrays.update(zip(paths, [raw for _, raw in documents], strict=True))
        return [text for text, _ in documents]

    def group_documents(self) -> Iterator[tuple[str, bytes]]:
        """The key and text of each group's document, the root's last."""
        parents = dict.fromkeys([path[: path.rfind("/") + 1] for path in self._arrays if "/" in path])
        groups = dict.fromkeys(group for parent in parents for group in parent_groups(parent))
        for group in groups:
            yield f"{group}/{ZARR_JSON}", msgspec.json.encode(_GROUP)
        # zarr-python takes a group with no such field for one that it must list by itself.
        nested = _GROUP | _consolidated({})
        # It also gathers siblings only when they stand together.
        nodes: dict[str, Any] = self._arrays
        if groups:
            nodes = dict(sorted((dict.fromkeys(groups, nested) | nodes).items(), key=_depth_and_parent))
        attributes = {} if self._view else {ATTRIBUTE: {"manifest": MANIFEST_KEY}}
        root = _GROUP | {"attributes": attributes} | _consolidated(nodes)
        yield ZARR_JSON, msgspec.json.encode(root)


def _depth_and_parent(node: tuple[str, object]) -> tuple[int, str]:
    return node[0].count("/"), node[0].rpartition("/")[0]


def _consolidated(nodes: dict[str, Any]) -> dict[str, Any]:
    return {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}}


def zarr_keys(manifest: Manifest) -> list[str]:
    """The key of every document and object in a checkpoint's Zarr group."""
    keys = {ZARR_JSON: None}
    for path, layout, _ in array_entries(manifest):
        if layout.placement != "blob":
            keys |= dict.fromkeys(f"{node}/{ZARR_JSON}" for node in (*parent_groups(path), path))
            keys |= dict.fromkeys(layout.object_keys(path))
    return list(keys)
