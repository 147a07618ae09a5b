"""Outputs that are written front to back, with no seek."""

from __future__ import annotations

import errno
import io
import os
from abc import ABC, abstractmethod
from typing import IO

from ..format.checksums import Bytes
from . import system

_BUFFER_BYTES = 256 << 10
_WRITEBACK_BYTES = 4 << 20


class Output(ABC):
    """Gathers small writes. It keeps no reference to what it is given, and writes nothing when it is dropped."""

    def __init__(self) -> None:
        self.position = 0
        self._buffer = bytearray()

    @abstractmethod
    def _write_some(self, data: memoryview) -> int: ...

    def write(self, data: Bytes) -> None:
        view = memoryview(data)
        self.position += len(view)
        if len(self._buffer) + len(view) > _BUFFER_BYTES:
            self.drain()
        if len(view) > _BUFFER_BYTES:
            self._write_all(view)
        else:
            self._buffer += view

    def drain(self) -> None:
        buffer, self._buffer = self._buffer, bytearray()
        self._write_all(memoryview(buffer))

    def _write_all(self, view: memoryview) -> None:
        while view:
            view = view[self._write_some(view) :]


class FileOutput(Output):
    """A new file, whose mode follows the umask."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._file = io.FileIO(path, "xb")
        self._written = 0
        self._written_back = 0

    def _write_some(self, data: memoryview) -> int:
        count = os.write(self._file.fileno(), data)
        self._written += count
        if self._written - self._written_back >= _WRITEBACK_BYTES:
            # A page that is being written back would block the next write to it.
            self._start_writeback(self._written - self._written % (2 << 20))
        return count

    def _start_writeback(self, end: int) -> None:
        system.start_writeback(self._file.fileno(), self._written_back, end - self._written_back)
        self._written_back = end

    def finish(self, flush: bool) -> None:
        """Write what is left and close. Without `flush` the caller must flush the file by its path."""
        self.drain()
        if flush:
            system.flush(self._file.fileno())
        elif self._written > self._written_back:
            self._start_writeback(self._written)
        self.close()

    def close(self) -> None:
        self._file.close()


class StreamOutput(Output):
    """The caller's binary file object, which stays open."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream = stream

    def _write_some(self, data: memoryview) -> int:
        # Only the standard classes promise not to keep the buffer.
        standard = type(self._stream) in (io.BytesIO, io.FileIO, io.BufferedWriter, io.BufferedRandom)
        count: int | None = self._stream.write(data if standard else bytes(data))
        if count == 0 or (count is None and isinstance(self._stream, io.RawIOBase)):
            raise OSError(errno.EAGAIN, "the stream takes no bytes (is it non-blocking?)")
        return len(data) if count is None else count

    def finish(self) -> None:
        self.drain()
        if hasattr(self._stream, "flush"):
            self._stream.flush()
