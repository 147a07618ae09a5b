"""NumPy's .npy and .npz. NumPy parses each header; the values are read by range, and nothing is unpickled."""

from __future__ import annotations

import io
import math
import sys
import zlib
from collections.abc import Callable
from typing import Any
from zipfile import ZipFile

import numpy as np

from ..arrays.array import Array
from ..arrays.flat import FileArray
from ..arrays.tensor_data import TensorData
from ..containers.zip_directory import ZipDirectory
from ..errors import UnsupportedError, damaged
from ..format.dtypes import NDArray, from_numpy
from ..format.encodings import Kind
from ..format.grid import Box, Grid
from ..format.limits import MAX_AXES, within_limits
from ..storage.files import File, FileCursor, cut_short
from .foreign import MOST_STRINGS
from .foreign_source import ForeignSource, StateSource
from .notes import NOTES_KEY, with_notes

# The notes lie in the archive's comment, where `numpy.load` does not list them, unless they are too long for it.
COMMENT_PREFIX = f"{NOTES_KEY}:".encode()
NOTES_ENTRY = f"__{NOTES_KEY}__.json"

_STEP_BYTES = 1 << 20


class _NpyArray(Array):
    """Values in either order of axes and of bytes. `check` runs before any of them is read."""

    def __init__(self, stored: FileArray, theirs: np.dtype[Any], fortran: bool, check: Callable[[], None]) -> None:
        self.dtype = stored.dtype
        self.grid = Grid(stored.shape[::-1], stored.grid.chunks[::-1]) if fortran else stored.grid
        self._stored, self._theirs, self._fortran, self._check = stored, theirs, fortran, check

    def read_box(self, box: Box, out: NDArray) -> None:
        self._check()
        self._stored.read_box(*((box[::-1], out.T) if self._fortran else (box, out)))
        if not self._theirs.isnative:
            out.view(self._theirs).byteswap(inplace=True)

    def prepared(self, grid: Grid) -> Array:
        self._check()  # Now, or each thread would.
        return self if grid.contiguous and not self._fortran else super().prepared(grid)


class _EntryCheck:
    """ZIP has one checksum for a whole entry."""

    def __init__(self, file: File, offset: int, size: int, crc: int, name: str) -> None:
        self._file, self._span, self._crc, self._name = file, range(offset, offset + size, _STEP_BYTES), crc, name
        self._passed = False

    def __call__(self) -> None:
        if not self._passed:
            crc = 0
            for start in self._span:
                crc = zlib.crc32(self._file.read(start, min(_STEP_BYTES, self._span.stop - start)).data, crc)
            if crc != self._crc:
                raise damaged(self._file.label, f"its entry {self._name!r} fails its checksum")
            self._passed = True


def _read_header(file: File, offset: int, size: int, what: str) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
    """The header's length, then the shape, whether the order is Fortran's, and the type."""
    start = file.read(offset, min(size, 12)).tobytes()
    if len(start) >= 8 and start[6:8] not in (b"\1\0", b"\2\0", b"\3\0") and start.startswith(b"\x93NUMPY"):
        raise UnsupportedError(
            f"{file.label!r} stores {what} in version {start[6]}.{start[7]} of the .npy format, which is unknown. "
            "If NumPy loads it, pass the state to tensorstore_ckpt.save."
        )
    old = start[6:7] == b"\x01"
    length = 10 + int.from_bytes(start[8:10], "little") if old else 12 + int.from_bytes(start[8:], "little")
    if length > size:
        raise cut_short(file.label, f"the header of {what} ends early")
    stream = io.BytesIO(file.read(offset, length).data)
    try:
        np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, theirs = read(stream)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except Exception as error:  # The header is Python source, and its parser raises many types.
        raise damaged(file.label, f"the header of {what} is invalid ({error})") from None
    if not within_limits(shape):
        raise UnsupportedError(
            f"{file.label!r} stores {what} with over {MAX_AXES} axes or 2**53 elements. Reshape it with NumPy."
        )
    return length, shape, fortran, theirs


def _leaf(file: File, offset: int, size: int, what: str, check: Callable[[], None] | None = None) -> Any:
    """A tensor, or text as plain values."""
    length, shape, fortran, theirs = _read_header(file, offset, size, what)
    if theirs.hasobject:
        raise UnsupportedError(
            f"{file.label!r} stores {what} as a pickle of Python objects, which could run code. If you trust it, "
            "load it with numpy.load(allow_pickle=True) and pass the state to tensorstore_ckpt.save."
        )
    nbytes, offset = math.prod(shape) * theirs.itemsize, offset + length
    if length + nbytes > size:
        raise cut_short(file.label, f"{what} has {size - length:,} bytes, but its header promises {nbytes:,}")
    if length + nbytes < size:
        raise damaged(file.label, f"it has bytes after {what}, as when several arrays are saved to one file")
    if theirs.kind in "SU" and math.prod(filter(None, shape)) <= MOST_STRINGS:
        if check:
            check()
        data = file.read(offset, nbytes)
        if theirs.kind == "U" and data.view(f"{theirs.byteorder}u4").max(initial=0) > sys.maxunicode:
            raise damaged(file.label, f"{what} holds text that is not Unicode")
        return np.ndarray(shape, theirs, data, order="F" if fortran else "C").tolist()
    dtype = from_numpy(theirs)
    if dtype is None:
        raise UnsupportedError(
            f"{file.label!r} stores {what} with the type {theirs.str}, which we lack. Load it with NumPy, convert it, "
            "and pass it to tensorstore_ckpt.save. NumPy records bfloat16 and float8 as V2 and V1: .view() those."
        )
    stored = FileArray(file, offset, shape[::-1] if fortran else shape, dtype)
    as_it_lies = check is None and not fortran and theirs.isnative
    array = stored if as_it_lies else _NpyArray(stored, theirs, fortran, check or (lambda: None))
    return TensorData(Kind("numpy"), (array,))


def open_npy(file: File) -> ForeignSource:
    return StateSource("npy", file.label, [file], _leaf(file, 0, file.size, "its array"))


def is_npz(names: list[str]) -> bool:
    return all(name.endswith((".npy", "/")) or name == NOTES_ENTRY for name in names)


def open_npz(file: File) -> ForeignSource:
    directory, archive, state = ZipDirectory(file), ZipFile(FileCursor(file)), {}
    notes = archive.comment.removeprefix(COMMENT_PREFIX) if archive.comment.startswith(COMMENT_PREFIX) else None
    for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
        holder, offset = directory.locate(entry.filename)
        check = _EntryCheck(holder, offset, entry.file_size, entry.CRC, entry.filename)
        name = entry.filename.removesuffix(".npy")
        if entry.filename == NOTES_ENTRY:
            check()
            notes = holder.read(offset, entry.file_size).tobytes()
        else:
            state[name] = _leaf(holder, offset, entry.file_size, repr(name), check)
    return with_notes(StateSource("npz", file.label, [file], state), notes)
