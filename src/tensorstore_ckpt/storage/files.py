"""Files that are read by byte range, from any thread and on both sides of a fork."""

from __future__ import annotations

import errno
import io
import os
import stat
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import (
    CorruptError,
    MissingFileError,
    ReplacedError,
    UnsupportedError,
    UsageError,
    storage_error,
    storage_errors,
)
from ..format.checksums import Bytes
from ..format.dtypes import NDArray
from . import system
from .prefetch import Prefetcher

if TYPE_CHECKING:
    from .remote_file import RemoteFile


def closed_error(label: str) -> UsageError:
    return UsageError(f"{label!r} is closed. Read inside the `with` block, or open it again.")


def replaced(label: str) -> ReplacedError:
    return ReplacedError(f"{label!r} was replaced or deleted after it was opened. Open it again.")


def cut_short(label: str, detail: str) -> CorruptError:
    return CorruptError(f"{label!r} is cut short: {detail}. Copy or download it again, or use an earlier checkpoint.")


class File(ABC):
    label: str
    size: int
    # On a disk, or a `Url`.
    path: str | None = None
    # Differs between two files that have had the same path.
    version: object = None

    @property
    def remote(self) -> RemoteFile | None:
        return None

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


class Descriptor:
    """Closes when its last user lets go, so that a read in another thread never meets a reused number."""

    fd = -1
    _close = staticmethod(os.close)  # Module globals may be gone at interpreter exit.

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        if self.fd >= 0:  # Ctrl-C may have cut `__init__` short.
            self._close(self.fd)


def _open_to_read(path: str, dir_fd: int | None) -> int:
    """It does not wait for a pipe's writer, but does for a file server to give up its lease."""
    try:
        return os.open(path, os.O_RDONLY | system.O_BINARY | system.O_NONBLOCK, dir_fd=dir_fd)
    except BlockingIOError:
        return os.open(path, os.O_RDONLY | system.O_BINARY, dir_fd=dir_fd)


class LocalFile(File):
    def __init__(self, path: str, label: str | None = None, dir_fd: int | None = None) -> None:
        self.label = label or path
        self.path = os.path.abspath(path) if dir_fd is None else None
        try:
            descriptor = Descriptor(_open_to_read(path, dir_fd))
            status = os.fstat(descriptor.fd)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                raise MissingFileError(f"{self.label!r} does not exist. Check the path.") from None
            raise storage_error(error, f"read {self.label!r}") from error
        if not stat.S_ISREG(status.st_mode):
            raise UnsupportedError(f"{self.label!r} is not a regular file. Copy its content to one, or pass the bytes.")
        self._descriptor: Descriptor | None = descriptor
        self._seek_lock = None if hasattr(os, "preadv") else threading.Lock()
        self.size = status.st_size
        self._prefetcher = Prefetcher(self.size)
        self.version = (status.st_size, status.st_mtime_ns)

    def _held(self) -> Descriptor:
        descriptor = self._descriptor
        if descriptor is None:
            raise closed_error(self.label)
        return descriptor

    def _read_some(self, offset: int, out: memoryview) -> int:
        descriptor = self._held()
        self._prefetcher.note_read(descriptor, offset, len(out))
        try:
            if self._seek_lock is None:
                return os.preadv(descriptor.fd, [out[: 1 << 30]], offset)
            with self._seek_lock, open(descriptor.fd, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                return file.readinto(out) or 0
        except OSError as error:
            raise storage_error(error, f"read {self.label!r}") from error

    def _map(self, offset: int, length: int) -> NDArray:
        descriptor = self._held()
        with storage_errors(f"map {self.label!r}"):
            if os.fstat(descriptor.fd).st_size < offset + length:  # Touching such a page would kill the process.
                raise cut_short(self.label, "it shrank while it was open")
            return system.map_private(descriptor.fd, offset, length)

    def confirm_unchanged(self) -> None:
        descriptor = self._held()
        with storage_errors(f"read {self.label!r}"):
            status = os.fstat(descriptor.fd)
        if (status.st_size, status.st_mtime_ns) != self.version:
            raise replaced(self.label)

    def close(self) -> None:
        self._descriptor = None
        self._prefetcher.close()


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
