"""A run in a few numbers."""

from __future__ import annotations

from dataclasses import dataclass

from .folder import RunFolder


@dataclass(frozen=True)
class RunStatistics:
    """`steps`, the bytes and `ratio` (stored to raw) are of the files on the disk; the rest is of the whole history.

    Times are Unix time. Of the three `next_` fields, only the one that `every` counts in is set.
    """

    saves: int
    steps: int
    stored_bytes: int
    raw_bytes: int
    ratio: float | None
    seconds: float
    stalled_seconds: float
    last_step: int | None
    last_time: float | None
    next_step: int | None = None
    next_epoch: int | None = None
    next_time: float | None = None


def statistics_of(
    folder: RunFolder, upcoming: tuple[int | None, int | None, float | None] = (None, None, None)
) -> RunStatistics:
    with folder.guard:
        saved = [record for record in folder.history.records.values() if record.id is not None]
        present = [folder.history.records[step] for step in folder.files]
    stored, raw = sum(record.stored_bytes for record in present), sum(record.raw_bytes for record in present)
    return RunStatistics(
        len(saved),
        len(present),
        stored,
        raw,
        stored / raw if raw else None,
        sum(record.seconds for record in saved),
        sum(record.stalled_seconds for record in saved),
        present[-1].step if present else None,
        present[-1].time if present else None,
        *upcoming,
    )
