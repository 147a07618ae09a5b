"""Deletes what a run no longer needs: the leftovers of failed saves, and for `tsckpt gc` the surplus steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..errors import CheckpointError, CorruptError, MissingFileError, UnsupportedError, UsageError
from ..format.index import INDEX_NAME, attempt_of
from ..sharded.folder import ABANDONED_SECONDS, clear_failed_attempts, is_sharded
from ..storage.addresses import store_for
from .folder import RunFolder
from .names import prefixes_among, run_directory
from .resuming import not_resumable, read_step_with
from .retention import Policy
from .step_files import open_alone, read_through
from .subtrees import Found, check_subtrees
from .trimming import trim_steps


@dataclass(frozen=True)
class CleanupReport:
    kept: dict[int, list[str]]
    deleted: list[int]
    temporary_files: list[str]
    # Of the steps.
    freed_bytes: int
    trimmed: list[int] = field(default_factory=list)
    # A message for each step that was due for trimming, and had to be left as it is.
    problems: list[str] = field(default_factory=list)


def leftovers(folder: RunFolder, spared: Sequence[int], idle: bool) -> list[str]:
    """Their paths, but for those of the `spared` steps. `idle` says that no earlier writer can still be committing."""
    names, store, found = folder.names, folder.store, []
    for name, version in store.listing(names.directory).items():
        path = names.at(name)
        if store.is_link(path):
            continue
        if names.is_temporary(name):
            found.append(path)
        elif version is None and names.step_of(name) not in (None, *spared):
            # If such a writer is saving a step again, it is about to delete the old pieces in favour of these.
            age = ABANDONED_SECONDS if not (idle or store.has_locks) and is_sharded(path) else 0
            with contextlib.suppress(CorruptError, UnsupportedError):  # With no index to go by, any piece may count.
                found += clear_failed_attempts(path, age, dry_run=True)
    return found


def remove_leftovers(folder: RunFolder, paths: Sequence[str]) -> None:
    if paths:
        folder.lock.check()  # After the listing, so that none of them can be a later writer's.
    for path in paths:
        folder.store.discard(path)
    for parent in {folder.store.split(path)[0] for path in paths} - {folder.names.directory}:
        folder.store.delete_folder(parent)


def find_run(directory: str, prefix: str | None) -> RunFolder:
    """The scanned run. `prefix` may be left out if the folder holds only one."""
    path = run_directory(directory)
    if not store_for(path).is_folder(path):
        raise MissingFileError(f"{path!r} is not a folder. Name the one that the CheckpointManager was given.")
    prefixes = prefixes_among(store_for(path).names(path))
    if not prefixes:
        raise MissingFileError(f"{path!r} holds no run. Name the folder that the CheckpointManager was given.")
    if prefix not in prefixes and (prefix is not None or len(prefixes) > 1):
        raise UsageError(f"The runs in {path!r} have the prefixes {sorted(prefixes)}. Choose one with --prefix.")
    folder = RunFolder(path, prefix or prefixes.pop())
    folder.scan()
    return folder


def collect_pieces(directory: str, dry_run: bool, force: bool) -> CleanupReport | None:
    """Clear the failed attempts in the folder of one sharded checkpoint. None for any other folder."""
    path = run_directory(directory)
    names = store_for(path).names(path) if store_for(path).is_folder(path) else []
    if prefixes_among(names) or not (INDEX_NAME in names or any(map(attempt_of, names))):
        return None
    cleared = clear_failed_attempts(path, 0 if force else ABANDONED_SECONDS, dry_run)
    return CleanupReport({}, [], _within(path, cleared), 0)


def _within(folder: str, paths: Iterable[str]) -> list[str]:
    return [path[len(folder) :].lstrip("/" + os.sep) for path in paths]


def collect_garbage(
    folder: RunFolder, adjust: Callable[[Policy], Policy], dry_run: bool, force: bool = False
) -> CleanupReport:
    """Apply the policy of the latest step, as `adjust` changes it. A dry run needs no lock.

    `force` says that no job writes the run, though the last one in its bucket did not close it.
    """
    try:
        if not dry_run:
            folder.acquire(take_over=force)
        kept = folder.reasons(policy := adjust(folder.saved_policy))
        surplus = [step for step in folder.files if step not in kept]
        freed = sum(folder.files[step].stored_bytes for step in surplus)
        left = leftovers(folder, folder.missing_steps(), idle=True)
        if due := folder.due_for_trimming(policy, surplus):
            _check_subtrees(folder, policy.trim_older_to or ())
        if surplus or due:
            _check_latest(folder, max(kept.keys() | folder.corrupt.keys()))
        if not dry_run:
            remove_leftovers(folder, left)
            folder.delete(surplus)
        outcomes = list(trim_steps(folder, policy, dry_run=dry_run, deleted=surplus))
        trimmed = {outcome.step: outcome.freed_bytes for outcome in outcomes if outcome.freed_bytes is not None}
        problems = [outcome.problem for outcome in outcomes if outcome.problem]
        freed += sum(trimmed.values())
        return CleanupReport(kept, surplus, _within(folder.names.directory, left), freed, sorted(trimmed), problems)
    finally:
        folder.release()


def _check_subtrees(folder: RunFolder, subtrees: tuple[str, ...]) -> None:
    with contextlib.closing(open_alone(folder.names.path(max(folder.files)))) as latest:
        check_subtrees(subtrees, [Found.within(latest.tree(), subtrees)], "The latest step", "Nothing was changed.")


def _check_latest(folder: RunFolder, step: int) -> None:
    """The steps about to go may be the only whole ones."""
    if step in folder.files and folder.files[step].trimmed_to:
        raise not_resumable(folder, step, {})
    try:
        read_step_with(read_through, folder, step, None)
    except CheckpointError as error:
        error.args = (f"Nothing was deleted, because the latest step does not load. {error}",)
        raise
