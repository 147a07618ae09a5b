"""Outputs that are written front to back, with no seek."""

from __future__ import annotations

import errno
import io
import os
from abc import ABC, abstractmethod
from typing import IO

from ..format.checksums import Bytes
from . import system
from .writeback import EarlyFlushes, Writeback

_BUFFER_BYTES = 256 << 10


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


def create_file(path: str, mode: int) -> io.FileIO:
    """It has `mode`, less the umask, from its first moment: a later `chmod` would not shut out who has opened it."""
    return io.FileIO(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))


class FileOutput(Output):
    """A new file."""

    def __init__(self, path: str, shared: EarlyFlushes | None = None, mode: int = 0o666) -> None:
        """The caller must finish the flushes that it has `shared` among several files."""
        super().__init__()
        self._flushes = EarlyFlushes()
        self._file = create_file(path, mode)
        self._written = 0
        self._writeback = Writeback(self._file, shared or self._flushes)

    def _write_some(self, data: memoryview) -> int:
        count = os.write(self._file.fileno(), data)
        self._written += count
        self._writeback.follow(self._written)
        return count

    def finish(self, flush: bool) -> None:
        """Write what is left and close. Without `flush` the caller must flush the file by its path."""
        self.drain()
        if flush:
            system.flush(self._file.fileno())
        else:
            self._writeback.start(self._written)
        self._flushes.finish()
        self.close()

    def close(self) -> None:
        self._flushes.close()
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
