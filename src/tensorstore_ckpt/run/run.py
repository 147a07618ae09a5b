"""What a manager decides about its folder. In a process group only the first rank's `Run` writes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import CheckpointError, MissingNameError, UsageError
from ..writing.options import SaveOptions
from .cleanup import leftovers, remove_leftovers
from .folder import RunFolder
from .history import StepRecord
from .resuming import StepReader, newest_whole, not_resumable, read_step_with, set_aside_damaged
from .retention import Best, Policy
from .step_writer import StepWriter, check_may_save


class Run:
    """It only reads the folder until `open`, and again after `close`. `check` always reads a step through."""

    def __init__(
        self, folder: RunFolder, keep: Mapping[str, Any], delta: bool, base: str | None, options: SaveOptions
    ) -> None:
        """`keep` has the fields of the policy that the caller gave. `base` is outside the run."""
        self.folder, self.base, self._keep = folder, base, keep
        self.writer = StepWriter(folder, Policy(keep_last=5).changed(keep), delta, options)
        self.writing = self._was_opened = self._resumed = self._needs_scan = False

    def open(self, check: StepReader[None]) -> None:
        folder = self.folder
        folder.store.make_folders(folder.names.directory)
        folder.acquire(take_over=True)
        self.writing = self._was_opened = True
        if folder.latest is not None:  # A default must not cost a run its milestones.
            self.writer.policy = folder.saved_policy.changed(self._keep)
        missing_steps = folder.missing_steps()
        remove_leftovers(folder, leftovers(folder, missing_steps, idle=False))
        names = folder.store.names(folder.names.directory) if missing_steps else []
        self.writer.warnings += [self._why_missing(step) for step in missing_steps if folder.names.name(step) in names]
        self.writer.warnings += set_aside_damaged(folder, newest_whole(check, folder, self.base)[1])
        self.writer.warnings += [f"Step {n} does not load. {error}" for n, error in folder.corrupt.items()]

    def _why_missing(self, step: int) -> str:
        """Of a step under whose name something lies all the same."""
        name = self.folder.names.name(step)
        if self.folder.store.is_folder(self.folder.names.path(step)):
            return f"Step {step} has lost its index, and does not load. To keep its pieces, move {name!r}."
        return f"Step {step} is no longer part of the run: {name!r} is now another file, or a link that leads nowhere."

    def close(self) -> None:
        self.writing = False
        self.folder.release()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A call that ends early, at any line, leaves the folder as a crash would. `recover` then reads it anew."""
        try:
            yield
        except BaseException:
            self._needs_scan = True
            raise

    def recover(self) -> bool:
        """Whether it had to. No save may be running."""
        if needed := self._needs_scan and self.writing:
            self.folder.renew_mutex()
            self.folder.scan()
            self._needs_scan = False
        return needed

    def refresh(self) -> None:
        if not self.writing:
            self.folder.scan()

    @property
    def steps(self) -> list[int]:
        return list(self.folder.files)

    @property
    def latest(self) -> int | None:
        return self.folder.latest

    @property
    def latest_epoch(self) -> int | None:
        return None if self.latest is None else self.folder.history.records[self.latest].epoch

    @property
    def ranking(self) -> Best | None:
        return self.writer.policy.keep_best or self.folder.saved_policy.keep_best

    @property
    def best(self) -> int | None:
        return next(iter(self.folder.best_metrics(self.ranking)), None)

    def records(self) -> list[StepRecord]:
        return self.folder.records(self.writer.policy if self._was_opened else self.folder.saved_policy)

    def record(self, step: int, metrics: dict[str, float], epoch: int | None) -> None:
        self._resume_before(step)
        event = {"step": step, "time": time.time(), "metrics": metrics}
        self.folder.record(event if epoch is None else event | {"epoch": epoch})

    def prepare_save(self, request: Mapping[str, Any], sharded: bool) -> dict[str, Any]:
        """The event of a save that may go ahead. `request` has its step, epoch, metrics and metadata."""
        step, metrics, folder = request["step"], request["metrics"], self.folder
        check_may_save(folder, step, sharded)
        self._resume_before(step)
        known, now = folder.history.records.get(step), time.time()
        if known and known.metrics.keys() & metrics.keys():
            folder.record({"step": step, "time": now, "metrics": metrics})
        return {**request, "time": now, "metrics": (known.metrics if known else {}) | metrics}

    def load(self, step: int | None, read: StepReader[None], check: StepReader[None] | None) -> None:
        """`read` a step, by default the newest whole one. With `check`, a step is damaged only if that fails too."""
        self.refresh()
        folder, caller_errors = self.folder, []

        def attempt(path: str, base: Any) -> None:
            try:
                read(path, base)
            except CheckpointError as error:
                if check is None or isinstance(error, UsageError | MissingNameError):
                    raise
                check(path, base)
                caller_errors.append(error)

        if step is not None:
            self._read_despite_trimming(step, read)
        else:
            found, damage = newest_whole(attempt, folder, self.base, readonly=not self.writing)
            if self.writing:
                self.writer.warnings += set_aside_damaged(folder, damage)
            else:
                self.writer.warnings += [f"Step {n} does not load, and is skipped. {why}" for n, why in damage.items()]
            if caller_errors:
                raise caller_errors[0]
            if not found:
                raise next(iter(damage.values()), None) or folder.no_such_step(None)
        if self.writing and not self._resumed and step in (None, folder.latest):
            folder.history.roll_back(folder.latest)
            self._resumed = True

    def _read_despite_trimming(self, step: int, read: StepReader[None]) -> None:
        """A follower starts again if the writer has trimmed the step, or its base, under its hands."""
        folder = self.folder

        def trimmed() -> int:
            chain = (step, folder.files[step].base) if step in folder.files else ()
            return sum(bool(folder.files[link].trimmed_to) for link in chain if link is not None)

        while True:
            before = trimmed()
            try:
                return read_step_with(read, folder, step, self.base)
            except CheckpointError as error:
                if self.writing or isinstance(error, UsageError):
                    raise
                folder.scan()
                if trimmed() <= before:
                    raise

    def rewind(self, step: int, check: StepReader[None]) -> None:
        folder = self.folder
        folder.scan()
        if step in folder.files and folder.files[step].trimmed_to:
            raise not_resumable(folder, step, {})
        read_step_with(check, folder, step, self.base)
        # If this is cut short, the next step drops the history of those that were deleted.
        resumed, self._resumed = self._resumed, False
        folder.delete([later for later in folder.files if later > step])
        folder.store.flush_folder(folder.names.directory)
        folder.scan()
        self.writer.warnings += set_aside_damaged(folder, {n: error for n, error in folder.corrupt.items() if n > step})
        folder.history.roll_back(step)
        self._resumed = resumed

    def _resume_before(self, step: int) -> None:
        """If the first new step of this writer is one that the history has passed, the run has gone back."""
        if self._resumed:
            return
        latest = self.folder.latest
        if latest is None or step > latest:
            if step <= max(self.folder.history.records, default=-1):
                self.folder.history.roll_back(latest)
            self._resumed = True
