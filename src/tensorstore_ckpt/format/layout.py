"""The description of one stored array: its type, its grid, and how its chunks lie in objects."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import msgspec

from ..caching import cached_property
from .dtypes import DTYPES
from .encodings import Dimensions
from .grid import Grid, row_grid
from .limits import MAX_CHUNK_BYTES, MAX_SHARD_CHUNKS, within_limits
from .paths import BLOB_FOLDER, chunk_key, chunk_keys

# "none" is the array's own bytes. "bytes" is uncompressed too, but in padded chunks, for a grid that cuts across rows.
CodecName: TypeAlias = Literal["auto", "lz4", "zstd", "gzip", "zlib", "bytes", "none"]
Placement: TypeAlias = Literal["chunks", "shards", "flat", "blob"]
ResidualName: TypeAlias = Literal["grouped", "sparse"]

_SMALL_BYTES = 16 << 10
_SHARD_BYTES = 1 << 30
# Stock readers fetch a shard's whole index for each read.
_SHARD_CHUNKS = 4096


class Layout(msgspec.Struct, frozen=True, omit_defaults=True, dict=True, cache_hash=True):
    dtype: str
    shape: Dimensions
    chunks: Dimensions
    codec: CodecName
    placement: Placement
    # Chunks per shard along each axis.
    shard: Dimensions | None = None
    # The codec of a blob's residual chunks.
    residual: ResidualName | None = None

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.shape, self.chunks)

    @cached_property
    def object_grid(self) -> Grid:
        """The grid of objects, in units of chunks."""
        counts = self.grid.counts
        if self.placement == "flat":
            return Grid(counts, tuple([max(1, count) for count in counts]))
        return Grid(counts, self.shard or (1,) * len(counts))

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * DTYPES[self.dtype].itemsize

    @property
    def is_small(self) -> bool:
        """One chunk, whose handling costs more than its bytes."""
        return self.chunks == self.shape and self.nbytes <= _SMALL_BYTES

    def object_key(self, path: str, chunk: int) -> str:
        if self.placement == "blob":
            return f"{BLOB_FOLDER}/{path}"
        coords = zip(self.grid.coords(chunk), self.object_grid.chunks, strict=True)
        return chunk_key(path, tuple([coord // step for coord, step in coords]))

    def object_keys(self, path: str) -> list[str]:
        """The keys of a Zarr array's objects."""
        return [path + suffix for suffix in self.key_suffixes]

    @cached_property
    def key_suffixes(self) -> list[str]:
        return chunk_keys("", self.object_grid.counts)

    def sharded(self) -> Layout:
        """This layout with runs of consecutive chunks packed into shards."""
        per_shard = min(_SHARD_CHUNKS, _SHARD_BYTES // self.chunk_bytes)
        shard = row_grid(self.grid.counts, 1, per_shard).chunks
        return msgspec.structs.replace(self, placement="shards", shard=shard)

    def as_blob(self, residual: ResidualName) -> Layout:
        """This layout for an array that needs a base, and so must not be a Zarr array."""
        return msgspec.structs.replace(self, placement="blob", residual=residual)

    def flaw(self) -> str | None:
        """Why no valid checkpoint has this layout."""
        if self.dtype not in DTYPES or DTYPES[self.dtype].bits < 8:
            return f"the unknown type {self.dtype!r}"
        if len(self.chunks) != len(self.shape) or not all(
            1 <= step <= max(1, length) for step, length in zip(self.chunks, self.shape, strict=True)
        ):
            return f"chunks of {self.chunks} in a shape of {self.shape}"
        if self.chunk_bytes > MAX_CHUNK_BYTES or not within_limits(self.shape):
            return "a size beyond the format's limits"
        if (self.placement == "shards") != (self.shard is not None) or (
            self.shard is not None
            and (len(self.shard) != len(self.shape) or not 0 < math.prod(self.shard) <= MAX_SHARD_CHUNKS)
        ):
            return f"shards of {self.shard} in a shape of {self.shape}"
        if (self.placement == "blob") != (self.residual is not None):
            return f"the residual codec {self.residual!r} with the placement {self.placement!r}"
        unpadded = self.placement in ("flat", "blob") and self.grid.contiguous
        if not unpadded if self.codec == "none" else self.placement == "flat":
            return f"the codec {self.codec!r} with the placement {self.placement!r} and chunks of {self.chunks}"
        return None
