"""What no format can beat on this machine: the disk, a copy in memory, and the entropy of the byte planes."""

from __future__ import annotations

import statistics
from pathlib import Path

import numpy as np

from tensorstore_ckpt.storage.local.writeback import FileOutput

from .measure import evict, remove, seconds
from .models import State, as_numpy, raw_bytes

_BLOCK = 1 << 20


def disk_times(path: Path, rounds: int) -> tuple[float, float]:
    """A durable write and a cold read of a file's bytes, with no work on them."""
    data, copy, buffer = memoryview(path.read_bytes()), path.with_suffix(".copy"), bytearray(_BLOCK)

    def write() -> None:
        output = FileOutput(str(copy))
        for start in range(0, len(data), _BLOCK):
            output.write(data[start : start + _BLOCK])
        output.finish(flush=True)

    def read() -> None:
        with copy.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    writes, reads = [], []
    for _ in range(rounds):
        writes.append(seconds(write))
        evict(copy)
        reads.append(seconds(read))
        remove(copy)
    return statistics.median(writes), statistics.median(reads)


def copy_time(state: State, rounds: int) -> float:
    """Of as many bytes into new memory, on one thread."""
    data = np.ones(raw_bytes(state), np.uint8)
    return statistics.median(seconds(data.copy) for _ in range(rounds))


def plane_entropy(state: State) -> float:
    """The least size for a coder that knows only the frequencies in each byte plane of each tensor."""
    bits = 0.0
    for array in as_numpy(state).values():
        for plane in array.reshape(-1, 1).view(np.uint8).T:
            counts = np.bincount(plane)
            counts = counts[counts > 0]
            bits -= float(counts @ np.log2(counts / len(plane)))
    return bits / 8 / raw_bytes(state)
