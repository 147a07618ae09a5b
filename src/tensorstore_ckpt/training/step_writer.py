"""Writes one step: picks its base, commits it, and only then deletes what it makes surplus."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..errors import CheckpointError
from ..format.manifest import STEP_KEY
from ..writing.session import SaveReport
from .background import new_session, reusable_options
from .folder import RunFolder
from .resuming import read_step_with
from .retention import Policy
from .step_files import StepFile, file_version, is_damage, read_through

# A delta above this share of its base's size does not pay for keeping the base.
_PAYING_SHARE = 0.5
# If even the first delta of a base does not pay, this many steps are saved in full before the next try.
_PAUSE = 8
# A save reads no unchanged chunk of its base, so the base is read through after this many deltas.
_DELTAS_PER_CHECK = 10


class StepWriter:
    """A delta is always against a full step, so a kept step needs at most one other file."""

    def __init__(self, folder: RunFolder, policy: Policy, delta: bool, options: Mapping[str, Any]) -> None:
        self._options = reusable_options(options)
        # Messages, and calls that warn, for the caller's thread.
        self.warnings: list[str | Callable[[], None]] = []
        self._folder, self.policy, self._delta = folder, policy, delta
        self._full_saves_due = 0
        self._checked: object = None
        self._deltas_since_check = 0
        self._first_save = True
        self._metric_seen = False

    def write(self, state: Any, event: dict[str, Any], started: float, stalled: float | None) -> SaveReport:
        """`stalled` is None if the caller waits for all of it."""
        step, folder = event["step"], self._folder
        best_metrics, previous = folder.best_metrics(self.policy.keep_best), folder.latest
        base = self._choose_base(step)
        try:
            if base is not None:
                self._check(base)
            report = self._commit(state, event, base, best_metrics)
        except CheckpointError as error:
            if base is None or not is_damage(error, folder.names.path(base), outside_base=False):
                raise
            self.warnings.append(f"Step {step} is saved in full, because its base, step {base}, does not load. {error}")
            base, report = None, self._commit(state, event, None, best_metrics)
        is_delta = report.same_bytes + report.residual_bytes > 0
        sizes = {"id": report.id, "raw_bytes": report.raw_bytes, "stored_bytes": report.stored_bytes}
        event = event | sizes | {"base": base if is_delta else None}
        seconds = time.perf_counter() - started
        folder.add(
            StepFile(event, self.policy, best_metrics, outside_base=is_delta and base is None),
            {"seconds": seconds, "stalled_seconds": seconds if stalled is None else stalled},
        )
        if base is not None and base == previous and not self._pays(step, base):
            self._full_saves_due = _PAUSE
        surplus = folder.surplus(self.policy)
        if surplus:
            self._look_for_metric()
        folder.delete(surplus)
        return report

    def _commit(self, state: Any, event: dict[str, Any], base: int | None, best_metrics: object) -> SaveReport:
        record = {name: event[name] for name in ("step", "time", "epoch", "metrics")}
        record |= {"base": base, "policy": self.policy.plain(), "best_metrics": best_metrics}
        names = self._folder.names
        options = self._options if base is None else {**self._options, "base": names.path(base)}
        session = new_session(names.path(event["step"]), event["metadata"] | {STEP_KEY: record}, options)
        try:
            report = session.save(state)
        except BaseException:
            with contextlib.suppress(CheckpointError):
                self._folder.scan()  # The file may be there all the same, and need its base.
            raise
        self.warnings.append(partial(session.warn, report, about_base=base is None and self._first_save))
        self._first_save = False
        return report

    def _choose_base(self, step: int) -> int | None:
        latest, files = self._folder.latest, self._folder.files
        if not self._delta or latest is None or files[latest].outside_base:
            return None
        if self._full_saves_due:
            self._full_saves_due -= 1
            return None
        base = files[latest].base
        if base is None:
            return None if latest == step else latest
        return base if self._pays(latest, base) else None

    def _pays(self, step: int, base: int) -> bool:
        return self._folder.files[step].stored_bytes <= _PAYING_SHARE * self._folder.files[base].stored_bytes

    def _check(self, base: int) -> None:
        path = self._folder.names.path(base)
        version = (base, file_version(path))
        if version != self._checked or self._deltas_since_check >= _DELTAS_PER_CHECK:
            read_step_with(partial(read_through, threads=self._options.get("threads")), self._folder, base, None)
            self._checked, self._deltas_since_check = version, 0
        self._deltas_since_check += 1

    def _look_for_metric(self) -> None:
        """A misspelt metric would otherwise cost the best step in silence."""
        best = self.policy.keep_best
        if best is None or self._metric_seen:
            return
        self._metric_seen = True
        with self._folder.guard:
            records = self._folder.history.records
            names = {name for step in self._folder.files for name in records[step].metrics}
        if best.metric not in names:
            self.warnings.append(
                f"keep_best ranks by {best.metric!r}, but the saved steps have only the metrics {sorted(names)}, and "
                "are now being deleted. Pass it to save(metrics=), or to record() with the number of a saved step."
            )
