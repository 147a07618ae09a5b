"""Whether a step may be written under its name. Nothing but the latest step is ever written over."""

from __future__ import annotations

import os

from ..errors import UsageError
from ..sharded.folder import clear_failed_attempts
from ..storage import places
from ..storage.urls import Url
from .folder import RunFolder
from .leftovers import remove_leftovers
from .step_files import step_version


def ensure_vacant(folder: RunFolder, step: int, sharded: bool) -> None:
    folder.lock.check()
    path = folder.names.path(step)
    if folder.latest is not None and step < folder.latest:
        raise UsageError(
            f"Cannot save step {step}: the run has reached step {folder.latest}. To go on, resume with load(). To go "
            "back and delete the later steps, call rewind() with the step to keep. To start over, use a new folder."
        )
    if places.is_link(path):
        raise UsageError(
            f"Cannot save step {step}: {path!r} is a link, and the save would replace what it leads to. "
            "Save a later step, or remove the link."
        )
    if step == folder.latest:
        if folder.files[step].sharded != sharded:
            raise UsageError(
                f"Cannot save step {step} again: it was saved {'without' if sharded else 'with'} a process group, "
                "and a file and a folder cannot replace each other safely. Save a later step."
            )
        return
    if step_version(path) is None and places.is_folder(path):
        if sharded:  # The save refuses other things than pieces.
            return
        remove_leftovers(folder, clear_failed_attempts(path, 0, dry_run=True))
    if places.exists(path) if isinstance(path, Url) else os.path.lexists(path):
        raise _occupied(step, path)


def check_vacant(folder: RunFolder, step: int) -> None:
    """Just before the commit. Writing takes long, and meanwhile another writer may have come."""
    path = folder.names.path(step)
    taken = step != folder.latest and step_version(path) is not None
    folder.lock.check()
    if taken:
        raise _occupied(step, path)


def _occupied(step: int, path: str) -> UsageError:
    return UsageError(
        f"Cannot save step {step}: {path!r} exists, and this manager does not know it as a step. Open the run "
        "again. If the step is still not among its steps, the file is no step of this run: move it away."
    )
