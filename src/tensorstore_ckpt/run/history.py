"""What happened at each step, in files that only grow: one line of checksummed JSON for each event."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ..errors import storage_errors
from ..format.sealing import SEAL_BYTES, is_sealed, seal
from ..format.tree_json import TreeEncoder, decode_tree
from ..parallel import Workers
from ..storage import places, requests, system
from ..storage.commit import in_place_of_link
from ..storage.urls import Url
from .names import Listing, Names


@dataclass(frozen=True)
class StepRecord:
    """One step of a run. `time` is Unix time. `id` is None if the step was only recorded, and never saved.

    `kept` says why its file is still there, and is empty if there is none or the next save will delete it.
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


_FIELDS = {found.name for found in fields(StepRecord)} - {"kept"}
# In a bucket each flush writes the last part again, so this bounds its cost.
_PART_BYTES = 128 << 10
_PARTS_AT_ONCE = 16


class History:
    """Its lines lie in one or more parts. On a disk, new ones go to the end of the last part."""

    def __init__(self, names: Names) -> None:
        self.records: dict[int, StepRecord] = {}
        self._names = names
        self._last_part: str | None = None
        # For each part, its size when it was read, and the end of its last whole line.
        self._seen: dict[str, tuple[int, int]] = {}

    def read(self, listing: Listing) -> None:
        """Take in the lines that are new. One that a crash tore, or that is damaged, is skipped."""
        sizes = {name: self._size(name, listing[name]) for name in self._names.history_parts(listing)}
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

    def _only_grew(self, sizes: dict[str, int]) -> bool:
        """Whether all that is new comes after all that was read."""
        if list(sizes)[: len(self._seen)] != list(self._seen):
            return False
        growth = [sizes[name] - size for name, (size, _) in self._seen.items()]
        return not any(growth[:-1]) and sum(growth) >= 0

    def _size(self, name: str, listed: requests.Version | None) -> int:
        with storage_errors(f"read {self._names.at(name)!r}"), contextlib.suppress(FileNotFoundError):
            return listed.size if listed else os.path.getsize(self._names.at(name))
        return 0

    def _text(self, name: str, start: int) -> bytes:
        path = self._names.at(name)
        with storage_errors(f"read {path!r}"), contextlib.suppress(FileNotFoundError):
            if isinstance(path, Url):
                return bytes(requests.get(path)[0][start:])
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(max(0, os.fstat(file.fileno()).st_size - start))
        return b""

    def _take(self, text: bytes) -> None:
        for line in text.split(b"\n")[:-1]:
            body = line[SEAL_BYTES:]
            if body and is_sealed(line):
                self.apply(decode_tree(msgspec.Raw(b"{" + body), 0, self._names.directory))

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
        self._write(seal(TreeEncoder("metadata").encode(dict(event))) + b"\n", flush)
        self.apply(event)

    def _write(self, line: bytes, flush: bool) -> None:
        path = self._names.at(self._last_part or self._names.first_history_part())
        with storage_errors(f"write {path!r}"), open(_unshared(path), "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            after_tear = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(after_tear + line)
            if flush:
                file.flush()
                system.flush(file.fileno())

    def close(self) -> None:
        """Hand over the lines that are only in memory."""

    def roll_back(self, step: int | None) -> None:
        """Forget the steps after this one, or all of them."""
        last = -1 if step is None else step
        if max(self.records, default=-1) > last:
            self.append({"rolled_back_to": last}, flush=True)


class BucketHistory(History):
    """An object cannot grow. So a writer starts a part of its own, and at each flush puts it again, with more lines."""

    def __init__(self, names: Names, check_lock: Callable[[], None]) -> None:
        super().__init__(names)
        self._check_lock = check_lock
        self._own_part: str | None = None
        self._written, self._waiting = b"", bytearray()

    def read(self, listing: Listing) -> None:
        super().read(listing)
        self._take(bytes(self._waiting))

    def _write(self, line: bytes, flush: bool) -> None:
        self._waiting += line
        if flush or len(self._waiting) >= _PART_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._check_lock()
        if self._own_part is None or len(self._written) >= _PART_BYTES:
            self._own_part, self._written = self._names.history_part_after(self._own_part or self._last_part), b""
        text = self._written + self._waiting
        places.write_file(self._names.at(self._own_part), text)
        self._written, self._waiting = text, bytearray()

    def close(self) -> None:
        try:
            if self._waiting:
                self._flush()
        finally:
            self._waiting = bytearray()  # The lock goes next, so there is no second try.


def _unshared(path: str) -> str:
    """A run that was copied with links gets a history of its own, since the first run's retention goes by its lines."""
    if os.path.isfile(path) and (os.path.islink(path) or os.stat(path).st_nlink > 1):
        with in_place_of_link(path) as beside:
            places.write_file(beside, Path(path).read_bytes())
    return path
