"""`save_async`."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError, check_options
from ..forks import after_fork
from ..lossy.rules import RuleList
from ..reading.checkpoint import Checkpoint
from ..reading.locations import is_location
from ..storage import places
from .pending import PendingSave, SaveQueue
from .save import save
from .session import SaveReport, Session
from .snapshot import BufferPool
from .target import Target

_queue, _pool = SaveQueue(), BufferPool()


def new_session(
    path: Target,
    metadata: Mapping[Any, Any] | None,
    options: Mapping[str, Any],
    kind: Callable[..., Session] = Session,
) -> Session:
    """A session with the options of `save`, and its defaults."""
    defaults = save.__kwdefaults__ or {}
    check_options(options, defaults, "save")
    return kind(path, metadata, **{**defaults, **options})


def reusable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options for many saves. Bad ones are refused now, and not hours later."""
    reusable = dict(options)
    if "rules" in reusable:  # A file is read once, so that a later edit cannot change a running job.
        reusable["rules"] = RuleList(reusable["rules"]).rules
    new_session(io.BytesIO(), None, reusable).close()
    return reusable


@after_fork
def _forget_parent() -> None:
    global _queue, _pool
    _queue, _pool = SaveQueue(), BufferPool()


def save_async(state: Any, path: Target, metadata: Mapping[Any, Any] | None = None, **options: Any) -> PendingSave:
    """`save` in the background. It returns once the state is copied; later changes to it do not reach the file.

    It first waits for the previous `save_async`. If that failed unnoticed, it raises that error and saves nothing.
    """
    base = options.get("base")
    if not (base is None or is_location(base) or isinstance(base, Checkpoint)):
        raise UsageError("A base in memory could change during a background save. Pass its path, or use save.")
    _queue.settle()
    session, buffers = new_session(path, metadata, options), _pool.take()
    try:
        snapshot = buffers.capture(state, options.get("threads"), session.protect)
    except BaseException:
        session.close()
        raise

    def write() -> SaveReport:
        report = session.save(snapshot)
        _pool.give_back(buffers)
        session.warn(report)
        return report

    label = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "a file object"
    return _queue.start(write, label, session.path and places.real(session.path))
