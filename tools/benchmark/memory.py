"""Memory on checkpoints far larger than what we hold of them. Each step runs in a new process, with no torch."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

import tensorstore_ckpt as tc

from . import report
from .measure import added_peak, in_new_process, memory_bytes, remove

_COLUMNS = 4096
# 4.3 GB of fp32: one tensor of 537 MB, and 56 of 67 MB.
_ROWS = (32768, *[4096] * 56)
_TARGETS = ("big.tsckpt", "big.zarr", "big.h5")


def write_safetensors(path: Path) -> None:
    header, position = {}, 0
    for number, rows in enumerate(_ROWS):
        end = position + rows * _COLUMNS * 4
        header[f"layer{number}"] = {"dtype": "F32", "shape": [rows, _COLUMNS], "data_offsets": [position, end]}
        position = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    block = np.random.default_rng(0).standard_normal((4096, _COLUMNS), np.float32) * 0.02
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(sum(_ROWS) // len(block)):
            file.write(block)


def _convert(source: Path, target: Path) -> int:
    tc.convert(source, target)
    return memory_bytes("VmHWM")


def _stream(path: Path) -> int:
    with tc.open(path) as checkpoint:
        total = sum(array.nbytes for _, array in checkpoint.stream())
    assert total == sum(_ROWS) * _COLUMNS * 4
    return memory_bytes("VmHWM")


def _map_one_row(path: Path) -> int:
    def read() -> None:
        with tc.open(path) as checkpoint:
            assert checkpoint["w"].mmap()[70_000].sum() == _COLUMNS

    return added_peak(read)


def run(folder: Path, rounds: int) -> None:
    source, largest = folder / "big.safetensors", max(_ROWS) * _COLUMNS * 4
    write_safetensors(source)
    rows, peaks, mapped = [], [], []
    for name in _TARGETS:
        target = folder / name
        peaks += [in_new_process(_convert, source, target), in_new_process(_stream, target)]
        remove(target)
        tc.save({"w": np.broadcast_to(np.float32(1), (125_000, _COLUMNS))}, target, codec="none")
        mapped.append(in_new_process(_map_one_row, target))
        remove(target)
        rows.append([f"`*{target.suffix}`", *map(report.megabytes, peaks[-2:]), f"{mapped[-1] / 1e6:.1f} MB"])
    remove(source)
    report.table(
        f"Memory for 4.3 GB of fp32 whose largest tensor has {report.megabytes(largest)}",
        ["", "Convert, whole process", "Stream, whole process", "Map 2 GB, read a row, added"],
        rows,
    )
    report.targets(
        [
            ("Peak beyond the largest tensor, MB", (max(peaks) - largest) / 1e6, 300),
            ("Mapping, MB", max(mapped) / 1e6, 20),
        ]
    )
