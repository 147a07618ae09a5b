"""A manager's calls in a process group. The first rank decides, and tells the others what to read and what came of it.

The ranks talk only on the caller's thread and in the order of its calls, so they cannot get in the way of the
collectives of training. A background save therefore writes its pieces on a thread, but commits in a later call.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from ..errors import CheckpointError, UsageError
from ..forks import Process
from ..format.tree_json import decode_tree
from ..sharded.collective import load_sharded, load_whole
from ..sharded.group import Failure, Group
from ..sharded.options import checked_options
from ..sharded.rank_state import RankState
from ..state.snapshot import Buffers
from ..writing.catalog import SaveReport
from .resuming import StepReader
from .run import Run
from .sharded_save import ShardedSave
from .single_process import Call, RunStatus, SingleProcess
from .step_writer import StepPlan, check_may_commit
from .subtrees import Found, check_state

T = TypeVar("T")


class _ReadRequest(NamedTuple):
    """A step to read. It goes by its name, since a path may carry credentials."""

    only_check: bool
    name: str
    outside_base: bool


class _Outcome(NamedTuple):
    result: Any
    status: RunStatus | None
    warnings: list[Any]


class _PendingStep(NamedTuple):
    save: ShardedSave
    rank_state: RankState
    step: int
    base: int | None
    started: float
    # None unless it is in the background.
    stalled: float | None
    buffers: Buffers


class RankGroup(SingleProcess):
    def __init__(self, process_group: Any) -> None:
        super().__init__()
        self._group = Group(process_group)
        self.size, self._process = self._group.size, Process()
        self._pending: _PendingStep | None = None
        # Only the first rank has it.
        self._plan: StepPlan | None = None
        # Whether the first rank may be trimming. It holds the warnings back until all the ranks can get them.
        self._is_trimming = False
        self._trimming_warnings: list[str] = []

    def attach(self, run: Run) -> None:
        super().attach(run)
        checked_options(run.writer.options)

    def _exchange(self, name: str, local: Callable[[], T], combine: Callable[[list[T]], Any]) -> Any:
        def central(calls: list[tuple[str, T]]) -> list[Any]:
            _check_alike([call for call, _ in calls], "is in")
            return [combine([value for _, value in calls])] * self.size

        self._process.check("A forked process is no rank. Open the run there with readonly=True and no process group.")
        return self._group.exchange(lambda: (name, local()), central)

    def agree_on(self, name: str, arguments: Callable[[], Call]) -> Call:
        own: list[Call] = []

        def first_argument() -> Any:
            own.append(arguments())
            return own[0][0]

        self._exchange(name, first_argument, partial(_check_alike, verb=f"calls {name} with"))
        return own[0]

    def on_any_rank(self, name: str, condition: Callable[[], bool]) -> bool:
        return bool(self._exchange(name, condition, any))

    def on_first_rank(
        self, job: Callable[[], T], changes_steps: bool = True, read: StepReader[None] | None = None
    ) -> T:
        """`read` is what every rank does when the first asks for a step to be loaded."""
        run, error = self.run, None
        if self._group.rank == 0:
            try:
                changes_steps |= self._is_idle and run.recover()  # Here, where every rank gets its error.
                result: Any = job()
            except Exception as raised:
                result, error = Failure.of(raised), raised
            status = self._status_now() if changes_steps or error else None
            outcome = self._group.announce(_Outcome(result, status, run.writer.warnings))
        else:
            while isinstance(outcome := self._group.announce(None), _ReadRequest):
                with contextlib.suppress(CheckpointError):  # The first rank has it too, and decides what it means.
                    self._read_as_asked(outcome, read)
            run.writer.warnings = outcome.warnings
        self.status = outcome.status or self.status
        if isinstance(outcome.result, Failure):
            if isinstance(error, CheckpointError):
                raise error
            raise outcome.result.error() from error
        value: T = outcome.result
        return value

    @property
    def _is_idle(self) -> bool:
        return self._pending is None and not self._queue.is_saving

    def _status_now(self) -> RunStatus:
        run = self.run
        return RunStatus(run.steps, run.latest, run.latest_epoch, run.ranking, run.best)

    def _ask(self, read: StepReader[None] | None, path: str, base: Any) -> list[Failure | None]:
        request = _ReadRequest(read is None, self.run.folder.store.split(path)[1], base is not None)
        return self._read_as_asked(self._group.announce(request), read)

    def _read_as_asked(self, request: _ReadRequest, read: StepReader[None] | None) -> list[Failure | None]:
        """Of a check, what each rank found in its subset."""
        path, base = self.run.folder.names.at(request.name), self.run.base if request.outside_base else None
        if not request.only_check:
            assert read is not None
            read(path, base)
            return []

        def check_subset() -> list[Failure]:
            try:
                self._read_through(path, base, self._subset_of(self._group.rank))
            except CheckpointError as error:
                return [Failure.of(error)]
            return []

        return [found[0] if found else None for found in self._group.from_all(check_subset)]

    def _subset_of(self, rank: int) -> slice:
        return slice(rank, None, self.size)

    def check(self, path: str, base: Any) -> None:
        for rank, failure in enumerate(self._ask(None, path, base)):
            if failure is not None:
                # One rank with a bad mount must not have whole steps set aside.
                self._read_through(path, base, self._subset_of(rank))
                raise CheckpointError(
                    f"Rank {rank} could not read {path!r}, though the first rank can. Give every rank the same "
                    f"folder, on storage that they all share. {failure.message}"
                )

    def update_status(self, details: bool) -> None:
        if details:
            self.run.refresh()

    def load(self, step: int | None, into: Any, options: Mapping[str, Any]) -> Any:
        states: list[Any] = []

        def read(path: str, base: Any) -> None:
            given, group = self._reading_options(base, options), self._group
            states[:] = [load_whole(path, group, **given) if into is None else load_sharded(into, path, group, **given)]

        def ask(path: str, base: Any) -> None:
            self._ask(read, path, base)

        self.on_first_rank(lambda: self.run.load(step, ask, self.check), read=read)
        return states[0]

    def save(self, state: Any, request: Mapping[str, Any], started: float, background: bool) -> SaveReport | None:
        buffers = self._pool.take() if background else Buffers()

        def stage() -> tuple[None, RankState]:
            rank_state = RankState(state)
            if background:
                rank_state.stage(partial(buffers.capture, threads=self._threads))
            return None, rank_state

        def begin() -> tuple[int | None, tuple[str, ...] | None]:
            self._plan = self.run.writer.begin(self.run.prepare_save(request, sharded=True), self.check)
            return self._plan.base, self.run.writer.policy.trim_older_to

        rank_state, step = self.agree_on("save", stage)[1], request["step"]
        base, subtrees = self.on_first_rank(begin, changes_steps=False)
        if subtrees:
            outline = rank_state.summary.outline
            tree = decode_tree(msgspec.Raw(outline.tree), len(outline.description), "the state")
            self._exchange("save", lambda: Found.within(tree, subtrees), partial(check_state, subtrees))
        pending = _PendingStep(
            self._start(rank_state, step, base, background), rank_state, step, base, started, None, buffers
        )
        if not background:
            return self._commit(pending)
        self._pending = pending._replace(stalled=time.perf_counter() - started)
        return None

    def _start(self, rank_state: RankState, step: int, base: int | None, background: bool) -> ShardedSave:
        names = self.run.folder.names
        options = self.run.writer.options_against(base)
        metadata = self._plan and self.run.writer.metadata_of(self._plan)
        return ShardedSave(self._group, rank_state, names.path(step), metadata, options, background)

    def wait_alone(self) -> bool:
        return self.size == 1 and self._pending is None and super().wait_alone()

    def complete_save(self, block: bool) -> None:
        if self._pending is not None:
            self._complete(self._pending, block)
        if self._process.is_current:
            self._queue.settle(block)  # The first rank's trimming.
            if block and self._is_trimming:
                self._end_trimming()

    def _end_trimming(self) -> None:
        """Once the first rank has waited for it. The others wait here, or they would read a step that is replaced."""
        self._is_trimming = False
        self.run.writer.warnings += self._trimming_warnings
        self._trimming_warnings.clear()
        self.on_first_rank(lambda: None, changes_steps=False)

    def _complete(self, pending: _PendingStep, block: bool) -> None:
        resumed = time.perf_counter()
        busy = self.on_any_rank("a call that waits" if block else "should_save or record", pending.save.is_writing)
        if block or not busy:
            pending.save.wait()  # Ctrl-C leaves it in flight.
            self._pending = None
            try:
                with self.run.changing():
                    self._commit(pending, resumed)
            except CheckpointError as error:
                error.add_note(f"This is the error of the background save of step {pending.step}.")
                raise
            finally:
                self._pool.give_back(pending.buffers)

    def _commit(self, pending: _PendingStep, resumed: float | None = None) -> SaveReport:
        writer = self.run.writer

        def plan() -> StepPlan:
            assert self._plan is not None
            return self._plan

        def commit(save: ShardedSave) -> SaveReport:
            return save.commit(partial(check_may_commit, self.run.folder, pending.step))

        def retry_in_full(error: CheckpointError) -> bool:
            with contextlib.suppress(CheckpointError):
                self.run.folder.scan()  # The step may be there all the same, and need its base.
            self._plan = writer.without_base(plan(), error)
            return self._plan is not None

        def finish() -> bool:
            stalled = None if resumed is None else (pending.stalled or 0) + time.perf_counter() - resumed
            writer.add_warnings(plan(), save.warnings, save.base_warnings)
            writer.finish(plan(), report, pending.started, stalled, sharded=True)
            return self._start_trimming(report, self._trimming_warnings)

        save = pending.save
        try:
            report = commit(save)
        except CheckpointError as error:
            if self._group.is_lost or not self.on_first_rank(partial(retry_in_full, error)):
                raise
            save = self._start(pending.rank_state, pending.step, None, background=False)
            report = commit(save)
        self._is_trimming = self.on_first_rank(finish)
        return replace(report, seconds=time.perf_counter() - pending.started)

    def finish(self, ranks_in_sync: bool) -> None:
        if not self._process.is_current:
            return
        if self._pending is not None and ranks_in_sync and not self._group.is_lost:
            self.complete_save(block=True)
        elif self._pending is not None:
            self._pending.save.abandon()
            self._pending = None
        self._queue.settle()
        if self._is_trimming and ranks_in_sync:
            # Nothing is lost if a rank has gone, or if the group was destroyed first, for which torch has a ValueError.
            with contextlib.suppress(CheckpointError, ValueError):
                self._end_trimming()
        self._is_trimming = False

    @property
    def is_saving(self) -> bool:
        return self._queue.is_saving or (self._pending is not None and self._pending.save.is_writing())

    def release(self) -> None:
        self._pending = None
        super().release()


def _check_alike(values: list[Any], verb: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise UsageError(
                f"Rank 0 {verb} {values[0]}, but rank {rank} {verb} {value}. "
                "Every rank must make the same calls of the manager, in the same order."
            )
