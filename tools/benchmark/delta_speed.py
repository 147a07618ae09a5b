"""Time and memory of a delta, beside ZipNN's and a plain checkpoint. Each reads the base from its file."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch

import tensorstore_ckpt as tc
from tensorstore_ckpt.codecs import residual

from . import report
from .delta_sizes import SMOLLM_BASE, SST2, as_bytes, zipnn_delta
from .measure import added_peak, flush, in_new_process, in_turns, median_ratio, remove, seconds
from .models import DISTILBERT, SMOLLM, State, check_exact, raw_bytes, weights, weights_path

_FOREIGN, _OWN = "base in safetensors", "base compressed in our format"
_ZIPNN, _PLAIN = f"ZipNN, {_FOREIGN}", "ours, with no base"


def _save_zipnn(state: State, path: Path) -> None:
    with path.open("wb") as file, safetensors.safe_open(weights_path(SMOLLM_BASE), "pt", backend="pread") as base:
        for name, tensor in state.items():
            frame = zipnn_delta(tensor).compress(
                as_bytes(tensor).data, delta_second_data=as_bytes(base.get_tensor(name)).data
            )
            file.write(len(frame).to_bytes(8, "little"))
            file.write(frame)
    flush(path)


def _load_zipnn(names: list[str], path: Path) -> State:
    state = {}
    with path.open("rb") as file, safetensors.safe_open(weights_path(SMOLLM_BASE), "pt", backend="pread") as base:
        for name in names:
            old, frame = base.get_tensor(name), file.read(int.from_bytes(file.read(8), "little"))
            state[name] = np.frombuffer(
                zipnn_delta(old).decompress(frame, delta_second_data=as_bytes(old).data), np.uint8
            )
    return state


def _peaks(folder: Path) -> tuple[int, int]:
    state, base = weights(SMOLLM), weights_path(SMOLLM_BASE)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        saving = added_peak(lambda: tc.save(state, f"{scratch}/delta", base=base))
        return saving, added_peak(tc.load, f"{scratch}/delta") - raw_bytes(state)


def _run_pair(base: str, tuned: str, folder: Path, rounds: int) -> None:
    state, path = weights(tuned), folder / "delta"
    bases = {f"**ours**, {_FOREIGN}": weights_path(base), f"ours, {_OWN}": folder / "base.tsckpt"}
    tc.convert(*bases.values())
    contenders = {
        name: (partial(tc.save, state, base=file), tc.load) for name, file in (bases | {_PLAIN: None}).items()
    }
    if tuned == SMOLLM:  # ZipNN needs the same tensors in both.
        contenders[_ZIPNN] = (partial(_save_zipnn, state), partial(_load_zipnn, list(state)))
    unchecked = set(contenders)

    def turn(name: str, save: Callable[[Path], object], load: Callable[[Path], State]) -> tuple[float, float]:
        remove(path)
        took = seconds(save, path), seconds(load, path)
        if name in unchecked:
            check_exact(name, load(path), state)
            unchecked.remove(name)
        return took

    found = in_turns({name: partial(turn, name, *steps) for name, steps in contenders.items()}, rounds)
    saves, loads = ({name: [pair[place] for pair in found[name]] for name in found} for place in (0, 1))
    report.table(
        f"{base} to {tuned}, with the residual codec in {residual.implementation_name()}",
        ["", "Durable save", "Warm load"],
        ([name, *(report.median_milliseconds(times[name]) for times in (saves, loads))] for name in contenders),
    )
    rows = []
    for what, times, limit in (("Save", saves, 1.8), ("Load", loads, 2.5)):
        for name, kind in zip(bases, (_FOREIGN, _OWN), strict=True):
            rows.append((f"{what} against a plain one, {kind}", median_ratio(times[name], times[_PLAIN]), limit))
            if kind == _FOREIGN and _ZIPNN in times:
                rows.append((f"{what} against ZipNN's delta", median_ratio(times[name], times[_ZIPNN]), 1))
    report.targets(rows)


def run(folder: Path, rounds: int) -> None:
    _run_pair(SMOLLM_BASE, SMOLLM, folder, rounds)
    saving, loading = in_new_process(_peaks, folder)
    report.targets(
        [
            ("Peak of a save beyond the state, MB", saving / 1e6, 300),
            ("Peak of a load beyond the state, MB", loading / 1e6, 300),
        ]
    )
    _run_pair(DISTILBERT, SST2, folder, rounds)
