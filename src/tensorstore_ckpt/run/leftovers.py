"""What saves that failed, or were killed, have left in a run's folder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ..errors import CorruptError, UnsupportedError
from ..sharded.folder import ABANDONED_SECONDS, clear_failed_attempts, is_sharded
from ..storage import places
from ..storage.commit import remove_quietly
from ..storage.urls import Url
from .folder import RunFolder
from .names import listing_of


def leftovers(folder: RunFolder, idle: bool) -> list[str]:
    """Their paths. `idle` says that no earlier writer can still be committing, as a lock on a disk makes sure."""
    names, spared = folder.names, {None, *folder.vanished()}
    in_bucket, found = isinstance(names.directory, Url), []
    for name, listed in listing_of(names.directory).items():
        path = names.at(name)
        if places.is_link(path):
            continue
        if names.is_temporary(name):
            found.append(path)
        elif names.step_of(name) not in spared and listed is None and (in_bucket or places.is_folder(path)):
            # If such a writer is saving a step again, it is about to delete the old pieces in favour of these.
            age = ABANDONED_SECONDS if in_bucket and not idle and is_sharded(path) else 0
            with contextlib.suppress(CorruptError, UnsupportedError):  # With no index to go by, any piece may count.
                found += clear_failed_attempts(path, age, dry_run=True)
    return found


def remove_leftovers(folder: RunFolder, paths: Sequence[str]) -> None:
    if paths:
        folder.lock.check()  # After the listing, so that none of them can be a later writer's.
    for path in paths:
        places.remove(path) if isinstance(path, Url) else remove_quietly(path)
    for parent in {places.split(path)[0] for path in paths} - {folder.names.directory}:
        places.remove_folder(parent)
