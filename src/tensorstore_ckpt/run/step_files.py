"""One step as it is stored, a file or a sharded folder: the record inside it, whether it is whole, and moving it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..arrays.packed import packed_bytes
from ..arrays.source import Source, tied_names
from ..arrays.tensor_data import type_before_casts
from ..errors import (
    BaseMismatchError,
    CheckpointError,
    CorruptError,
    MissingFileError,
    UnsupportedError,
    damaged,
    storage_errors,
)
from ..format.dtypes import DTYPES
from ..format.index import INDEX_NAME, attempt_of
from ..format.manifest import STEP_KEY
from ..frameworks.base import Recipe
from ..parallel import Workers
from ..reading.checkpoint import open_whole
from ..reading.engine import Request, read_tensors
from ..reading.sharded_source import OwnSource, ShardedSource, base_reference
from ..sharded.folder import delete_sharded, is_sharded
from ..storage import places, requests
from ..storage.urls import StorageOptions, Url
from .names import Names, listing_of
from .retention import Policy

# Of the run's layout: its names, the record in each step, and the history.
RUN_VERSION = 1
# S3 copies no larger object in one request.
_LARGEST_COPY = 5 * 10**9
_COPY_BLOCK = 16 << 20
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


def read_step(names: Names, step: int, path: str) -> StepFile | None:
    """None for a checkpoint that no manager saved as this step."""
    # An empty state stands in for the base, so that none is opened or downloaded.
    with open_whole(path, "numpy", {}, require_base=False) as checkpoint:
        source, metadata = checkpoint._source, checkpoint.metadata
        record = metadata.pop(STEP_KEY, None)
        if not isinstance(source, OwnSource) or not isinstance(record, dict) or record.get("step") != step:
            return None
        if record.get("version", RUN_VERSION) != RUN_VERSION:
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
            "metadata": metadata,
            "base": base,
            "raw_bytes": _raw_bytes(source),
            "stored_bytes": source.stored_bytes(),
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
    if any(kind.lossy for kind in source.manifest.kinds):
        return sum([data.original_bytes for _, data in tied_names(source)])
    return sum([source.manifest.layouts[index].nbytes for index in source.manifest.arrays.layout])


def step_version(path: str) -> object:
    """None unless there is a file, or a folder with an index. It differs once that has been replaced or written to."""
    index = places.join(path, INDEX_NAME)
    if isinstance(path, Url):
        return places.version_of(path) or places.version_of(index)
    return places.version_of(index if os.path.isdir(path) else path)


def version_of_all(path: str, sharded: bool) -> object:
    """It also differs once a piece has changed."""
    if not sharded:
        return places.version_of(path)
    return {name: listed or places.version_of(places.join(path, name)) for name, listed in listing_of(path).items()}


def check_recognisable(path: str) -> None:
    """A file that we saved and that now reads as foreign, such as one full of zeros, is damaged."""
    if is_sharded(path):
        return
    with contextlib.closing(places.open_file(path)) as file:
        if not file.head().startswith(b"PK"):
            raise damaged(path, "it no longer looks like a checkpoint") from None


def read_through(
    path: str, base: Any, share: slice = slice(None), threads: int | None = None, storage_options: StorageOptions = None
) -> None:
    """Raises what a load would raise, but holds little in memory and needs no framework.

    `share` picks some of the pieces, or of a single file's tensors.
    """
    with open_whole(path, "numpy", base, storage_options=storage_options) as checkpoint:
        checkpoint._source.tree()
        for source, indexes in _parts(checkpoint._source, share):
            wanted = [Request(source.names[index], Recipe(source.tensor(index).arrays, len)) for index in indexes]
            for _ in read_tensors(wanted, threads, None, "Checking"):
                pass


def _parts(source: Source, share: slice) -> Iterator[tuple[Source, range]]:
    if not isinstance(source, ShardedSource):
        yield source, range(len(source.names))[share]
        return
    for piece in map(source.piece, list(source.piece_ids)[share]):
        yield piece, range(len(piece.names))


def is_damage(error: CheckpointError, path: str, outside_base: bool) -> bool:
    """Whether a failed read shows that the step is lost. A refused read may pass, and an outside base can be found."""
    if outside_base:
        mentions = (repr(path), repr(places.join(path, "piece-"))[:-1])
        return isinstance(error, CorruptError) and any(mention in str(error) for mention in mentions)
    return isinstance(error, CorruptError | BaseMismatchError | MissingFileError)


def delete_step(path: str, sharded: bool) -> None:
    """Of a link, only the link goes: its target may be a step of another run."""
    delete_sharded(path) if sharded and not places.is_link(path) else places.remove(path)


def move_step(path: str, target: str, check_lock: Callable[[], None]) -> bool:
    """False if it is not there. A bucket has no rename, so there the step is deleted once all of it has been copied."""
    if not isinstance(path, Url):
        with storage_errors(f"rename {path!r}"):
            try:
                os.rename(path, target)
            except FileNotFoundError:
                return False
        places.flush_folder(os.path.dirname(path))
        return True
    check_lock()
    if sharded := is_sharded(path):
        pieces = [name for name in listing_of(path) if attempt_of(name)]
        copies = [partial(_copy, places.join(path, name), places.join(target, name)) for name in (*pieces, INDEX_NAME)]
        with Workers(_COPIES_AT_ONCE) as workers:
            list(workers.map((copy, _COPY_BLOCK) for copy in copies[:-1]))
        copies[-1]()
    elif places.version_of(path) is None:
        return False
    else:
        _copy(path, target)
    check_lock()
    delete_step(path, sharded)
    return True


def _copy(path: str, target: str) -> None:
    assert isinstance(path, Url)
    assert isinstance(target, Url)
    if requests.head(path).size <= _LARGEST_COPY:
        requests.copy(path, target)
        return
    with contextlib.closing(places.open_file(path)) as file, places.new_file(target, file.size) as output:
        for start in range(0, file.size, _COPY_BLOCK):
            output.write(file.read(start, min(_COPY_BLOCK, file.size - start)))
