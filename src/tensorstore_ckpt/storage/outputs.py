"""Outputs that are written front to back, with no seek."""

from __future__ import annotations

import errno
import io
from abc import ABC, abstractmethod
from typing import IO

from ..format.checksums import Bytes

_BUFFER_BYTES = 256 << 10


class Output(ABC):
    """Gathers small writes. It keeps no reference to what it is given, and writes nothing when it is dropped."""

    def __init__(self) -> None:
        self.position = 0
        self._buffer = bytearray()

    @abstractmethod
    def _write_some(self, data: memoryview) -> int: ...

    def write(self, *parts: Bytes) -> None:
        nbytes = sum(map(len, parts))
        self.position += nbytes
        if nbytes > _BUFFER_BYTES:
            buffer, self._buffer = self._buffer, bytearray()
            self._write_parts([buffer, *parts])
            return
        if len(self._buffer) + nbytes > _BUFFER_BYTES:
            self.drain()
        self._buffer += b"".join(parts)

    def drain(self) -> None:
        buffer, self._buffer = self._buffer, bytearray()
        self._write_parts([buffer])

    def _write_parts(self, parts: list[Bytes]) -> None:
        for part in parts:
            view = memoryview(part)
            while view:
                view = view[self._write_some(view) :]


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
