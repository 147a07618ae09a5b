"""`cache_bytes=`: decoded chunks kept for repeated small reads."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from ..arrays.array import Array, ChunkedArray
from ..arrays.stored import StoredArray
from ..arrays.tensor_data import TensorData
from ..errors import UsageError
from ..forks import Process
from ..format.dtypes import NDArray
from ..lossy.rules import integer


@dataclass
class CacheStats:
    """`bytes_read` and `decode_seconds` are what the misses cost: stored bytes, and time to read, check and decode."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    decode_seconds: float = 0.0
    cached_bytes: int = 0


class ChunkCache:
    """Drops the chunk that was used longest ago. Each process has its own."""

    def __init__(self, capacity: int) -> None:
        if integer(capacity) is None or capacity < 0:
            raise UsageError(f"cache_bytes must be a number of bytes, not {capacity!r}.")
        self._capacity = capacity
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._chunks: OrderedDict[Hashable, NDArray] = OrderedDict()
        self._stats = CacheStats()
        self._process = Process()

    def _locked(self) -> threading.Lock:
        if not self._process.is_current:  # Another thread may have held the lock at the fork.
            self._reset()
        return self._lock

    def stats(self) -> CacheStats:
        with self._locked():
            return replace(self._stats)

    def chunk(self, owner: Hashable, array: Array, index: int, stored_bytes: Callable[[int], int]) -> NDArray:
        key = (owner, index)
        with self._locked():
            if key in self._chunks:
                self._stats.hits += 1
                self._chunks.move_to_end(key)
                return self._chunks[key]
        start = time.perf_counter()
        values = array.chunk_values(index)
        seconds, stored = time.perf_counter() - start, stored_bytes(index)
        with self._locked():
            stats = self._stats
            stats.misses += 1
            stats.bytes_read += stored
            stats.decode_seconds += seconds
            if key not in self._chunks and values.nbytes <= self._capacity:
                self._chunks[key] = values
                stats.cached_bytes += values.nbytes
                while stats.cached_bytes > self._capacity:
                    stats.cached_bytes -= self._chunks.popitem(last=False)[1].nbytes
        return values

    def clear(self) -> None:
        with self._locked():
            self._chunks.clear()
            self._stats.cached_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self._capacity,)


class CachedArray(ChunkedArray):
    def __init__(self, cache: ChunkCache, owner: Hashable, data: TensorData) -> None:
        self._data, array = data, data.dense()
        self.dtype, self.grid = array.dtype, array.grid
        self._cache = cache
        self._owner = owner
        self._array = array

    def chunk_values(self, index: int) -> NDArray:
        return self._cache.chunk(self._owner, self._array, index, self._stored_bytes)

    def _stored_bytes(self, index: int) -> int:
        """The chunks of an encoded or foreign tensor count for an equal share each."""
        if isinstance(self._array, StoredArray):
            return self._array.row(index).length
        return sum(array.stored_bytes() for array in self._data.arrays) // self.grid.count

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        out[...] = self.chunk_values(index)
