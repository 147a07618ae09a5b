"""Brings a local file into the page cache ahead of a long run of reads.

Threads that take turns do not look sequential to the kernel, so it stops reading ahead and they wait for the disk.
This only saves time: no reader waits for it, or gets a byte from it.
"""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from typing import Protocol

from ..forks import Process
from ..parallel import Thread
from . import system

_STEP_BYTES = 8 << 20
_MOST_AHEAD_BYTES = 128 << 20
# How far from the end of a run its threads may be.
_SLACK_BYTES = 64 << 20
# Shorter runs, such as a row or a small tensor, are not worth a thread.
_LEAST_RUN_BYTES = 4 << 20
# A page of the chunk table, at the far end of the file, must not break a run.
_LEAST_READ_BYTES = 16 << 10


class OpenFile(Protocol):
    fd: int


class Prefetcher:
    """Its counts are only estimates, so the readers change them with no lock."""

    def __init__(self, size: int) -> None:
        self._size, self._process = size, Process()
        self._thread: Thread | None = None
        self._busy = threading.Lock()
        self._begin_run(0)

    def _begin_run(self, offset: int) -> None:
        self._start = self._stop = self._fetched = self._wanted = offset
        self._read = 0

    def note_read(self, file: OpenFile, offset: int, length: int) -> None:
        if length < _LEAST_READ_BYTES:
            return
        stop = max(self._stop, offset + length)
        sparse = stop - self._start > 2 * (self._read + length) + _SLACK_BYTES
        if sparse or abs(offset - self._stop) > _SLACK_BYTES:
            self._begin_run(offset)
            stop = offset + length
        self._stop, self._read = stop, self._read + length
        wanted = min(self._size, stop + min(4 * self._read, _MOST_AHEAD_BYTES))
        is_news = wanted >= self._wanted + _STEP_BYTES or self._wanted < wanted == self._size
        if self._read < _LEAST_RUN_BYTES or not is_news:
            return
        self._wanted = wanted
        if self._process.is_current and not system.is_cached(file.fd, wanted - 1) and self._busy.acquire(False):
            self._thread = Thread(partial(self._fetch, file), "tsckpt-prefetch")
            self._thread.start()

    def _fetch(self, file: OpenFile) -> None:
        with contextlib.suppress(OSError), system.page_cache_filler(file.fd) as fill:
            while (start := max(self._fetched, self._stop)) < self._wanted:
                self._fetched = start + _STEP_BYTES
                fill(start, _STEP_BYTES)
            self._busy.release()  # After an error it stays taken, so there is no second try.

    def close(self) -> None:
        self._size = self._wanted = 0
        if self._thread:
            self._thread.join()
