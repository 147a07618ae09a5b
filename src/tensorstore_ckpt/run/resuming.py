"""Finds the newest step that is whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import CheckpointError, CorruptError, ReplacedError, UnsupportedError, UsageError
from .folder import RunFolder
from .step_files import check_recognisable, is_damage, step_version
from .subtrees import listed

T = TypeVar("T")
# It takes the path of a step, and the run's outside base if the step has one.
StepReader = Callable[[str, Any], T]


def read_step_with(read: StepReader[T], folder: RunFolder, step: int, base: Any) -> T:
    if step in folder.corrupt:
        raise folder.corrupt[step].with_traceback(None)
    if step not in folder.files:
        raise folder.no_such_step(step)
    path = folder.names.path(step)
    try:
        return read(path, base if folder.files[step].outside_base else None)
    except UnsupportedError:
        check_recognisable(path)
        raise


def newest_whole(
    read: StepReader[T], folder: RunFolder, base: Any, readonly: bool = False
) -> tuple[list[T], dict[int, CheckpointError]]:
    """What `read` gave for the newest step that it could read, if any; and the damage in the newer ones.

    It changes nothing on the disk, so an error that is not damage leaves the run as it was. So does the error for
    a trimmed step, which is never taken.
    """
    damage: dict[int, CheckpointError] = {}
    while (step := max((folder.files.keys() | folder.corrupt.keys()) - damage.keys(), default=None)) is not None:
        if step in folder.files and folder.files[step].trimmed_to:
            raise not_resumable(folder, step, damage)
        try:
            return [read_step_with(read, folder, step, base)], damage
        except CheckpointError as error:
            path, file = folder.names.path(step), folder.files.get(step)
            if readonly and (isinstance(error, ReplacedError) or step_version(path) is None):
                folder.scan()  # The writer has moved on.
            elif is_damage(error, path, file is not None and file.outside_base):
                damage[step] = error
            else:
                raise
    return [], damage


def not_resumable(folder: RunFolder, step: int, damage: dict[int, CheckpointError]) -> CheckpointError:
    """Of a trimmed step. `damage` is what has led back to it."""
    steps = {number: file.trimmed_to for number, file in folder.files.items() if number not in damage}
    trimmed, others = [n for n, kept in steps.items() if kept], [n for n, kept in steps.items() if not kept]
    message = (
        f"Cannot resume {folder.names.directory!r} from step {step}: it was trimmed, and only its "
        f"{listed(steps[step])} is left. Nothing was changed. The last trimmed steps are {trimmed[-10:]}, and "
        + (f"the last untrimmed ones {others[-10:]}, of which a copy can start a new run. " if others else "")
        + ("" if others else "no untrimmed one loads. ")
        + f"To train on from these weights, load {folder.names.name(step)!r} by its path, and use a new folder."
    )
    causes = [f"Step {number} does not load. {error}" for number, error in damage.items()]
    return CorruptError(" ".join([message, *causes])) if damage else UsageError(message)


def set_aside_damaged(folder: RunFolder, damage: dict[int, CheckpointError]) -> list[str]:
    """Move the damaged steps out of the way, newest first, and return a warning for each."""
    if not damage:
        return []
    try:
        messages = [f"{folder.set_aside(step)} {damage[step]}" for step in sorted(damage, reverse=True)]
    finally:
        folder.scan()
    folder.history.roll_back(folder.latest)
    outcome = "No whole step is left." if folder.latest is None else f"The newest whole step is {folder.latest}."
    return [f"{message} {outcome}" for message in messages]
