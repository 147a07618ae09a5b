"""A folder as Hugging Face lays it out: weights, alone or as shards with an index, and config and tokenizer files."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection
from functools import partial

from ..errors import CheckpointError, UsageError
from ..foreign.shards import INDEX_SUFFIX, read_weight_map
from ..storage import system
from ..storage.commit import StagedDirectory
from ..storage.files import LocalFile
from .job import Entry, Job
from .loadable import loadable_name


def split_into_shards(entries: list[Entry], max_shard_size: int | None, keep_ties: bool) -> list[list[Entry]]:
    """A tensor is never split, so one above the limit gets a shard of its own."""
    shards: list[list[Entry]] = [[]]
    homes: list[list[Entry]] = []
    filled = 0
    for entry in entries:
        if keep_ties and entry.tied_to is not None:
            homes.append(homes[entry.tied_to])
        else:
            if max_shard_size is not None and shards[-1] and filled + entry.nbytes > max_shard_size:
                shards.append([])
                filled = 0
            filled += entry.nbytes
            homes.append(shards[-1])
        homes[-1].append(entry)
    return shards


def _check_replaceable(label: str, weights_name: str, written: Collection[str], path: str) -> None:
    """Only earlier weights of the same format may go, and files that are written again."""
    index = weights_name + INDEX_SUFFIX
    replaceable = {weights_name, *written}
    with contextlib.suppress(CheckpointError):  # With no readable index, no file is known to be an earlier shard.
        replaceable |= {index, *read_weight_map(LocalFile(os.path.join(path, index))).values()}
    for name in sorted(os.listdir(path)):
        if name not in replaceable or os.path.isdir(os.path.join(path, name)):
            raise UsageError(
                f"Cannot replace {label!r}: it holds {name!r}, which is no part of this export. "
                "Move it away, or convert to a new folder."
            )


def write_model_folder(
    job: Job,
    weights_name: str,
    shards: list[list[Entry]],
    write_shard: Callable[[list[Entry], str], None],
    files: dict[str, bytes],
) -> None:
    weights_name = loadable_name(job, weights_name, files, len(shards))
    stem, suffix = os.path.splitext(weights_name)
    names = [weights_name]
    if len(shards) > 1:
        names = [f"{stem}-{number + 1:05}-of-{len(shards):05}{suffix}" for number in range(len(shards))]
        homes = {entry.name: name for name, shard in zip(names, shards, strict=True) for entry in shard}
        weight_map = {entry.name: homes[entry.name] for entry in job.entries}
        index = {"metadata": {"total_size": job.progress.total}, "weight_map": weight_map}
        files = files | {weights_name + INDEX_SUFFIX: (json.dumps(index, indent=2) + "\n").encode()}
    staged = StagedDirectory(
        job.path, job.write_id, partial(_check_replaceable, job.path, weights_name, [*names, *files])
    )
    try:
        staged.create()
        job.announce_changes()
        for name, shard in zip(names, shards, strict=True):
            write_shard(shard, os.path.join(staged.temporary, name))
        for name, data in files.items():
            with open(os.path.join(staged.temporary, name), "xb") as file:
                file.write(data)
        for path in [os.path.join(staged.temporary, name) for name in (*names, *files)]:
            system.flush_path(path)
            job.stored_bytes += os.path.getsize(path)
        system.flush_path(staged.temporary)
        staged.publish()
    finally:
        staged.discard()
