"""Files that are read by byte range, from any thread and on both sides of a fork."""

from __future__ import annotations

import errno
import io
import os
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..errors import (
    CorruptError,
    ReplacedError,
    UsageError,
    corrupt,
)
from ..format.checksums import Bytes
from ..format.dtypes import NDArray


def closed_error(label: str) -> UsageError:
    return UsageError(f"{label!r} is closed. Read inside the `with` block, or open it again.")


def replaced(label: str) -> ReplacedError:
    return ReplacedError(f"{label!r} was replaced or deleted after it was opened. Open it again.")


def cut_short(label: str, detail: str) -> CorruptError:
    return corrupt(label, f"is cut short: {detail}. Copy or download it again, or use an earlier checkpoint.")


class File(ABC):
    label: str
    size: int
    # On a disk, or a `Url`.
    path: str | None = None
    # Differs between two files that have had the same path.
    version: object = None
    is_remote = False

    @abstractmethod
    def _read_some(self, offset: int, out: memoryview) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def read_into(self, offset: int, out: Bytes) -> None:
        view = memoryview(out)
        self._check_range(offset, len(view))
        while view:
            count = self._read_some(offset, view)
            if count == 0:
                raise cut_short(self.label, "it shrank while it was open")
            offset, view = offset + count, view[count:]

    def read(self, offset: int, length: int) -> NDArray:
        self._check_range(offset, length)
        out = np.empty(length, np.uint8)
        self.read_into(offset, out)
        return out

    def view(self, offset: int, length: int) -> NDArray:
        """`read`, for a caller who will not change or keep the bytes."""
        return self.read(offset, length)

    def confirm_unchanged(self) -> None:  # noqa: B027
        """For data with no checksums: raise if the file was overwritten in place, as `cp` does."""

    def head(self) -> bytes:
        """The first bytes, enough to tell the format."""
        return self.read(0, min(self.size, 64)).tobytes()

    def map(self, offset: int, length: int) -> NDArray:
        """A private, writable view of a range. It outlives `close`. Only a local file avoids the copy."""
        self._check_range(offset, length)
        return self._map(offset, length)

    def _map(self, offset: int, length: int) -> NDArray:
        return self.read(offset, length)

    def _check_range(self, offset: int, length: int) -> None:
        if offset + length > self.size:
            raise cut_short(self.label, f"it has {self.size:,} bytes, but needs {offset + length:,}")


class Extent(NamedTuple):
    file: File
    start: int
    stop: int


class MemoryFile(File):
    def __init__(self, data: Bytes) -> None:
        self.label = "<bytes>"
        self._data: memoryview | None = memoryview(data).cast("B")
        self.size = len(self._data)

    def _read_some(self, offset: int, out: memoryview) -> int:
        data = self._data
        if data is None:
            raise closed_error(self.label)
        out[:] = data[offset : offset + len(out)]
        return len(out)

    def close(self) -> None:
        self._data = None


class FileRange(File):
    """A part of a file, such as an entry of an archive, as a file of its own. Closing it leaves that file open."""

    def __init__(self, file: File, offset: int, size: int) -> None:
        if offset + size > file.size:
            raise cut_short(file.label, f"it has {file.size:,} bytes, but needs {offset + size:,}")
        self.label, self.size, self._file, self._offset = file.label, size, file, offset

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._file.read_into(self._offset + offset, out)
        return len(out)

    def confirm_unchanged(self) -> None:
        self._file.confirm_unchanged()

    def close(self) -> None:
        pass


class FileCursor(io.RawIOBase):
    """A `File` as a seekable file object, for libraries that want one."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Bytes) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        if view:
            self._file.read_into(self._position, view)
            self._position += len(view)
        return len(view)
