"""One step as it is stored, a file or a sharded folder: the record inside it, whether it is whole, and moving it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..arrays.encodings import packed_bytes
from ..arrays.source import Source, tied_names
from ..arrays.tensor_data import type_before_casts
from ..errors import (
    BaseMismatchError,
    CheckpointError,
    CorruptError,
    MissingFileError,
    UnsupportedError,
    UsageError,
    damaged,
    damaged_path,
)
from ..foreign.model_files import FILES_KEY
from ..format.dtypes import DTYPES
from ..format.index import INDEX_NAME, attempt_of
from ..format.manifest import STEP_KEY
from ..frameworks.base import Recipe
from ..parallel import Workers
from ..reading.engine import Request, read_tensors
from ..reading.opener import open_source
from ..reading.sharded_source import OwnSource, ShardedSource, base_reference
from ..sharded.folder import delete_sharded, is_sharded
from ..state.live import LiveSource
from ..storage.addresses import store_for
from ..storage.store import WORTH_A_THREAD, Listing, Version
from ..storage.urls import StorageOptions
from .names import Names
from .retention import Policy
from .subtrees import listed

# Of the run's layout: its names, the record in each step, and the history.
RUN_VERSION = 1
# Release 1.0 refuses a run with such a step, which it would otherwise resume from.
_TRIMMED_VERSION = 2
_COPIES_AT_ONCE = 8


class NewerRunError(UnsupportedError):
    """The step opens, but its record has a later `RUN_VERSION`."""


@dataclass(frozen=True)
class StepFile:
    """What the manifest or the index of a step says."""

    # The fields of a `StepRecord`.
    event: dict[str, Any]
    policy: Policy
    # The metrics of the best steps at the time, some of which only the history knew.
    best_metrics: dict[int, dict[str, float]]
    # Whether it is a delta of something that is no step of the run.
    outside_base: bool = False
    sharded: bool = False

    @property
    def base(self) -> int | None:
        base: int | None = self.event["base"]
        return base

    @property
    def stored_bytes(self) -> int:
        return int(self.event["stored_bytes"])

    @property
    def trimmed_to(self) -> tuple[str, ...]:
        return tuple(self.event.get("trimmed_to", ()))


def trimmed_to(metadata: Mapping[Any, Any]) -> tuple[str, ...]:
    """The subtrees that are left of a trimmed step. Of any other checkpoint, none."""
    record = metadata.get(STEP_KEY)
    return tuple(record.get("trimmed_to", ())) if isinstance(record, Mapping) else ()


def refuse_trimmed(source: Source) -> None:
    """For one who is about to resume from it."""
    if kept := trimmed_to(source.metadata()):
        raise UsageError(
            f"Cannot resume from {source.label!r}: it was trimmed, and only its {listed(kept)} is left. Resume from a "
            "step that `tsckpt log` does not mark as trimmed, or load these weights and train in a new folder."
        )


def open_alone(path: str) -> Source:
    """An empty state stands in for the base, so that none is opened or downloaded."""
    return open_source(path, LiveSource({}, root="base"), require_base=False)


def step_record(
    event: Mapping[str, Any], base: int | None, policy: Policy, best_metrics: dict[int, dict[str, float]]
) -> dict[str, Any]:
    """What a step's metadata holds under `STEP_KEY`."""
    record = {"version": RUN_VERSION} | {name: event[name] for name in ("step", "time", "epoch", "metrics")}
    return record | {"base": base, "policy": policy.plain(), "best_metrics": best_metrics}


def trimmed_record(record: Mapping[str, Any], subtrees: tuple[str, ...]) -> dict[str, Any]:
    """`trimmed_to` comes first, since `tsckpt info` shows only the start of a long value."""
    return {"trimmed_to": list(subtrees), **record, "version": _TRIMMED_VERSION}


def recorded_metadata(metadata: Mapping[Any, Any]) -> dict[Any, Any]:
    """What the history keeps of it. A tokenizer would add megabytes for each step."""
    return {key: value for key, value in metadata.items() if key != FILES_KEY}


def read_step(names: Names, step: int, path: str) -> StepFile | None:
    """None for a checkpoint that no manager saved as this step."""
    with contextlib.closing(open_alone(path)) as source:
        metadata = source.metadata()
        record = metadata.pop(STEP_KEY, None)
        if not isinstance(source, OwnSource) or not isinstance(record, dict) or record.get("step") != step:
            return None
        if record.get("version", RUN_VERSION) not in (RUN_VERSION, _TRIMMED_VERSION):
            raise NewerRunError(
                f"{path!r} is a step of a run of version {record['version']!r}, which this release cannot manage. "
                "Upgrade tensorstore_ckpt, or read the step with `load`."
            )
        reference, base = base_reference(source), None
        if reference is not None:
            hinted = names.step_of(reference.hint or "")
            base = record["base"] if hinted is None else hinted
        event = {name: record[name] for name in ("step", "time", "epoch", "metrics")} | {
            "id": source.id,
            "metadata": recorded_metadata(metadata),
            "base": base,
            "raw_bytes": _raw_bytes(source),
            "stored_bytes": source.stored_bytes(),
            "trimmed_to": trimmed_to({STEP_KEY: record}),
        }
        outside_base, sharded = reference is not None and base is None, isinstance(source, ShardedSource)
        return StepFile(event, Policy.from_plain(record["policy"]), record["best_metrics"], outside_base, sharded)


def _raw_bytes(source: OwnSource) -> int:
    """As the save reported it: before any lossy step. An index alone shows a sparse tensor as dense."""
    if isinstance(source, ShardedSource):
        index, columns, total = source.index, source.index.tensors, 0
        for stored in set(columns.stored):
            kind, shape = index.kinds[columns.kind[stored]], index.tilings[columns.tiling[stored]].shape
            total += packed_bytes(shape, (type_before_casts(kind.lossy) or DTYPES[kind.dtype]).bits)
        return total
    manifest = source.manifest
    if any(kind.lossy and kind.encoding for kind in manifest.kinds):
        return sum([data.original_bytes for _, data in tied_names(source)])
    before = [type_before_casts(kind.lossy) for kind in manifest.kinds]
    types = dict(zip(manifest.tensors.array, map(before.__getitem__, manifest.tensors.kind), strict=True))
    layouts = enumerate(map(manifest.layouts.__getitem__, manifest.arrays.layout))
    return sum([math.prod(of.shape) * (types.get(array) or DTYPES[of.dtype]).itemsize for array, of in layouts])


def step_version(path: str) -> Version | None:
    """None unless there is a file, or a folder with an index."""
    store = store_for(path)
    return store.version(path) or store.version(store.join(path, INDEX_NAME))


def version_of_all(path: str, sharded: bool) -> Listing | Version | None:
    """It also differs once a piece has changed."""
    return store_for(path).listing(path) if sharded else store_for(path).version(path)


def check_recognisable(path: str) -> None:
    """A file that we saved and that now reads as foreign, such as one full of zeros, is damaged."""
    if is_sharded(path):
        return
    with contextlib.closing(store_for(path).open(path)) as file:
        if not file.head().startswith(b"PK"):
            raise damaged(path, "it no longer looks like a checkpoint") from None


def read_through(
    path: str,
    base: Any,
    subset: slice = slice(None),
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Raises what a load would raise, but holds little in memory and needs no framework.

    `subset` picks some of the pieces, or of a single file's tensors.
    """
    with contextlib.closing(open_source(path, base, storage_options=storage_options)) as whole:
        whole.tree()
        for source, indexes in _parts(whole, subset):
            wanted = [Request(source.names[index], Recipe(source.tensor(index).arrays, len)) for index in indexes]
            for _ in read_tensors(wanted, threads, None, "Checking"):
                pass


def _parts(source: Source, subset: slice) -> Iterator[tuple[Source, range]]:
    if not isinstance(source, ShardedSource):
        yield source, range(len(source.names))[subset]
        return
    for piece in map(source.piece, list(source.piece_ids)[subset]):
        yield piece, range(len(piece.names))


def is_damage(error: CheckpointError, path: str, outside_base: bool) -> bool:
    """Whether a failed read shows that the step is lost. A refused read may pass, and an outside base can be found."""
    if outside_base:
        found = damaged_path(error)
        return found is not None and path in (found, os.path.dirname(found))
    return isinstance(error, CorruptError | BaseMismatchError | MissingFileError)


def delete_step(path: str, sharded: bool) -> None:
    """Of a link, only the link goes: its target may be a step of another run."""
    store = store_for(path)
    delete_sharded(path) if sharded and not store.is_link(path) else store.delete(path)


def move_step(path: str, target: str, check_lock: Callable[[], None]) -> bool:
    """False if it is not there. Where there is no rename, the step is deleted once all of it has been copied."""
    store = store_for(path)
    if store.can_rename:
        return store.rename(path, target)
    check_lock()
    if sharded := is_sharded(path):
        names = [*filter(attempt_of, store.names(path)), INDEX_NAME]
        *pieces, index = (partial(store.copy, store.join(path, name), store.join(target, name)) for name in names)
        with Workers(_COPIES_AT_ONCE) as workers:
            list(workers.map((copy, WORTH_A_THREAD) for copy in pieces))
        index()
    elif store.version(path) is None:
        return False
    else:
        store.copy(path, target)
    check_lock()
    delete_step(path, sharded)
    return True
