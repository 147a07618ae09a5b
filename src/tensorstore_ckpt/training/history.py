"""What happened at each step, in a file that only grows: one line of checksummed JSON for each event."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import msgspec

from ..errors import storage_errors
from ..format.checksums import crc32c
from ..format.tree_json import TreeEncoder, decode_tree
from ..storage import system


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
_SEAL = b'{"crc32c":"%08x",'
_SEAL_BYTES = len(_SEAL % 0)


class History:
    def __init__(self, path: str) -> None:
        self.records: dict[int, StepRecord] = {}
        self._path = path
        self._read_up_to = 0

    def read(self) -> None:
        """Take in the lines that are new. One that a crash tore, or that is damaged, is skipped."""
        with storage_errors(f"read {self._path!r}"):
            try:
                with open(self._path, "rb") as file:
                    if os.fstat(file.fileno()).st_size < self._read_up_to:
                        self.records, self._read_up_to = {}, 0
                    file.seek(self._read_up_to)
                    text = file.read()
            except FileNotFoundError:
                return
        self._read_up_to += text.rfind(b"\n") + 1
        for line in text.split(b"\n")[:-1]:
            body = line[_SEAL_BYTES:]
            if body and line[:_SEAL_BYTES] == _SEAL % crc32c(body):
                self.apply(decode_tree(msgspec.Raw(b"{" + body), 0, self._path))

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
        body = msgspec.json.encode(TreeEncoder("metadata").encode(dict(event)))[1:]
        with storage_errors(f"write {self._path!r}"), open(self._path, "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            after_tear = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(after_tear + _SEAL % crc32c(body) + body + b"\n")
            if flush:
                file.flush()
                system.flush(file.fileno())
        self.apply(event)

    def roll_back(self, step: int | None) -> None:
        """Forget the steps after this one, or all of them."""
        last = -1 if step is None else step
        if max(self.records, default=-1) > last:
            self.append({"rolled_back_to": last}, flush=True)
