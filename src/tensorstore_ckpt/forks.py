"""Forks. A child inherits its parent's objects, but not their threads, and must leave their files and locks alone."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from .errors import UsageError


class Process:
    """The process in which it was made."""

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid

    def check(self, refusal: str) -> None:
        if not self.is_current:
            raise UsageError(refusal)


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Decorates a function that each forked child runs first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


_unshared: weakref.WeakSet[Any] = weakref.WeakSet()
# It grows as each fork begins and ends.
_forks = [0]


def unshared_with_forks(create: Callable[[], list[Any]]) -> list[Any]:
    """Files that no forked child keeps open, so that their other ends learn when this process ends."""
    while True:
        before, files = _forks[0], create()
        _unshared.update(files)
        if _forks[0] == before:  # Otherwise another thread may have forked with them unlisted.
            return files


def _count_fork() -> None:
    _forks[0] += 1


@after_fork
def _close_unshared() -> None:
    for file in list(_unshared):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)
