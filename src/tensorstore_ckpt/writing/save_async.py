"""`save_async`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from ..forks import after_fork
from ..reading.checkpoint import Checkpoint
from ..reading.detection import is_location
from ..state.live import LiveSource
from ..state.snapshot import BufferPool
from ..storage import addresses
from .background import save_in_writer
from .catalog import SaveReport
from .options import SaveOptions
from .pending import PendingSave, SaveQueue
from .session import Session
from .target import Target

_queue, _pool = SaveQueue(), BufferPool()


@after_fork
def _forget_parent() -> None:
    global _queue, _pool
    _queue, _pool = SaveQueue(), BufferPool()


def save_async(state: Any, path: Target, metadata: Mapping[Any, Any] | None = None, **options: Any) -> PendingSave:
    """`save` in the background. It returns once the state is copied; later changes to it do not reach the file.

    It first waits for the previous `save_async`. If that failed unnoticed, it raises that error and saves nothing.
    """
    checked = SaveOptions.of(options, "save")
    base = checked.base
    if not (base is None or is_location(base) or isinstance(base, Checkpoint)):
        raise UsageError("A base in memory could change during a background save. Pass its path, or use save.")
    _queue.settle()
    session, buffers = Session(path, metadata, checked), _pool.take()
    try:
        source = LiveSource(state)
        session.protect(source)
        snapshot = buffers.capture(source, checked.threads)
    except BaseException:
        session.close()
        raise

    def write() -> SaveReport:
        try:
            report = save_in_writer(session, snapshot)
        finally:
            _pool.give_back(buffers)
        session.warn()
        return report

    label = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "a file object"
    return _queue.start(write, label, session.path and addresses.real(session.path))
