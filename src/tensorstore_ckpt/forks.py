"""Forks. A child inherits its parent's objects, but not their threads, and must leave their files and locks alone."""

from __future__ import annotations

import os
from collections.abc import Callable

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
