"""Writes one step: picks its base, commits it, and only then deletes what it makes surplus."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import CheckpointError, UsageError
from ..format.manifest import STEP_KEY
from ..sharded.folder import clear_failed_attempts
from ..writing.background import save_in_writer
from ..writing.catalog import SaveReport
from ..writing.options import SaveOptions
from ..writing.session import Session, for_many_saves
from .cleanup import remove_leftovers
from .folder import RunFolder
from .resuming import StepReader, read_step_with
from .retention import Policy
from .step_files import StepFile, is_damage, recorded_metadata, step_record, step_version, version_of_all
from .trimming import trim_steps

# A delta above this fraction of its base's size is not worth keeping the base for.
_LARGEST_DELTA = 0.5
# If even the first delta of a base is larger, this many steps are saved in full before the next try.
_FULL_SAVES_BEFORE_RETRY = 8
# A save reads no unchanged chunk of its base, so the base is read through after this many deltas.
_DELTAS_PER_CHECK = 10


class StepPlan(NamedTuple):
    """A step that is about to be written."""

    event: dict[str, Any]
    base: int | None
    best_metrics: dict[int, dict[str, float]]
    # The latest step before it was.
    previous: int | None


class StepWriter:
    """A delta is always against a full step, so a kept step needs at most one other file."""

    def __init__(self, folder: RunFolder, policy: Policy, delta: bool, options: SaveOptions) -> None:
        self.options = for_many_saves(options)
        # Messages, and calls that warn, for the caller's thread.
        self.warnings: list[str | Callable[[], None]] = []
        self._folder, self.policy, self._delta = folder, policy, delta
        self._full_saves_due = 0
        self._checked: object = None
        self._deltas_since_check = 0
        self._first_save = True
        self._metric_seen = False
        self._untrimmable: set[int] = set()

    def write(
        self, state: Any, event: dict[str, Any], check: StepReader[None], started: float, stalled: float | None
    ) -> SaveReport:
        """All of the save of a single file. `stalled` is None if the caller waits for all of it."""
        plan = self.begin(event, check)
        try:
            report = self._commit(state, plan)
        except CheckpointError as error:
            if (full := self.without_base(plan, error)) is None:
                raise
            plan, report = full, self._commit(state, full)
        self.finish(plan, report, started, stalled, sharded=False)
        return report

    def begin(self, event: dict[str, Any], check: StepReader[None]) -> StepPlan:
        best_metrics = self._folder.best_metrics(self.policy.keep_best)
        plan = StepPlan(event, self._choose_base(event["step"]), best_metrics, self._folder.latest)
        try:
            if plan.base is not None:
                self._check(plan.base, check)
        except CheckpointError as error:
            if (full := self.without_base(plan, error)) is None:
                raise
            return full
        return plan

    def without_base(self, plan: StepPlan, error: CheckpointError) -> StepPlan | None:
        """What to write instead, if the error shows that the base is lost."""
        step, base = plan.event["step"], plan.base
        if base is None or not is_damage(error, self._folder.names.path(base), outside_base=False):
            return None
        self.warnings.append(f"Step {step} is saved in full, because its base, step {base}, does not load. {error}")
        return plan._replace(base=None)

    def options_against(self, base: int | None) -> SaveOptions:
        return self.options if base is None else replace(self.options, base=self._folder.names.path(base))

    def metadata_of(self, plan: StepPlan) -> dict[Any, Any]:
        return {**plan.event["metadata"], STEP_KEY: step_record(plan.event, plan.base, self.policy, plan.best_metrics)}

    def add_warnings(self, plan: StepPlan, messages: list[str], about_base: list[str]) -> None:
        """Of a sharded save. A base that we chose ourselves is not the caller's mistake."""
        self.warnings += messages + (about_base if plan.base is None and self._first_save else [])

    def finish(self, plan: StepPlan, report: SaveReport, started: float, stalled: float | None, sharded: bool) -> None:
        """Take note of the step that was committed, and delete what it makes surplus."""
        step, base, folder = plan.event["step"], plan.base, self._folder
        self._first_save = False
        self._untrimmable.discard(step)  # After a rewind, it is another step.
        is_delta = report.same_bytes + report.residual_bytes > 0
        sizes = {"id": report.id, "raw_bytes": report.raw_bytes, "stored_bytes": report.stored_bytes}
        event = plan.event | sizes | {"base": base if is_delta else None}
        event["metadata"] = recorded_metadata(plan.event["metadata"])
        seconds = time.perf_counter() - started
        folder.add(
            StepFile(event, self.policy, plan.best_metrics, is_delta and base is None, sharded),
            {"seconds": seconds, "stalled_seconds": seconds if stalled is None else stalled},
        )
        if base is not None and base == plan.previous and not self._is_small_enough(step, base):
            self._full_saves_due = _FULL_SAVES_BEFORE_RETRY
        surplus = folder.surplus(self.policy)
        if surplus:
            self._warn_of_absent_metric()
        folder.delete(surplus)

    def trim(self, snapshot: object = None) -> list[str]:
        """After a save, and off the caller's thread. That save has succeeded, so a failure only gives a warning."""
        if not self.policy.trim_older_to:
            return []
        problems = []
        try:
            for outcome in trim_steps(self._folder, self.policy, self._untrimmable, snapshot=snapshot):
                if outcome.freed_bytes is None:
                    self._untrimmable.add(outcome.step)
                if outcome.problem:
                    problems.append(outcome.problem)
        except CheckpointError as error:
            problems.append(f"Trimming stopped, and is tried again after the next save. No step is lost. {error}")
        return problems

    def _commit(self, state: Any, plan: StepPlan) -> SaveReport:
        step, options = plan.event["step"], self.options_against(plan.base)
        session = Session(
            self._folder.names.path(step),
            self.metadata_of(plan),
            options,
            partial(check_may_commit, self._folder, step),
        )
        try:
            report = save_in_writer(session, state)
        except Exception:
            with contextlib.suppress(CheckpointError):
                self._folder.scan()  # The file may be there all the same, and need its base.
            raise
        self.warnings.append(partial(session.warn, about_base=plan.base is None and self._first_save))
        return report

    def _choose_base(self, step: int) -> int | None:
        latest, files = self._folder.latest, self._folder.files
        if not self._delta or latest is None or files[latest].outside_base:
            return None
        if self._full_saves_due:
            self._full_saves_due -= 1
            return None
        base = files[latest].base
        if self._folder.store.is_link(self._folder.names.path(latest if base is None else base)):
            return None  # Another run may delete it.
        if base is None:
            return None if latest == step else latest
        return base if self._is_small_enough(latest, base) else None

    def _is_small_enough(self, step: int, base: int) -> bool:
        return self._folder.files[step].stored_bytes <= _LARGEST_DELTA * self._folder.files[base].stored_bytes

    def _check(self, base: int, check: StepReader[None]) -> None:
        version = (base, version_of_all(self._folder.names.path(base), self._folder.files[base].sharded))
        if version != self._checked or self._deltas_since_check >= _DELTAS_PER_CHECK:
            read_step_with(check, self._folder, base, None)
            self._checked, self._deltas_since_check = version, 0
        self._deltas_since_check += 1

    def _warn_of_absent_metric(self) -> None:
        """A misspelt metric would otherwise cost the best step in silence."""
        best = self.policy.keep_best
        if best is None or self._metric_seen:
            return
        self._metric_seen = True
        with self._folder.mutex:
            records = self._folder.history.records
            names = {name for step in self._folder.files for name in records[step].metrics}
        if best.metric not in names:
            self.warnings.append(
                f"keep_best ranks by {best.metric!r}, but the saved steps have only the metrics {sorted(names)}, and "
                "are now being deleted. Pass it to save(metrics=), or to record() with the number of a saved step."
            )


def check_may_save(folder: RunFolder, step: int, sharded: bool) -> None:
    """Nothing but the latest step is ever written over."""
    folder.lock.check()
    path = folder.names.path(step)
    if folder.latest is not None and step < folder.latest:
        raise UsageError(
            f"Cannot save step {step}: the run has reached step {folder.latest}. To go on, resume with load(). To go "
            "back and delete the later steps, call rewind() with the step to keep. To start over, use a new folder."
        )
    if folder.store.is_link(path):
        raise UsageError(
            f"Cannot save step {step}: {path!r} is a link, and the save would replace what it leads to. "
            "Save a later step, or remove the link."
        )
    if step == folder.latest:
        if folder.files[step].sharded != sharded:
            raise UsageError(
                f"Cannot save step {step} again: it was saved {'without' if sharded else 'with'} a process group, "
                "and a file and a folder cannot replace each other safely. Save a later step."
            )
        return
    if step_version(path) is None and folder.store.is_folder(path):
        if sharded:  # The save refuses other things than pieces.
            return
        remove_leftovers(folder, clear_failed_attempts(path, 0, dry_run=True))
    if folder.store.exists(path):
        raise _occupied(step, path)


def check_may_commit(folder: RunFolder, step: int) -> None:
    """Just before the commit. Writing takes long, and meanwhile another writer may have come."""
    path = folder.names.path(step)
    taken = step != folder.latest and step_version(path) is not None
    folder.lock.check()
    if taken:
        raise _occupied(step, path)


def _occupied(step: int, path: str) -> UsageError:
    return UsageError(
        f"Cannot save step {step}: {path!r} exists, and this manager does not know it as a step. Open the run "
        "again. If the step is still not among its steps, the file is no step of this run: move it away."
    )
