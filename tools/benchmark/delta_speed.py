"""Time and memory of a delta, beside ZipNN's. Both read the base from its file."""

from __future__ import annotations

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch

import tensorstore_ckpt as tc
from tensorstore_ckpt.codecs import residual

from . import report
from .delta_sizes import SMOLLM_BASE, as_bytes, zipnn_delta
from .measure import added_peak, flush, in_new_process, median_ratio, remove, seconds
from .models import SMOLLM, State, check_exact, raw_bytes, weights, weights_path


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


def run(folder: Path, rounds: int) -> None:
    state, foreign, ours = weights(SMOLLM), weights_path(SMOLLM_BASE), folder / "base.tsckpt"
    tc.convert(foreign, ours)
    contenders = {
        "**ours**, base in safetensors": (lambda path: tc.save(state, path, base=foreign), tc.load),
        "ZipNN, base in safetensors": (
            lambda path: _save_zipnn(state, path),
            lambda path: _load_zipnn(list(state), path),
        ),
        "ours, base compressed in our format": (lambda path: tc.save(state, path, base=ours), tc.load),
    }
    saves, loads, path = defaultdict(list), defaultdict(list), folder / "delta"
    for turn in range(rounds + 1):
        for name, (save, load) in contenders.items():
            remove(path)
            took = seconds(save, path), seconds(load, path)
            if turn == 0:
                check_exact(name, load(path), state)
            else:
                saves[name].append(took[0])
                loads[name].append(took[1])
    report.table(
        f"SmolLM2-135M to its Instruct, with the residual codec in {residual.implementation_name()}",
        ["", "Durable save", "Warm load"],
        (
            [name, *(f"{1000 * statistics.median(times[name]):.0f} ms" for times in (saves, loads))]
            for name in contenders
        ),
    )
    first, second, _ = contenders
    peaks = in_new_process(_peaks, folder)
    report.targets(
        [
            ("Save against ZipNN's delta", median_ratio(saves[first], saves[second]), 1),
            ("Load against ZipNN's delta", median_ratio(loads[first], loads[second]), 1),
            ("Peak of a save beyond the state, MB", peaks[0] / 1e6, 300),
            ("Peak of a load beyond the state, MB", peaks[1] / 1e6, 300),
        ]
    )
