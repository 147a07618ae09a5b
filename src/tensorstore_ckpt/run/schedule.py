"""When to save: by steps, epochs or time, and when the job is told to end."""

from __future__ import annotations

import re
import signal
import time
from datetime import timedelta
from types import FrameType

from ..errors import UsageError
from ..forks import Process
from .arguments import whole_number

_SECONDS = {"s": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_INTERVAL = re.compile(r"(?P<count>\d+) *(?P<unit>step|epoch)s?|(?P<time>\d+\.?\d*) *(?P<of>[a-z]+?)s?")


def _interval(every: int | str | timedelta | None) -> tuple[float, str]:
    """A number, and "step", "epoch" or "second"."""
    if not isinstance(every, str | timedelta):
        return 1 if every is None else whole_number(every, "every", 1), "step"
    amount, unit = 0.0, "second"
    if isinstance(every, timedelta):
        amount = every.total_seconds()
    elif found := _INTERVAL.fullmatch(every.strip()):
        if found["unit"]:
            amount, unit = int(found["count"]), found["unit"]
        else:
            amount = float(found["time"]) * _SECONDS.get(found["of"], 0)
    if amount <= 0:
        raise UsageError(f"every must be a positive interval like 500, '2 epochs' or '15 minutes', not {every!r}.")
    return amount, unit


class Schedule:
    def __init__(self, every: int | str | timedelta | None) -> None:
        self._amount, self._unit = _interval(every)
        self.restart(None, None)

    @property
    def goes_by_time(self) -> bool:
        return self._unit == "second"

    def __repr__(self) -> str:
        return f"every {self._amount:g} {self._unit}s"

    def restart(self, step: int | None, epoch: int | None) -> None:
        """Count from a save that was just made or resumed from."""
        self._step, self._epoch, self._time = step, epoch, time.monotonic()

    def is_due(self, step: int, epoch: int | None) -> bool:
        if self._unit == "second":
            return step != self._step and time.monotonic() - self._time >= self._amount
        if self._unit == "step":
            return step != self._step and step % self._amount == 0
        if epoch is None:
            raise UsageError("This run saves by epochs. Call should_save(step, epoch=...).")
        return epoch != self._epoch and epoch % self._amount == 0

    def upcoming(self) -> tuple[int | None, int | None, float | None]:
        """The step, the epoch and the Unix time of the next save. Only the one that is scheduled is set."""
        if self._unit == "second":
            return None, None, time.time() + self._time + self._amount - time.monotonic()
        last, period = self._step if self._unit == "step" else self._epoch, int(self._amount)
        following = ((last or 0) // period + 1) * period
        return (following, None, None) if self._unit == "step" else (None, following, None)


class Preemption:
    """Notes SIGTERM instead of dying of it."""

    def __init__(self) -> None:
        self.signalled = False
        self._process = Process()
        try:
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        except ValueError:
            raise UsageError("handle_sigterm=True works only on the main thread. Open the run there.") from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._process.is_current:  # A forked worker must still end when it is told to.
            signal.signal(number, self._previous)
            signal.raise_signal(number)
            return
        self.signalled = True
        if callable(self._previous):
            self._previous(number, frame)

    def close(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
