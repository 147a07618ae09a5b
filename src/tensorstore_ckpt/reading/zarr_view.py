"""Any open checkpoint as a read-only zarr-python store of plain, uncompressed arrays."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from ..arrays.source import lazy_data
from ..codecs.chunk import encode_chunk
from ..containers.zarr_metadata import ZarrHierarchy
from ..format.grid import flat_index
from ..format.layout import Layout
from ..format.paths import ZARR_JSON, PathAllocator
from .tensor import Tensor


class CheckpointStore(Store):  # type: ignore[misc]
    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, checkpoint: Mapping[str, Tensor]) -> None:
        super().__init__(read_only=True)
        self._checkpoint = checkpoint
        self._arrays: dict[str, tuple[Tensor, Layout]] = {}
        self._documents: dict[str, bytes] = {}
        paths, hierarchy = PathAllocator(), ZarrHierarchy(view=True)
        for name, tensor in checkpoint.items():
            array, path = lazy_data(tensor).dense(), paths.allocate(name)
            layout = Layout(array.dtype.name, array.shape, array.grid.chunks, "bytes", "chunks")
            self._arrays[path] = (tensor, layout)
            self._documents[f"{path}/{ZARR_JSON}"] = hierarchy.add_array(path, layout, {})
        self._documents |= hierarchy.group_documents()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointStore) and other._checkpoint is self._checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckpointStore, (self._checkpoint,)

    def __repr__(self) -> str:
        return f"<zarr store of {self._checkpoint!r}>"

    def _chunk_at(self, key: str) -> tuple[Tensor, Layout, int] | None:
        path, _, leaf = key.rpartition("/")
        numbers = leaf.split(".")[1:]
        if path not in self._arrays or not all(map(str.isdecimal, numbers)):
            return None
        tensor, layout = self._arrays[path]
        if len(numbers) != len(layout.shape):
            return None
        index = flat_index([int(number) for number in numbers], layout.grid.counts)
        return (tensor, layout, index) if index < layout.grid.count and layout.object_key(path, index) == key else None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = self._documents.get(key)
        if data is None:
            chunk = self._chunk_at(key)
            if chunk is None:
                return None
            data = await asyncio.to_thread(_read_chunk, *chunk)
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(0, len(data) - byte_range.suffix) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._documents or self._chunk_at(key) is not None

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._documents:
            if key.startswith(prefix):
                yield key
        for path, (_, layout) in self._arrays.items():
            if path.startswith(prefix) or prefix.startswith(path):
                for key in layout.object_keys(path):
                    if key.startswith(prefix):
                        yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.rstrip("/") + "/" if prefix.strip("/") else ""
        for name in {key[len(folder) :].partition("/")[0]: None async for key in self.list_prefix(folder)}:
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _read_chunk(tensor: Tensor, layout: Layout, index: int) -> bytes:
    return bytes(encode_chunk("bytes", 0, lazy_data(tensor).dense().values(layout.grid.box(index)), layout.chunks))
