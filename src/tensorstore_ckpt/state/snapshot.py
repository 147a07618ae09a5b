"""A copy of a state that later changes cannot reach, in buffers that the next copy uses again."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..arrays.allocation import Slabs
from ..arrays.array import Array, MemoryArray
from ..arrays.tensor_data import TensorData
from ..format.dtypes import NDArray
from ..frameworks.registry import framework_named
from ..parallel import Workers
from .live import LiveSource

# Large enough to be worth a thread, and small enough to share one embedding among several.
_PIECE_BYTES = 8 << 20


class Buffers:
    """Each `capture` overwrites the one before it."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Any] = {}

    def capture(self, state: Any, threads: int | None) -> LiveSource:
        source = LiveSource.of(state)
        tensors = [source.tensor(index) for index in range(len(source.names))]
        firsts: dict[Hashable, int] = {}
        for index, data in enumerate(tensors):
            firsts.setdefault(data.identity or index, index)
        keys = {
            index: _buffer_key(source.names[index], tensors[index], source.owners[index]) for index in firsts.values()
        }
        # Buffers that no longer fit are freed before new ones are made.
        self._buffers = {key: self._buffers[key] for key in keys.values() if key in self._buffers}
        copies: dict[int, tuple[Array, ...]] = {}
        slabs, devices, jobs = Slabs(), set(), []
        try:
            for index, key in keys.items():
                data, owner = tensors[index], source.owners[index]
                if _can_be_pinned(data, owner):
                    devices.add(owner.device)
                    copies[index] = self._copy_from_gpu(key, owner)
                    continue
                if key not in self._buffers:
                    self._buffers[key] = [slabs.allocate(array.shape, array.dtype) for array in data.arrays]
                pairs = list(zip(data.arrays, self._buffers[key], strict=True))
                copies[index] = tuple([_array_over(buffer, array) for array, buffer in pairs])
                jobs += [job for array, buffer in pairs for job in _copy_jobs(array, buffer)]
            with Workers(threads) as workers:
                for task in [workers.submit(job, nbytes) for job, nbytes in jobs]:
                    task.result()
        finally:
            for device in devices:
                sys.modules["torch"].cuda.synchronize(device)
        originals = [firsts[data.identity or index] for index, data in enumerate(tensors)]
        source.detach(
            [
                TensorData(data.kind, copies[first], ("copy", first))
                for data, first in zip(tensors, originals, strict=True)
            ]
        )
        return source

    def _copy_from_gpu(self, key: Hashable, tensor: Any) -> tuple[Array, ...]:
        """Starts the copy. It is complete once the device is synchronized."""
        torch = sys.modules["torch"]
        if key not in self._buffers:
            with torch.inference_mode(False):  # A buffer made in that mode could not be written outside it.
                self._buffers[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._buffers[key].copy_(tensor.detach(), non_blocking=True)
        return framework_named("torch").capture(self._buffers[key]).arrays


class BufferPool:
    """Buffers belong to one save, from `take` until that save itself gives them back.

    One that is interrupted never does, and the next save makes new ones.
    """

    def __init__(self) -> None:
        self._free: list[Buffers] = []

    def take(self) -> Buffers:
        try:
            return self._free.pop()
        except IndexError:
            return Buffers()

    def give_back(self, buffers: Buffers) -> None:
        self._free = [buffers]


def _can_be_pinned(data: TensorData, owner: Any) -> bool:
    return data.kind.encoding is None and getattr(owner, "is_cuda", False) and data.nbytes > 0


def _buffer_key(name: str, data: TensorData, owner: Any) -> Hashable:
    return name, _can_be_pinned(data, owner), *[(array.shape, array.dtype.name) for array in data.arrays]


def _array_over(buffer: NDArray, original: Array) -> Array:
    copy = MemoryArray(buffer, original.dtype)
    copy.grid, copy.keeps_grid = original.grid, original.keeps_grid
    return copy


def _copy_jobs(array: Array, buffer: NDArray) -> Iterator[tuple[Callable[[], object], int]]:
    if not buffer.size:
        return
    if not isinstance(array, MemoryArray):
        # A size of 0 keeps it on the calling thread, whose device and stream are the ones that the caller means.
        yield lambda: np.copyto(buffer, array.values()), 0
    elif buffer.nbytes <= _PIECE_BYTES:
        yield partial(np.copyto, buffer, array.carrier), buffer.nbytes
    else:
        rows = max(1, len(buffer) * _PIECE_BYTES // buffer.nbytes)
        for start in range(0, len(buffer), rows):
            yield partial(np.copyto, buffer[start : start + rows], array.carrier[start : start + rows]), _PIECE_BYTES
