"""Work on a run from outside its job: finding it in a folder, and deleting what it no longer needs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import CheckpointError, MissingFileError, UsageError, storage_errors
from ..reading.locations import local_path
from .folder import RunFolder
from .lock import WriterLock
from .resuming import read_step_with
from .retention import Policy
from .step_files import HISTORY_SUFFIX, STEP_NAME, read_through


@dataclass(frozen=True)
class Collection:
    kept: dict[int, list[str]]
    deleted: list[int]
    temporary_files: list[str]
    # Of the steps.
    freed_bytes: int


def find_run(directory: str, prefix: str | None) -> RunFolder:
    """The scanned run. `prefix` may be left out if the folder holds only one."""
    path = os.path.realpath(local_path(directory, "Name a local folder."))
    if not os.path.isdir(path):
        raise MissingFileError(f"{directory!r} is not a folder. Name the one that the CheckpointManager was given.")
    with storage_errors(f"read {directory!r}"):
        names = os.listdir(path)
    prefixes = {found[1] for found in map(STEP_NAME.fullmatch, names) if found}
    prefixes |= {name.removesuffix(HISTORY_SUFFIX) for name in names if name.endswith(HISTORY_SUFFIX)}
    if not prefixes:
        raise MissingFileError(f"{directory!r} holds no run. Name the folder that the CheckpointManager was given.")
    if prefix not in prefixes and (prefix is not None or len(prefixes) > 1):
        raise UsageError(f"The runs in {directory!r} have the prefixes {sorted(prefixes)}. Choose one with --prefix.")
    folder = RunFolder(path, prefix or prefixes.pop())
    folder.scan()
    return folder


def collect_garbage(folder: RunFolder, adjust: Callable[[Policy], Policy], dry_run: bool) -> Collection:
    """Apply the policy of the latest step, as `adjust` changes it. A dry run needs no lock."""
    lock = None if dry_run else WriterLock(folder.names.directory)
    try:
        folder.scan()
        kept = folder.reasons(adjust(folder.saved_policy))
        doomed = [step for step in folder.files if step not in kept]
        freed = sum(folder.files[step].stored_bytes for step in doomed)
        result = Collection(kept, doomed, folder.leftovers(), freed)
        if doomed:
            _check_latest(folder, max(kept.keys() | folder.broken.keys()))
        if not dry_run:
            folder.tidy()
            folder.delete(doomed)
        return result
    finally:
        if lock is not None:
            lock.release()


def _check_latest(folder: RunFolder, step: int) -> None:
    """The steps about to go may be the only whole ones."""
    try:
        read_step_with(lambda path, base: read_through(path, base, None), folder, step, None)
    except CheckpointError as error:
        error.args = (f"Nothing was deleted, because the latest step does not load. {error}",)
        raise
