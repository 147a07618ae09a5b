"""Whole checkpoints of real models: size, durable save, warm and cold load, one tensor, peak memory."""

from __future__ import annotations

import statistics
from collections import defaultdict
from pathlib import Path

import zarr

from . import limits, report
from .contenders import (
    CONTENDERS,
    FASTEST,
    H5PY,
    OURS,
    OURS_DIRECTORY,
    OURS_HDF5,
    OURS_RAW,
    SAFETENSORS,
    ZARR,
    ZIPNN,
    Contender,
)
from .measure import added_peak, evict, in_new_process, median_ratio, remove, seconds, size_of
from .models import DISTILBERT, MODELS, SMOLLM, State, check_exact, raw_bytes, weights

_ONE_TENSOR = {
    SMOLLM: "model.layers.15.mlp.up_proj.weight",
    DISTILBERT: "distilbert.transformer.layer.3.ffn.lin1.weight",
}
_TIMINGS = ("Durable save", "Warm load", "Cold load", "Open, read one")


def _peaks(contender: Contender, repo: str, path: Path) -> tuple[int, int]:
    original = weights(repo)  # It stays alive, so that the load cannot reuse its memory.
    loading = added_peak(contender.load, path)
    remove(path)
    return added_peak(contender.save, contender.prepare(original), path), loading


def _check_stock_zarr(folder: Path, state: State) -> None:
    with zarr.storage.ZipStore(folder / OURS.file) as archive:
        for store in (archive, folder / OURS_DIRECTORY.file):
            arrays = zarr.open_group(store, mode="r").arrays()
            check_exact("zarr-python, on our files,", {name: array[...] for name, array in arrays}, state)


def _run_model(repo: str, folder: Path, rounds: int) -> None:
    state = weights(repo)
    times: dict[tuple[Contender, str], list[float]] = defaultdict(list)
    for turn in range(rounds + 1):  # The first turn warms up, and checks the values.
        for contender in CONTENDERS if turn % 2 else reversed(CONTENDERS):
            path = folder / contender.file
            remove(path)
            save = seconds(contender.save, contender.prepare(state), path)
            evict(path)
            cold = seconds(contender.load, path)
            warm = seconds(contender.load, path)
            one = seconds(contender.read_one, path, _ONE_TENSOR[repo])
            if turn == 0:
                check_exact(contender.name, contender.load(path), state)
                continue
            for timing, value in zip(_TIMINGS, (save, warm, cold, one), strict=True):
                times[contender, timing].append(value)
    _check_stock_zarr(folder, state)
    write, read = map(report.milliseconds, limits.disk_times(folder / OURS.file, rounds))

    rows, sizes = [], {}
    for contender in CONTENDERS:
        path = folder / contender.file
        sizes[contender] = size_of(path)
        cells = [
            f"{1000 * statistics.median(times[contender, timing]):.{1 if timing == _TIMINGS[-1] else 0}f} ms "
            f"({median_ratio(times[contender, timing], times[SAFETENSORS, timing]):.2f})"
            for timing in _TIMINGS
        ]
        peaks = map(report.megabytes, in_new_process(_peaks, contender, repo, path))
        rows.append([contender.name, f"{sizes[contender] / raw_bytes(state):.3f}", *cells, *peaks])
        remove(path)
    title = f"{repo} ({report.megabytes(raw_bytes(state))}, {len(state)} tensors)"
    report.table(title, ["", "Size", *_TIMINGS, "Save peak", "Load peak"], rows)

    print(f"\nThe disk alone writes our file in {write}, and reads it in {read}.")
    print(f"One thread copies the state into new memory in {report.milliseconds(limits.copy_time(state, rounds))}.")
    print(f"The entropy of the byte planes is {limits.plane_entropy(state):.3f}.")

    def against(peer: Contender, timing: str, ours: Contender = OURS) -> float:
        return median_ratio(times[ours, timing], times[peer, timing])

    def fastest(timing: str) -> Contender:
        return min(SAFETENSORS, FASTEST, key=lambda peer: statistics.median(times[peer, timing]))

    report.targets(
        [
            ("Size against ZipNN", sizes[OURS] / sizes[ZIPNN], 1.02),
            ("Durable save against safetensors", against(SAFETENSORS, "Durable save"), 0.75),
            ("Durable save against ZipNN", against(ZIPNN, "Durable save"), 0.55),
            ("Cold load against safetensors' default", against(SAFETENSORS, "Cold load"), 0.9),
            ("Cold load against safetensors' fastest", against(fastest("Cold load"), "Cold load"), 0.8),
            ("Warm load against ZipNN", against(ZIPNN, "Warm load"), 0.6 if repo == SMOLLM else 0.75),
            ("No codec, durable save against safetensors", against(SAFETENSORS, "Durable save", OURS_RAW), 1),
            ("No codec, warm load against its fastest", against(fastest("Warm load"), "Warm load", OURS_RAW), 1.2),
            ("HDF5 size against h5py", sizes[OURS_HDF5] / sizes[H5PY], 1),
            *((f"HDF5 against h5py: {timing}", against(H5PY, timing, OURS_HDF5), 1 / 3) for timing in _TIMINGS[:3]),
            ("Directory size against zarr-python", sizes[OURS_DIRECTORY] / sizes[ZARR], 1),
            *((f"Directory against zarr-python: {t}", against(ZARR, t, OURS_DIRECTORY), 1 / 4) for t in _TIMINGS[:3]),
        ]
    )


def run(folder: Path, rounds: int) -> None:
    for repo in MODELS:
        _run_model(repo, folder, rounds)
