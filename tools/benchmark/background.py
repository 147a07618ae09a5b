"""What a background save and a training loop cost each other: the stall, and then the GIL."""

from __future__ import annotations

import itertools
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import tensorstore_ckpt as tc

from . import report
from .devices import seconds_on
from .measure import in_turns, median_ratio, remove
from .models import MODELS, State, check_exact, cloned, copy_into, raw_bytes, weights

_FILES = {"Single file": "state.tsckpt", "Directory": "state.zarr", "HDF5": "state.h5"}
_ASYNC, _MANAGER = "`save_async`", "`background=True`"
_COPY, _DCP = "a copy into used memory (`copy_`)", "torch.distributed.checkpoint, `async_save`"
_SECONDS_ALONE = 0.2


def stalls(label: str, state: State, device: str, folder: Path, rounds: int) -> None:
    """Each contender runs alone: its background work ends before the next one starts."""
    target = {name: torch.empty(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for name, t in state.items()}
    path, steps, futures, times = folder / "async.tsckpt", itertools.count(), [], defaultdict(list)

    def turn(name: str, start: Callable[[], Any]) -> None:
        times[name].append(seconds_on(device, start))
        run.wait()
        while futures:
            futures.pop().result()
        remove(folder / "dcp")

    with tc.CheckpointManager(folder / "run", keep_last=1, background=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # That there is no process group.
        contenders = {
            _ASYNC: lambda: futures.append(tc.save_async(state, path)),
            _MANAGER: lambda: run.save(next(steps), state),
            _COPY: lambda: copy_into(target, state),
            "a copy into new memory (`clone`)": lambda: cloned(state),
            _DCP: lambda: futures.append(dcp.async_save(state, checkpoint_id=folder / "dcp", no_dist=True)),
        }
        in_turns({name: partial(turn, name, start) for name, start in contenders.items()}, rounds)
        check_exact(_MANAGER, run.load(), state)
    check_exact(_ASYNC, tc.load(path), state)
    remove(folder / "run")
    remove(path)
    later = {name: found[1:] for name, found in times.items()}
    report.table(
        f"The stall of a background save: {label}, {report.megabytes(raw_bytes(state))} on {device}",
        ["", "First", "Later"],
        ([name, report.milliseconds(times[name][0]), report.median_milliseconds(later[name])] for name in times),
    )
    report.targets(
        (f"Stall of {ours} against {peer}", median_ratio(later[ours], later[peer]), limit)
        for peer, limit in ((_COPY, 1.1), (_DCP, 1))
        for ours in (_ASYNC, _MANAGER)
    )


def _spin(done: Callable[[], bool]) -> float:
    """Laps of pure Python in a second. It gives up the GIL only when it is made to."""
    laps, start = 0, time.perf_counter()
    while True:
        for _ in range(10_000):
            pass
        laps += 1
        if done():
            return laps / (time.perf_counter() - start)


def _spin_alone() -> float:
    end = time.perf_counter() + _SECONDS_ALONE
    return _spin(lambda: time.perf_counter() > end)


def _beside_python(repo: str, state: State, folder: Path, rounds: int) -> None:
    speeds = defaultdict(list)

    def turn(container: str, busy: bool) -> float:
        remove(folder / _FILES[container])
        pending = tc.save_async(state, folder / _FILES[container], threads=1)
        start = time.perf_counter()
        if busy:
            speeds[container].append(_spin(pending.done))
        pending.result()
        return time.perf_counter() - start

    turns = {key: partial(turn, *key) for key in itertools.product(_FILES, (False, True))}
    found = in_turns(turns | {"alone": _spin_alone}, rounds)
    for container, file in _FILES.items():
        check_exact(container, tc.load(folder / file), state)
        remove(folder / file)
    report.table(
        f"A background save with `threads=1`, from the end of its stall: {repo}",
        ["", "Interpreter idle", "Beside a busy Python thread"],
        ([each, *(report.median_milliseconds(found[each, busy]) for busy in (False, True))] for each in _FILES),
    )
    report.targets(
        (f"{each}, busy against idle", median_ratio(found[each, True], found[each, False]), 1.5) for each in _FILES
    )
    report.targets(
        ((f"{each}, that thread's speed", median_ratio(speeds[each][1:], found["alone"]), 0.9) for each in _FILES),
        at_least=True,
    )


def run(folder: Path, rounds: int) -> None:
    for repo in MODELS:
        state = weights(repo)
        stalls(repo, state, "cpu", folder, rounds)
        _beside_python(repo, state, folder, rounds)
