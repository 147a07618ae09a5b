"""What happened at each step, in files that only grow: one line of checksummed JSON for each event."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import msgspec

from ..format.features import tree_features
from ..format.sealing import SEAL_BYTES, is_sealed, seal
from ..format.tree_json import TreeEncoder, decode_tree, encoded
from ..parallel import Workers
from ..storage.store import Listing
from .names import Names


@dataclass(frozen=True)
class StepRecord:
    """One step of a run. `time` is Unix time. `id` is None if the step was only recorded, and never saved.

    `kept` says why its file is still there, and is empty if there is none or the next save will delete it.
    `trimmed_to` has the subtrees that are left of a trimmed step, whose `id` and sizes are then those of that rest.
    """

    step: int
    time: float
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    id: str | None = None
    metadata: dict[Any, Any] = field(default_factory=dict)
    base: int | None = None
    raw_bytes: int = 0
    stored_bytes: int = 0
    seconds: float = 0.0
    stalled_seconds: float = 0.0
    kept: tuple[str, ...] = ()
    trimmed_to: tuple[str, ...] = ()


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
    records: Mapping[int, StepRecord], steps: Iterable[int], upcoming: tuple[int | None, int | None, float | None]
) -> RunStatistics:
    """`steps` are those that still have a file."""
    saved, present = [record for record in records.values() if record.id is not None], [records[step] for step in steps]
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


_FIELDS = {found.name for found in fields(StepRecord)} - {"kept"}
# In a bucket each flush writes the last part again, so this bounds its cost.
_PART_BYTES = 128 << 10
_PARTS_AT_ONCE = 16


class History:
    """Its lines lie in one or more parts, and new ones go to the end of the last.

    In a store that cannot append, a writer starts a part of its own, and at each flush puts it again with more lines.
    """

    def __init__(self, names: Names, check_lock: Callable[[], None]) -> None:
        self.records: dict[int, StepRecord] = {}
        self._names, self._check_lock = names, check_lock
        self._last_part: str | None = None
        self._own_part: str | None = None
        # The lines of its own part, and those that have yet to be put there.
        self._written, self._waiting = b"", bytearray()
        # For each part, its size when it was read, and the end of its last whole line.
        self._seen: dict[str, tuple[int, int]] = {}

    def read(self, listing: Listing) -> None:
        """Take in the lines that are new. One that a crash tore, or that is damaged, is skipped."""
        parts = self._names.history_parts(listing)
        sizes = {name: version.size if (version := listing[name]) else 0 for name in parts}
        afresh = not self._only_grew(sizes)
        seen = {} if afresh else self._seen
        starts = {name: seen.get(name, (0, 0))[1] for name in sizes if name not in seen or sizes[name] > seen[name][0]}
        with Workers(_PARTS_AT_ONCE if len(starts) > 1 else 1) as workers:
            jobs = [(partial(self._text, name, start), _PART_BYTES) for name, start in starts.items()]
            texts = dict(zip(starts, workers.map(jobs), strict=True))
        if afresh:
            self.records, self._seen = {}, {}
        for name, text in texts.items():
            self._take(text)
            self._seen[name] = starts[name] + len(text), starts[name] + text.rfind(b"\n") + 1
        self._last_part = next(reversed(sizes), None)
        self._take(bytes(self._waiting))

    def _only_grew(self, sizes: dict[str, int]) -> bool:
        """Whether all that is new comes after all that was read."""
        if list(sizes)[: len(self._seen)] != list(self._seen):
            return False
        growth = [sizes[name] - size for name, (size, _) in self._seen.items()]
        return not any(growth[:-1]) and sum(growth) >= 0

    def _text(self, name: str, start: int) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self._names.store.read(self._names.at(name), start)
        return b""

    def _take(self, text: bytes) -> None:
        for line in text.split(b"\n")[:-1]:
            body = line[SEAL_BYTES:]
            if body and is_sealed(line):
                event = decode_tree(msgspec.Raw(b"{" + body), 0, self._names.directory)
                if "metadata_text" in event:
                    event["metadata"] = decode_tree(msgspec.Raw(event["metadata_text"]), 0, self._names.directory)
                self.apply(event)

    def apply(self, event: Mapping[str, Any]) -> None:
        """Change the records in memory only."""
        if "rolled_back_to" in event:
            self.records = {step: found for step, found in self.records.items() if step <= event["rolled_back_to"]}
        elif "step" in event:
            news = {name: value for name, value in event.items() if name in _FIELDS}
            known = self.records.get(event["step"])
            if known is None:
                self.records[event["step"]] = StepRecord(**news)
                return
            news["metrics"] = known.metrics | news.get("metrics", {})
            if known.id is not None and "id" not in news:  # A saved step keeps the time of its save.
                news["time"] = known.time
            self.records[event["step"]] = replace(known, **news)

    def append(self, event: Mapping[str, Any], flush: bool = False) -> None:
        line = TreeEncoder("metadata").encode(dict(event))
        if tree_features(text := encoded(line.get("metadata"))):  # Release 1.0 would take those tags for damage.
            line |= {"metadata": {}, "metadata_text": bytes(text).decode()}
        self._write(seal(line) + b"\n", flush)
        self.apply(event)

    def _write(self, line: bytes, flush: bool) -> None:
        names = self._names
        if names.store.can_append:
            names.store.append_line(names.at(self._last_part or names.first_history_part()), line, flush)
            return
        self._waiting += line
        if flush or len(self._waiting) >= _PART_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._check_lock()
        if self._own_part is None or len(self._written) >= _PART_BYTES:
            self._own_part, self._written = self._names.history_part_after(self._own_part or self._last_part), b""
        text = self._written + self._waiting
        self._names.store.put(self._names.at(self._own_part), text)
        self._written, self._waiting = text, bytearray()

    def close(self) -> None:
        """Write the lines that are only in memory."""
        try:
            if self._waiting:
                self._flush()
        finally:
            self._waiting = bytearray()  # The lock goes next, so there is no second try.

    def roll_back(self, step: int | None) -> None:
        """Forget the steps after this one, or all of them."""
        last = -1 if step is None else step
        if max(self.records, default=-1) > last:
            self.append({"rolled_back_to": last}, flush=True)
