"""Memory for a large safetensors folder on its way into our format and out again, each way in a new process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorstore_ckpt as tc

from . import report
from .measure import in_new_process, memory_bytes, remove
from .memory import write_safetensors

_SHARD_BYTES = 1_000_000_000


def _convert(source: Path, target: Path, options: dict[str, Any]) -> int:
    tc.convert(source, target, **options)
    return memory_bytes("VmHWM")


def run(folder: Path, rounds: int) -> None:
    single, before, ours, after = (folder / name for name in ("big.safetensors", "before", "big.tsckpt", "after"))
    sharded = {"format": "safetensors", "max_shard_size": _SHARD_BYTES}
    write_safetensors(single)
    total = tc.convert(single, before, **sharded).raw_bytes
    remove(single)
    with tc.open(before) as checkpoint:
        largest = max(tensor.nbytes for tensor in checkpoint.values())
    peaks = [in_new_process(_convert, before, ours, {}), in_new_process(_convert, ours, after, sharded)]
    assert tc.diff(before, after).equal
    for path in (before, ours, after):
        remove(path)
    report.table(
        f"Memory for a safetensors folder of {total / 1e9:.1f} GB whose largest tensor has {report.megabytes(largest)}",
        ["In, whole process", "Out, whole process"],
        [list(map(report.megabytes, peaks))],
    )
    report.targets([("Peak of converting in and out, MB", max(peaks) / 1e6, round(300 + largest / 1e6))])
