"""The rate that time under the GIL allows one process, however many cores it has."""

from __future__ import annotations

import math
import os
import random
import resource
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorstore_ckpt as tc

from . import report
from .measure import cpu_seconds, in_turns, remove, seconds
from .models import MODELS, State, check_exact, raw_bytes, weights

_TARGETS = {"Save": 32, "Load": 112}  # GB/s
_TENSORS, _CHUNKS_EACH, _CHUNK_BYTES, _DEFAULT_CHUNK_BYTES = 64, 64, 64, 1 << 20
_MEAN_NAP = 0.0003
_METHODS = f"""
Tiny chunks, the reference: with chunks of {_CHUNK_BYTES} bytes coding is next to nothing, so the CPU time for each is
taken as Python's cost of a chunk. The rate is 1 MiB, the default chunk, over that cost.
Sampled, the check on it: tiny chunks can take shorter paths or share one call, and they leave out most of the cost of
each tensor. So during a real model's save or load, with default chunks, a thread wakes at random and notes whether it
must wait for the GIL. The rate is the model's bytes over the time held. That thread needs an idle core, and its own
delay in waking counts as held, so this rate errs low."""


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _held_seconds(action: Callable[[], object]) -> float:
    """An estimate of how long `action` holds the GIL. The sampler's own delay in waking makes it too high."""
    held, ended = 0.0, False

    def sample() -> None:
        nonlocal held
        while not ended:
            nap, sleeps, start = random.expovariate(1 / _MEAN_NAP), _sleeps(), time.perf_counter()
            time.sleep(nap)
            if _sleeps() - sleeps > 1:  # It slept again, for the GIL. That stands for one nap, and the wait itself.
                held += _MEAN_NAP + time.perf_counter() - start - nap

    def sampled() -> object:
        nonlocal ended
        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            return action()
        finally:
            ended = True
            sampler.join()

    seconds(sampled)
    return held


def _costs(
    cost: Callable[[Callable[[], object]], float], state: State, path: Path, rounds: int, threads: int, **options: Any
) -> list[float]:
    """Of a save and of a load."""

    def save() -> float:
        remove(path)
        return cost(partial(tc.save, state, path, threads=threads, **options))

    found = in_turns({"Save": save, "Load": partial(cost, partial(tc.load, path, threads=threads))}, rounds)
    check_exact("The load", tc.load(path), state)
    return [statistics.median(found[what]) for what in _TARGETS]


def run(folder: Path, rounds: int) -> None:
    path, threads = folder / "state.tsckpt", max(1, len(os.sched_getaffinity(0)) - 1)
    values = np.random.default_rng(0).standard_normal((_TENSORS, _CHUNKS_EACH, _CHUNK_BYTES // 4), np.float32)
    state = {f"layers.{number}.weight": tensor.copy() for number, tensor in enumerate(values)}
    costs = _costs(cpu_seconds, state, path, rounds, threads, chunk_size=_CHUNK_BYTES)
    each_chunk = {"tiny chunks": [cost / (_TENSORS * _CHUNKS_EACH) for cost in costs]}
    for repo in MODELS:
        state = weights(repo)
        costs = _costs(_held_seconds, state, path, rounds, threads)
        each_chunk[f"sampled on {repo}"] = [cost * _DEFAULT_CHUNK_BYTES / raw_bytes(state) for cost in costs]
    report.table(
        f"Time under the GIL for a chunk of 1 MiB, with `threads={threads}`",
        ["", *_TARGETS],
        ([method, *(f"{1e6 * cost:.1f} µs" for cost in costs)] for method, costs in each_chunk.items()),
    )
    print(_METHODS)
    report.targets(
        (
            # No sample at all means a kernel that does not count sleeps, which must not pass for a success.
            (f"{what} in GB/s, {method}", _DEFAULT_CHUNK_BYTES / 1e9 / (cost or math.nan), least)
            for method, costs in each_chunk.items()
            for (what, least), cost in zip(_TARGETS.items(), costs, strict=True)
        ),
        at_least=True,
    )
