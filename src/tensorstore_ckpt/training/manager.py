"""`CheckpointManager`: the checkpoints of one training run."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

from ..errors import CheckpointError, CheckpointWarning, UsageError, storage_errors
from ..reading.load import load
from ..reading.locations import local_path
from ..storage import system
from ..storage.commit import make_folders
from ..writing.session import SaveReport
from .arguments import checked_base, checked_metadata, checked_metrics, whole_number
from .background import Lane, PendingSave
from .folder import RunFolder
from .history import StepRecord
from .lock import WriterLock
from .resuming import newest_whole, read_step_with, set_aside
from .retention import Best, Policy
from .schedule import Preemption, Schedule
from .statistics import RunStatistics, statistics_of
from .step_files import read_through
from .step_writer import StepWriter


class CheckpointManager:
    """Saves the steps of a run into a folder, deletes those that are no longer wanted, and resumes.

    `every` is a number of steps, a `timedelta`, or text such as "2 epochs" or "15 minutes". `keep_last=None` keeps
    every step. A `keep_` argument that is left out is as the run last had it; a new run keeps its last 5 steps.
    `metadata` goes into each step, and `options` are those of `save`. Opening for writing locks the folder and reads
    the latest step through, so that `latest_step` is one that loads. Use it from one thread at a time.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | EllipsisType | None = ...,
        keep_every: int | EllipsisType | None = ...,
        keep_best: Best | EllipsisType | None = ...,
        every: int | str | timedelta | None = None,
        delta: bool = False,
        background: bool = False,
        readonly: bool = False,
        prefix: str = "step",
        handle_sigterm: bool = False,
        metadata: Mapping[Any, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise UsageError(f"directory must be a path, not a {type(directory).__name__}.")
        directory = os.path.realpath(local_path(directory, "Keep the run in a local or mounted folder."))
        self._folder = RunFolder(directory, prefix)
        keep = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        given: dict[str, Any] = {name: value for name, value in keep.items() if value is not ...}
        self._policy = replace(Policy(keep_last=5), **given)
        self._schedule = Schedule(every)
        self._metadata = checked_metadata(metadata)
        self._base = checked_base(options.pop("base", None), delta, self._folder.names)
        self._read_through = partial(read_through, threads=options.get("threads"))
        self._threads = options.get("threads")
        if options.get("container") not in (None, "file"):
            raise UsageError("A step is always one file. Leave container= out, and `convert` a step to get another.")
        self._writer = StepWriter(
            self._folder, self._policy, delta, options | {"base": None if readonly else self._base}
        )
        self._lane, self._background = Lane(), background
        self._lock: WriterLock | None = None
        self._preemption: Preemption | None = None
        self._epoch: int | None = None
        self._closed = self._should_stop = self._resumed = False
        if readonly:
            return
        try:
            with storage_errors(f"create {directory!r}"):
                make_folders(directory)
            self._lock = WriterLock(directory)
            self._folder.scan()
            if self._folder.latest is not None:  # A default must not cost a run its milestones.
                self._policy = self._writer.policy = replace(self._folder.saved_policy, **given)
            self._folder.tidy()
            self._set_aside(newest_whole(self._read_through, self._folder, self._base)[1])
            self._writer.warnings += [f"Step {n} does not load. {error}" for n, error in self._folder.broken.items()]
            self._restart_schedule()
            self._preemption = Preemption() if handle_sigterm else None
            self._warn(stacklevel=3)
        except BaseException:
            self._release()
            raise

    @property
    def steps(self) -> list[int]:
        """The steps on the disk, in rising order. Like `latest_step` and `best_step`, it waits for a running save."""
        self._enter()
        return list(self._folder.files)

    @property
    def latest_step(self) -> int | None:
        self._enter()
        return self._folder.latest

    @property
    def best_step(self) -> int | None:
        """None while no step on the disk has the metric of `keep_best`."""
        self._enter()
        best = self._policy.keep_best or self._folder.saved_policy.keep_best
        if best is None and self._folder.files:
            raise UsageError("This run ranks no steps. Pass keep_best=tensorstore_ckpt.Best('loss', 'min').")
        return next(iter(self._folder.best(best)), None)

    @property
    def history(self) -> list[StepRecord]:
        """Every step that was saved or recorded, deleted ones included, in rising order."""
        self._enter(block=False)
        return self._folder.records(self._policy if self._lock else self._folder.saved_policy)

    @property
    def statistics(self) -> RunStatistics:
        self._enter(block=False)
        return statistics_of(self._folder, self._schedule.upcoming() if self._lock else (None, None, None))

    @property
    def should_stop(self) -> bool:
        """With `handle_sigterm`: whether the signal has come, and a step has since been saved to the disk."""
        return self._should_stop

    def path(self, step: int) -> Path:
        """Where the file of a step is, or would be."""
        return Path(self._folder.names.path(whole_number(step, "step", 0)))

    def should_save(self, step: int, epoch: int | None = None) -> bool:
        """Whether `every`, or a SIGTERM, asks for a save now. With no `every`, each new step does."""
        self._enter(block=False, writing=True)
        self._epoch = None if epoch is None else whole_number(epoch, "epoch", 0)
        return self._schedule.is_due(whole_number(step, "step", 0), self._epoch) or self._preempted()

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        *,
        epoch: int | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> SaveReport | None:
        """Save a step, whatever the schedule says. The latest step may be saved again; a lower one is refused.

        In the background it returns None, once the state is copied.
        """
        started, preempted = time.perf_counter(), self._preempted()
        step, numbers = whole_number(step, "step", 0), checked_metrics(metrics)
        epoch = self._epoch if epoch is None else whole_number(epoch, "epoch", 0)
        metadata = self._metadata | checked_metadata(metadata)
        self._enter(writing=True)
        self._make_room(step)
        known = self._folder.history.records.get(step)
        event = {"step": step, "time": time.time(), "epoch": epoch, "metadata": metadata}
        event["metrics"] = (known.metrics if known else {}) | numbers
        if known and known.metrics.keys() & numbers.keys():
            self._folder.record({"step": step, "time": event["time"], "metrics": numbers})
        report = None
        if self._background and not preempted:
            snapshot = self._lane.buffers.capture(state, self._threads)
            stalled = time.perf_counter() - started
            # It refers to `self`, so that the lock outlives the save even if the caller drops the manager.
            self._lane.pending = PendingSave(
                lambda: self._writer.write(snapshot, event, started, stalled), f"step {step}"
            )
        else:
            report = self._writer.write(state, event, started, None)
            self._should_stop |= preempted
        self._schedule.restart(step, epoch)
        self._warn(stacklevel=3)
        return report

    def record(self, step: int, metrics: Mapping[str, Any], *, epoch: int | None = None) -> None:
        """Add metrics to the history, with no save. Those of a saved step count for `keep_best`."""
        event = {"step": whole_number(step, "step", 0), "time": time.time(), "metrics": checked_metrics(metrics)}
        self._enter(block=False, writing=True)
        self._resume_before(step)
        self._folder.record(event if epoch is None else event | {"epoch": whole_number(epoch, "epoch", 0)})

    def load(self, step: int | None = None, **options: Any) -> Any:
        """The state of a step, by default of the newest that is whole. `options` are those of `load`."""
        self._enter()

        mistakes: list[CheckpointError] = []

        def read(path: str, base: Any) -> Any:
            try:
                return load(path, **{"base": base} | options)
            except CheckpointError as error:
                if not options or step is not None:
                    raise
                self._read_through(path, base)  # Only if this fails too is the step to blame, and not an option.
                mistakes.append(error)
                return None

        writing = self._lock is not None and not self._closed
        if step is not None:
            states = [read_step_with(read, self._folder, whole_number(step, "step", 0), self._base)]
        elif "base" in options:  # A wrong one would look like damage.
            raise UsageError("To load against another base, name the step too, or pass base= to the manager.")
        else:
            states, damage = newest_whole(read, self._folder, self._base, follower=not writing)
            if writing:
                self._set_aside(damage)
            else:
                self._writer.warnings += [f"Step {n} does not load, and is skipped. {why}" for n, why in damage.items()]
            self._warn(stacklevel=3)
            if mistakes:
                raise mistakes[0]
            if not states:
                raise next(iter(damage.values()), None) or self._folder.missing(None)
        if writing and not self._resumed and step in (None, self._folder.latest):
            self._folder.history.roll_back(self._folder.latest)
            self._resumed = True
        return states[0]

    def rewind(self, step: int) -> None:
        """Delete every step after this one, and their history. It deletes nothing unless `step` loads."""
        self._enter(writing=True)
        step, folder = whole_number(step, "step", 0), self._folder
        folder.scan()
        read_step_with(self._read_through, folder, step, self._base)
        try:
            folder.delete([later for later in folder.files if later > step])
            with storage_errors(f"write in {folder.names.directory!r}"):
                system.flush_path(folder.names.directory)
        finally:
            folder.scan()
        self._set_aside({later: error for later, error in folder.broken.items() if later > step})
        folder.history.roll_back(step)
        self._restart_schedule()
        self._warn(stacklevel=3)

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        self._enter()

    def close(self) -> None:
        """Wait, then release the folder. The manager can still be read from, like a follower."""
        if self._closed:
            return
        try:
            if self._lock is not None and self._lock.is_ours:
                self.wait()
        finally:
            # After Ctrl-C the save may still run, and the folder is not free until it ends.
            if self._lane.pending is None:
                self._release()

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else "writing" if self._lock else "readonly"
        return f"<CheckpointManager {self._folder.names.directory!r}, {state}>"

    def _release(self) -> None:
        self._closed, self._lane = True, Lane()
        if self._lock is not None:
            self._lock.release()
        if self._preemption is not None:
            self._preemption.close()

    def _enter(self, block: bool = True, writing: bool = False) -> None:
        """Every call starts here, so that no error of a background save goes unseen."""
        if self._lock is not None and not self._closed:
            self._lock.check_process()
            self._lane.settle(block)
            self._warn(stacklevel=4)
        elif writing:
            remedy = "is closed. Open it again" if self._closed else "is readonly. Open it without readonly=True"
            raise UsageError(f"The run {self._folder.names.directory!r} {remedy} to write.")
        else:
            self._folder.scan()

    def _warn(self, stacklevel: int) -> None:
        while self._writer.warnings:
            warning = self._writer.warnings.pop(0)
            if isinstance(warning, str):
                warnings.warn(warning, CheckpointWarning, stacklevel=stacklevel)
            else:
                warning()

    def _preempted(self) -> bool:
        return self._preemption is not None and self._preemption.signalled and not self._should_stop

    def _set_aside(self, damage: dict[int, Any]) -> None:
        self._writer.warnings += set_aside(self._folder, damage)
        if damage:
            self._restart_schedule()

    def _restart_schedule(self) -> None:
        latest = self._folder.latest
        self._schedule.restart(latest, None if latest is None else self._folder.history.records[latest].epoch)

    def _resume_before(self, step: int) -> None:
        """If the first new step of this writer is one that the history has passed, the run has gone back."""
        if self._resumed:
            return
        latest = self._folder.latest
        if latest is None or step > latest:
            if step <= max(self._folder.history.records, default=-1):
                self._folder.history.roll_back(latest)
            self._resumed = True

    def _make_room(self, step: int) -> None:
        latest, path = self._folder.latest, self._folder.names.path(step)
        if latest is not None and step < latest:
            raise UsageError(
                f"Cannot save step {step}: the run has reached step {latest}. To go on, resume with load(). To go back "
                "and delete the later steps, call rewind() with the step to keep. To start over, use a new folder."
            )
        if step != latest and os.path.lexists(path):
            raise UsageError(f"Cannot save step {step}: {path!r} exists and is no step of this run. Move it away.")
        self._resume_before(step)
