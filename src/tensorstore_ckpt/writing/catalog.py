"""Collects what has been written, for the manifest, the chunk table and the report."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..containers.base import SmallArray
from ..format.encodings import Kind, Quantized
from ..format.identity import array_hash, checkpoint_id
from ..format.layout import Layout
from ..format.manifest import (
    DELTA_FEATURE,
    QUANTIZED_FEATURE,
    ArrayColumns,
    BaseReference,
    EscapedText,
    Manifest,
    TableSummary,
    TensorColumns,
    escape_text,
)
from ..format.paths import PathAllocator
from ..format.sealing import FORMAT_VERSION
from ..format.table import ROW, WHOLE, Row, page_checksums
from ..lossy.transform import TensorLoss
from ..version import __version__


@dataclass(frozen=True)
class SaveReport:
    """What a save wrote. Tied tensors count once in `raw_bytes`; `stored_bytes` is the whole checkpoint.

    Of a delta's raw bytes, `same_bytes` were as in the base, and `residual_bytes` were stored as differences from it.
    `losses` has the error of each tensor that a lossy rule changed.
    """

    # None if the target is another library's format.
    id: str | None
    tensors: int
    raw_bytes: int
    stored_bytes: int
    seconds: float
    same_bytes: int = 0
    residual_bytes: int = 0
    losses: dict[str, TensorLoss] = field(default_factory=dict, repr=False, hash=False)


class Catalog:
    def __init__(self) -> None:
        self.table = bytearray()
        # For each tensor, its kind and the index of its first array.
        self._kinds: dict[str, Kind] = {}
        self._first_arrays: dict[str, int] = {}
        self._arrays = ArrayColumns([], [], [])
        self._counterparts: list[str | EscapedText | None] = []
        self._layouts: dict[Layout, int] = {}
        self._hashes: list[bytes] = []
        self._paths = PathAllocator()

    def add_tensor(self, name: str, kind: Kind) -> list[str]:
        """Returns the paths of its arrays, which must then be added in order."""
        self._kinds[name], self._first_arrays[name] = kind, len(self._arrays.path)
        paths = [self._paths.allocate(name + suffix) for suffix in kind.suffixes]
        self._arrays.path += paths
        return paths

    def add_tensors(self, names: Sequence[str], kinds: Sequence[Kind]) -> list[str]:
        """`add_tensor` for plain tensors, whose arrays `add_small` must then add."""
        self._kinds.update(zip(names, kinds, strict=True))
        self._first_arrays.update(zip(names, itertools.count(len(self._arrays.path))))
        paths = self._paths.allocate_many(names)
        self._arrays.path += paths
        return paths

    def add_small(self, arrays: Sequence[SmallArray], digests: Sequence[bytes], starts: Sequence[int]) -> None:
        first = len(self.table) // ROW.size
        self._counterparts += [None] * len(arrays)
        self._arrays.row += range(first, first + len(arrays))
        for (_, layout, data, crc32c), digest, start in zip(arrays, digests, starts, strict=True):
            self._arrays.layout.append(self._layouts.setdefault(layout, len(self._layouts)))
            self._hashes.append(array_hash(layout, (digest,)))
            self.table += ROW.pack(0, len(data), crc32c, WHOLE, digest, start)

    def add_tie(self, name: str, original: str) -> None:
        self._kinds[name], self._first_arrays[name] = self._kinds[original], self._first_arrays[original]

    def add_array(self, layout: Layout, columns: list[list[Any]], counterpart: str | None) -> None:
        """`columns` has a list for each field of `Row`."""
        needs_base = counterpart is not None and layout.placement == "blob"
        self._counterparts.append(escape_text(counterpart or "") if needs_base else None)
        self._arrays.layout.append(self._layouts.setdefault(layout, len(self._layouts)))
        self._arrays.row.append(len(self.table) // ROW.size)
        self._hashes.append(array_hash(layout, columns[Row._fields.index("digest")]))
        self.table += b"".join(map(ROW.pack, *columns))

    def manifest(self, write_id: str, tree: Any, metadata: msgspec.Raw, base: BaseReference | None) -> Manifest:
        is_delta = self._counterparts.count(None) < len(self._counterparts)
        self._arrays.base = self._counterparts if is_delta else None
        kinds: dict[Kind, int] = {}
        tensors = TensorColumns(
            name=list(map(escape_text, self._kinds)),
            kind=[kinds.setdefault(kind, len(kinds)) for kind in self._kinds.values()],
            array=list(self._first_arrays.values()),
        )
        return Manifest(
            format="tensorstore_ckpt",
            version=FORMAT_VERSION,
            features=[DELTA_FEATURE] * is_delta
            + [QUANTIZED_FEATURE] * any(isinstance(kind.encoding, Quantized) for kind in kinds),
            id=checkpoint_id(
                (name, kind.encoding, self._hashes[first : first + len(kind.suffixes)])
                for (name, kind), first in zip(self._kinds.items(), tensors.array, strict=True)
            ),
            write_id=write_id,
            created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            writer=f"tensorstore_ckpt {__version__}",
            metadata=metadata,
            tree=msgspec.Raw(msgspec.json.encode(tree)),
            kinds=list(kinds),
            layouts=list(self._layouts),
            tensors=tensors,
            arrays=self._arrays,
            table=TableSummary(len(self.table) // ROW.size, page_checksums(self.table)),
            base=base if is_delta else None,
        )
