"""The `progress=` argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from .errors import UsageError
from .parallel import check_cancelled

ProgressArgument: TypeAlias = Callable[[int, int | None], object] | bool | None


class Progress:
    """Counts raw bytes, for a callback `(done, total)` or for a bar on standard error."""

    def __init__(self, argument: ProgressArgument, verb: str, total: int | None = None) -> None:
        if not (argument is None or isinstance(argument, bool) or callable(argument)):
            raise UsageError(f"progress must be True or a function of (done, total), not {argument!r}.")
        self._argument = argument
        self._verb = verb
        self._done = 0
        self.total = total
        self._bar: Any = None

    @property
    def is_shown(self) -> bool:
        return bool(self._argument) or callable(self._argument)

    def move_to(self, done: int, total: int | None) -> None:
        self.total = total
        self.advance(done - self._done)

    def advance(self, nbytes: int) -> None:
        check_cancelled()
        self._done += nbytes
        if callable(self._argument):
            self._argument(self._done, self.total)
        elif self._argument:
            if self._bar is None:
                self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_bar(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            self._verb,
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task(self._verb, total=self.total)
        self._bar.start()
