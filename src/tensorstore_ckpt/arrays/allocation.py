"""Memory for the arrays that reads return, and for snapshots."""

from __future__ import annotations

import io
import math
import mmap
import os
import weakref

import numpy as np

from ..errors import out_of_memory
from ..format.dtypes import DType, NDArray
from ..format.grid import Shape, ceil_div

# torch and JAX align their own arrays so, and their kernels may round differently on others.
CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20
_SMALLEST_IN_SLAB = 64 << 10


def aligned_bytes(nbytes: int, alignment: int) -> NDArray:
    try:
        memory = np.empty(nbytes + alignment, np.uint8)
    except MemoryError as error:
        raise out_of_memory(error) from None
    return memory[-memory.__array_interface__["data"][0] % alignment :][:nbytes]


def allocate(shape: Shape, dtype: DType) -> NDArray:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < CACHE_LINE:
        return np.empty(shape, dtype.carrier)
    memory = aligned_bytes(nbytes, _HUGE_PAGE if nbytes >= 2 * _HUGE_PAGE else CACHE_LINE)
    return np.ndarray(shape, dtype.carrier, memory)


class Slabs:
    """Cuts arrays of middle size from slabs, which NumPy backs with huge pages.

    Faulting in small pages takes a third of a load's time. The price is that such an array keeps its slab alive.
    """

    def __init__(self) -> None:
        self._free: NDArray = np.empty(0, np.uint8)
        self._handed_out = 0

    def allocate(self, shape: Shape, dtype: DType) -> NDArray:
        nbytes = math.prod(shape) * dtype.itemsize
        self._handed_out += nbytes
        if not _SMALLEST_IN_SLAB <= nbytes <= _SLAB_BYTES // 4 or self._handed_out <= _SLAB_BYTES // 4:
            return allocate(shape, dtype)
        if len(self._free) < nbytes:
            self._free = aligned_bytes(_SLAB_BYTES, _HUGE_PAGE)
        memory, self._free = self._free[:nbytes], self._free[ceil_div(nbytes, CACHE_LINE) * CACHE_LINE :]
        return np.ndarray(shape, dtype.carrier, memory)


class SharedMemory:
    """Memory that another process can map. It has no name: /dev/shm does not limit it, and no kill leaves it behind."""

    def __init__(self, nbytes: int) -> None:
        self.file = io.FileIO(os.memfd_create("tsckpt-snapshot"), "r+", closefd=False)
        weakref.finalize(self, os.close, self.file.fileno()).atexit = False
        self.file.truncate(nbytes)
        self.bytes = np.frombuffer(mmap.mmap(self.file.fileno(), nbytes), np.uint8)
