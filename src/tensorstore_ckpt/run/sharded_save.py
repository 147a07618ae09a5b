"""A sharded save in two halves, between which training may go on."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..forks import Process
from ..sharded.collective import SaveSteps
from ..sharded.group import Group
from ..sharded.rank_state import RankState
from ..writing.catalog import SaveReport
from ..writing.options import SaveOptions
from ..writing.pending import SaveQueue


class ShardedSave:
    """Every rank makes it together, and later commits it together. Only the first rank gets the warnings."""

    def __init__(
        self,
        group: Group,
        rank_state: RankState,
        path: str,
        metadata: Mapping[Any, Any] | None,
        options: SaveOptions,
        background: bool,
    ) -> None:
        self._group, self._steps = group, SaveSteps(rank_state, path, metadata, options)
        self.warnings: list[str] = []
        self.base_warnings: list[str] = []
        write: Any = partial(self._steps.write, group.exchange(self._steps.summary, self._steps.plan))
        self._queue = SaveQueue()
        self._written = self._queue.start(write, repr(path)).result if background else write
        self._warn_if_dropped = weakref.finalize(self, _warn_uncommitted, str(path), Process())
        if not background:
            self._warn_if_dropped.detach()

    def is_writing(self) -> bool:
        return self._queue.is_saving

    def wait(self) -> None:
        self._queue.wait()

    def commit(self, last_check: Callable[[], None]) -> SaveReport:
        """The first rank runs `last_check` just before the index is written."""

        def publish(reports: Sequence[SaveReport | None]) -> list[SaveReport]:
            attempt = self._steps.attempt
            report = attempt.commit(reports, last_check)
            self.warnings, self.base_warnings = attempt.warnings, attempt.base_warnings
            return [report] * self._group.size

        self._warn_if_dropped.detach()
        return self._group.exchange(self._written, publish, self._steps.give_up)

    def abandon(self) -> None:
        """The pieces stay until the run is next opened."""
        self.wait()
        self._warn_if_dropped()


def _warn_uncommitted(path: str, process: Process) -> None:
    if process.is_current:
        print(
            f"tensorstore_ckpt: the background save of {path!r} was NOT committed. "
            "For that, every rank must reach wait(), close() or the end of `with`.",
            file=sys.stderr,
        )
