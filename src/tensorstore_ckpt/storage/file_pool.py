"""The files of a sharded checkpoint. There may be more of them than a process may have open."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from ..errors import CheckpointError, MissingFileError
from ..format.dtypes import NDArray
from . import places
from .files import File, LocalFile, closed_error, replaced

# For the whole process, since each link of a chain of deltas has pieces of its own.
MOST_OPEN = 128
_open: deque[weakref.ref[_ReopeningFile]] = deque()


def open_piece_file(path: str, why_missing: Callable[[], CheckpointError]) -> File:
    try:
        file = places.open_file(path)
    except MissingFileError:
        raise why_missing() from None
    return _ReopeningFile(file, why_missing) if isinstance(file, LocalFile) else file


class _ReopeningFile(File):
    """Gives up its descriptor when many others were opened after it."""

    def __init__(self, file: LocalFile, why_missing: Callable[[], CheckpointError]) -> None:
        self.label, self.size, self.path, self.version = file.label, file.size, file.path, file.version
        self._why_missing = why_missing
        self._closed = False
        self._file: LocalFile | None = None
        self._hold(file)

    def _hold(self, file: LocalFile) -> None:
        self._file = file
        _open.append(weakref.ref(self))
        with contextlib.suppress(IndexError):  # There is no lock, which a fork could leave held.
            while len(_open) > MOST_OPEN:
                if oldest := _open.popleft()():
                    oldest._file = None  # A read that still uses the descriptor keeps it until it is done.

    def _held(self) -> LocalFile:
        if self._closed:
            raise closed_error(self.label)
        file = self._file
        if file is None:
            try:
                file = LocalFile(self.path or self.label, self.label)
            except MissingFileError:
                raise self._why_missing() from None
            self._hold(file)
        return file

    def _read_some(self, offset: int, out: memoryview) -> int:
        return self._held()._read_some(offset, out)

    def _map(self, offset: int, length: int) -> NDArray:
        return self._held()._map(offset, length)

    def confirm_unchanged(self) -> None:
        file = self._held()
        file.confirm_unchanged()
        if file.version != self.version:
            raise replaced(self.label)

    def close(self) -> None:
        self._closed, self._file = True, None
