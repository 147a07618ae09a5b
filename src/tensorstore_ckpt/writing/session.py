"""One write of a checkpoint, from its options to its commit. `save` and `Writer` are both made of it."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from ..arrays.tensor_data import TensorData
from ..errors import UsageError, storage_errors
from ..format.encodings import Kind, Packed
from ..format.manifest import encode_manifest
from ..format.tree_json import TreeEncoder
from ..parallel import Workers
from ..progress import Progress, ProgressArgument
from ..rules import Chooser, Rule
from ..sources.base import Source
from .catalog import Catalog
from .encoder import ArrayPlan
from .pipeline import Pipeline
from .target import Target, container_for


@dataclass(frozen=True)
class SaveReport:
    """What a save wrote. Tied tensors count once in `raw_bytes`; `stored_bytes` is the whole checkpoint."""

    id: str
    tensors: int
    raw_bytes: int
    stored_bytes: int
    seconds: float


class TensorPlan(NamedTuple):
    name: str
    kind: Kind
    arrays: list[ArrayPlan]
    # The earlier tensor that this one is tied to, in which case it has no arrays.
    original: str | None = None

    @property
    def nbytes(self) -> int:
        return sum([plan.array.nbytes for plan in self.arrays])


class Session:
    """Checks its options when it is made, and touches the disk only from `begin` on."""

    def __init__(
        self,
        path: Target,
        metadata: Mapping[Any, Any] | None,
        *,
        codec: str,
        level: int | None,
        chunk_size: int | None,
        rules: Iterable[Rule] | Rule,
        container: str | None,
        threads: int | None,
        progress: ProgressArgument,
    ) -> None:
        self._start = time.perf_counter()
        self._write_id = os.urandom(16).hex()
        self._container = container_for(path, container, self._write_id)
        if not isinstance(metadata, Mapping | None):
            raise UsageError(f"metadata must be a dict, not a {type(metadata).__name__}.")
        self._metadata = msgspec.Raw(msgspec.json.encode(TreeEncoder("metadata").encode(dict(metadata or {}))))
        self._chooser = Chooser(codec, level, chunk_size, rules)
        self._workers = Workers(threads)
        self._progress = Progress(progress, "Saving")
        self._catalog = Catalog()
        self._pipeline = Pipeline(self._container, self._catalog, self._workers, self._progress)
        self._raw_bytes = 0

    def plan(self, source: Source) -> list[TensorPlan]:
        """Decide how each tensor is stored. It writes nothing, so a refusal costs nothing."""
        plans = []
        originals: dict[Hashable, str] = {}
        for index, name in enumerate(source.names):
            data = source.tensor(index)
            original = name if data.identity is None else originals.setdefault(data.identity, name)
            if original == name:
                plans.append(TensorPlan(name, data.kind, self._plan_arrays(name, data)))
            else:
                plans.append(TensorPlan(name, data.kind, [], original))
        return plans

    def _plan_arrays(self, name: str, data: TensorData) -> list[ArrayPlan]:
        encoding = data.kind.encoding
        rule = self._chooser.rule_for(name, None if encoding else len(data.arrays[0].shape))
        attributes = {"dtype": encoding.dtype, "shape": encoding.shape} if isinstance(encoding, Packed) else {}
        return [ArrayPlan(name, array, self._chooser.choose(name, array, rule), attributes) for array in data.arrays]

    def begin(self, total_bytes: int | None = None) -> None:
        self._progress.total = total_bytes
        with storage_errors(f"write {self._container.label!r}"):
            self._container.create()

    def write(self, plan: TensorPlan, copy: bool = False) -> None:
        if plan.original is not None:
            self.tie(plan.name, plan.original)
            return
        for array, path in zip(plan.arrays, self._catalog.add_tensor(plan.name, plan.kind), strict=True):
            self._pipeline.add(array, path, copy)
        self._raw_bytes += plan.nbytes

    def tie(self, name: str, original: str) -> None:
        self._catalog.add_tie(name, original)

    def drain(self) -> None:
        self._pipeline.drain()

    def check_process(self) -> None:
        self._workers.check_process()

    def commit(self, tree: Any) -> SaveReport:
        self._pipeline.drain()
        manifest = self._catalog.manifest(self._write_id, tree, self._metadata)
        with storage_errors(f"write {self._container.label!r}"):
            stored_bytes = self._container.commit(encode_manifest(manifest), self._catalog.table)
        self._progress.close()
        self._chooser.warn_of_unused_rules()
        seconds = time.perf_counter() - self._start
        return SaveReport(manifest.id, len(manifest.tensors.name), self._raw_bytes, stored_bytes, seconds)

    def close(self) -> None:
        """End the threads, and remove whatever was not committed."""
        try:
            self._container.discard()
        finally:
            self._workers.close()
            self._progress.close()
