"""The cost of each tensor: very many tiny ones, against safetensors."""

from __future__ import annotations

import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

from . import report
from .contenders import OURS, SAFETENSORS
from .measure import median_ratio, remove, seconds, size_of
from .models import State, check_exact, raw_bytes

_TENSORS = 100_000
_TARGETS = {"Durable save": 1.3, "Warm load": 1.5, "Open, read one": 1.0}


def tiny_tensors(count: int) -> State:
    """Each has 256 bytes."""
    rows = np.random.default_rng(0).standard_normal((count, 64), np.float32)
    return {f"layers.{number}.weight": row.copy() for number, row in enumerate(rows)}


def run(folder: Path, rounds: int) -> None:
    state, contenders = tiny_tensors(_TENSORS), (OURS, SAFETENSORS)
    times = defaultdict(list)
    for turn in range(rounds + 1):  # The first turn warms up, and checks the values.
        for contender in contenders if turn % 2 else reversed(contenders):
            path = folder / contender.file
            remove(path)
            found = [
                seconds(contender.save, state, path),
                seconds(contender.load, path),
                seconds(contender.read_one, path, f"layers.{_TENSORS // 2}.weight"),
            ]
            if turn == 0:
                check_exact(contender.name, contender.load(path), state)
                continue
            for timing, value in zip(_TARGETS, found, strict=True):
                times[contender, timing].append(value)
    overhead = {each: (size_of(folder / each.file) - raw_bytes(state)) / _TENSORS for each in contenders}
    cells = {key: report.milliseconds(statistics.median(found)) for key, found in times.items()}
    rows = [[each.name, *(cells[each, t] for t in _TARGETS), f"{overhead[each]:.0f}"] for each in contenders]
    report.table(f"{_TENSORS:,} tensors of 256 bytes", ["", *_TARGETS, "Added bytes for each tensor"], rows)
    ratios = [(t, median_ratio(times[OURS, t], times[SAFETENSORS, t]), most) for t, most in _TARGETS.items()]
    report.targets([*ratios, ("Added kB for each tensor", overhead[OURS] / 1000, 1.5)])
