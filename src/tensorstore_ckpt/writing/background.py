"""The work of a background save: in the writer process where that can take it, and else on the save's own thread."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..arrays.allocation import SharedMemory
from ..parallel import in_background
from ..state.live import LiveSource
from .catalog import SaveReport
from .session import SaveWarnings, Session
from .writer_process import Declined, Trainer, WriterProcess

T = TypeVar("T")

_writers: weakref.WeakKeyDictionary[SharedMemory, WriterProcess] = weakref.WeakKeyDictionary()


def save_in_writer(session: Session, state: Any) -> SaveReport:
    """`session.save(state)`, for a state that may be a snapshot."""
    if session.path is not None and session.folder is None and (memory := _memory_of(state)):
        job = partial(_save, session.copy_for_writer(), state, session.progress.is_shown)
        try:
            outcome = _run(memory, job, {"progress": session.progress.move_to, "last_check": session.last_check})
        except BaseException:
            session.close()  # Removes the temporary file of a writer that was killed.
            raise
        if outcome:
            session.close()
            report, session.warnings = outcome[0]
            return replace(report, seconds=session.seconds)
    return session.save(state)


def call_in_writer(snapshot: LiveSource, function: Callable[..., None], *arguments: object) -> None:
    memory = _memory_of(snapshot)
    if not (memory and _run(memory, partial(_call, function, arguments), {})):
        function(*arguments)


def commit_in_writer(snapshot: object, job: Callable[[Callable[[], None]], T], last_check: Callable[[], None]) -> T:
    """`job(last_check)`, in the writer of `snapshot` if that is one."""
    memory = _memory_of(snapshot)
    outcome = _run(memory, partial(_commit, job), {"last_check": last_check}) if memory else []
    return outcome[0] if outcome else job(last_check)


def _memory_of(state: Any) -> SharedMemory | None:
    return state.shared_memory if isinstance(state, LiveSource) and in_background() else None


def _run(memory: SharedMemory, job: Callable[[Trainer], T], callbacks: dict[str, Callable[..., object]]) -> list[T]:
    """The job's result, or nothing if the writer declines it."""
    with contextlib.suppress(Declined):
        if memory not in _writers or not _writers[memory].is_alive:
            _writers[memory] = WriterProcess(memory)
        return [_writers[memory].run(job, memory, callbacks)]
    return []


def _save(
    new_session: Callable[..., Session], snapshot: LiveSource, shows_progress: bool, trainer: Trainer
) -> tuple[SaveReport, SaveWarnings]:
    trainer.wants_progress = shows_progress
    session = new_session(trainer.progress, trainer.last_check)
    return session.save(snapshot), session.warnings


def _commit(job: Callable[[Callable[[], None]], T], trainer: Trainer) -> T:
    return job(trainer.last_check)


def _call(function: Callable[..., None], arguments: tuple[object, ...], trainer: Trainer) -> None:
    function(*arguments)
