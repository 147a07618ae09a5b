"""Clocks, caches and memory."""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def files_of(path: Path) -> Iterator[Path]:
    return (found for found in path.rglob("*") if found.is_file()) if path.is_dir() else iter([path])


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def _with_descriptor(path: Path, action: Callable[[int], object]) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        action(fd)
    finally:
        os.close(fd)


def flush(path: Path) -> None:
    """What a peer must do after its save for the result to survive a power cut."""
    for found in (*(path.rglob("*") if path.is_dir() else ()), path, path.parent):
        _with_descriptor(found, os.fsync)


def evict(path: Path) -> None:
    for file in files_of(path):
        _with_descriptor(file, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def remove(path: Path) -> None:
    """Deleting costs disk time too, which must not fall into the next measurement."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def seconds(action: Callable[..., object], *arguments: object, clock: Callable[[], float] = time.perf_counter) -> float:
    gc.collect()
    start = clock()
    result = action(*arguments)
    elapsed = clock() - start
    del result
    return elapsed


def cpu_seconds(action: Callable[..., object], *arguments: object) -> float:
    """User and system time of all the threads of this process."""
    return seconds(action, *arguments, clock=time.process_time)


def in_turns(turns: Mapping[K, Callable[[], V]], rounds: int, patience: float = math.inf) -> dict[K, list[V]]:
    """What each returns in each round, in alternating order.

    One more round comes first, to warm up. If it takes over `patience` seconds, it stands for them all.
    """
    start = time.perf_counter()
    first = {key: [turn()] for key, turn in turns.items()}
    if time.perf_counter() - start > patience:
        return first
    found: dict[K, list[V]] = {key: [] for key in turns}
    for number in range(rounds):
        for key in list(turns)[:: 1 if number % 2 else -1]:
            found[key].append(turns[key]())
    return found


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def memory_bytes(field: str) -> int:
    """VmRSS is what the process holds now, and VmHWM the most that it has held."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def added_peak(action: Callable[..., object], *arguments: object) -> int:
    """How far resident memory rose during `action`."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_bytes("VmRSS")
    action(*arguments)
    return memory_bytes("VmHWM") - before


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
