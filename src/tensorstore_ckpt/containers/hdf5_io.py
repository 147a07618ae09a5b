"""h5py on our own files. The HDF5 library never opens a path, so it takes no locks and cannot see another version."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from ..errors import damaged, restating
from ..forks import Process
from ..format.checksums import Bytes
from ..format.grid import flat_index
from ..format.layout import Layout
from ..storage.files import File, FileCursor, cut_short
from ..storage.local.writeback import EarlyFlushes, Writeback

SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(file: File) -> bool:
    """The signature may follow a user block, whose size is a power of two."""
    offsets = (
        offset for offset in (0, *(1 << power for power in range(9, 63))) if offset + len(SIGNATURE) <= file.size
    )
    return any(file.read(offset, len(SIGNATURE)).tobytes() == SIGNATURE for offset in offsets)


def hdf5_errors(label: str) -> contextlib.AbstractContextManager[None]:
    cut = cut_short(label, "it is smaller than its HDF5 header says")
    # h5py has no type of error for a file that is cut short.
    return restating(
        lambda error: cut if "truncated file" in str(error) else damaged(label, f"HDF5 cannot read it ({error})")
    )


def open_for_reading(file: File) -> Any:
    import h5py

    with hdf5_errors(file.label):
        return h5py.File(FileCursor(file), "r")


def chunk_ranges(dataset: Any, layout: Layout) -> list[tuple[int, int]]:
    """The position and length of each chunk of a low-level dataset, in order. One that is missing has no length."""
    ranges = [(0, 0)] * layout.grid.count

    def note(chunk: Any) -> None:
        coords = [start // step for start, step in zip(chunk.chunk_offset, layout.chunks, strict=True)]
        ranges[flat_index(coords, layout.grid.counts)] = (chunk.byte_offset, chunk.size)

    if hasattr(dataset, "chunk_iter"):
        dataset.chunk_iter(note)
    else:  # An h5py built on an old HDF5. Each of these calls searches from the first chunk.
        for number in range(dataset.get_num_chunks()):
            note(dataset.get_chunk_info(number))
    return ranges


class ShieldedFile:
    """A new file for HDF5 to write.

    The library cannot close a file after a failed write, and may crash at exit. So it never sees an error: the first
    one is kept for `check`, and later writes are dropped. So are those of a forked child, which flushes on exit.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._process = Process()
        self._position = 0
        self._flushes = EarlyFlushes()
        self._writeback = Writeback(self._file, self._flushes)
        self._failure: BaseException | None = None
        self.size = 0

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def abandon(self) -> None:
        self._failure = self._failure or OSError("the write was abandoned")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        return bytes(data[: self.readinto(data)])

    def readinto(self, buffer: Bytes) -> int:
        view = memoryview(buffer).cast("B")
        count = 0
        with self._shield():
            if self._process.is_current:
                self._file.seek(self._position)
                count = self._file.readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        self._position += len(view)
        return len(view)

    def write(self, data: Bytes) -> int:
        view = rest = memoryview(data).cast("B")
        with self._shield():
            if self._active():
                self._file.seek(self._position)
                while rest:
                    rest = rest[os.write(self._file.fileno(), rest) :]
                self._writeback.follow(self._position + len(view))
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)

    def truncate(self, size: int) -> int:
        with self._shield():
            if self._active():
                self._file.truncate(size)
        self.size = size
        return size

    def flush(self) -> None:
        """The commit flushes."""

    def close(self) -> None:
        try:
            self._flushes.finish()
        finally:
            self._file.close()

    def _active(self) -> bool:
        return self._failure is None and self._process.is_current

    @contextlib.contextmanager
    def _shield(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:  # Ctrl-C came between the block and its end, and is on its way through the library.
            raise
        except BaseException as error:
            self._failure = self._failure or error.with_traceback(None)  # Its frames hold the library's buffer.
