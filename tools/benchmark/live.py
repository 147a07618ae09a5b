"""Live weights through a real run, beside a full safetensors file and XOR with zstd."""

from __future__ import annotations

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from numcodecs import zstd

import tensorstore_ckpt as tc

from . import report
from .delta_sizes import as_bytes, bf16, training_steps, xor_bytes
from .measure import flush, median_ratio, remove, seconds, size_of
from .models import SMOLLM, State, check_exact, cloned, copy_into, raw_bytes

_VERSIONS = 200


def _bytes_read() -> int:
    """By all the threads of this process, from any file."""
    return int(Path("/proc/self/io").read_text().split()[1])


def _plain_copy(target: State, state: State) -> None:
    for name, tensor in state.items():
        np.copyto(as_bytes(target[name]), as_bytes(tensor))


def _save_safetensors(model: Any, path: Path) -> None:
    safetensors.torch.save_file(bf16(model), path)
    flush(path)


def _save_xor(model: Any, old: State, path: Path) -> None:
    with path.open("wb") as file:
        for name, tensor in bf16(model).items():
            frame = zstd.compress(as_bytes(tensor) ^ as_bytes(old[name]), 1)
            file.write(len(frame).to_bytes(8, "little") + frame)
    flush(path)


def _apply_xor(state: State, path: Path) -> None:
    with path.open("rb") as file:
        for values in map(as_bytes, state.values()):
            values ^= np.frombuffer(zstd.decompress(file.read(int.from_bytes(file.read(8), "little"))), np.uint8)


def _peers(model: Any, old: State, folder: Path) -> dict[str, float]:
    new, spare, whole, xor = bf16(model), cloned(old), folder / "whole.safetensors", folder / "xor"
    found = {"xor publish": seconds(_save_xor, model, old, xor), "xor update": seconds(_apply_xor, spare, xor)}
    check_exact("XOR with zstd", spare, new)
    found["whole publish"] = seconds(_save_safetensors, model, whole)
    found["whole update"] = seconds(lambda: copy_into(spare, safetensors.torch.load_file(whole)))
    found["copy"] = seconds(_plain_copy, spare, new)
    found |= {"xor bytes": size_of(xor), "whole bytes": size_of(whole), "planes bytes": xor_bytes(old, new)}
    found["grouped bytes"] = len(tc.dumps(new, base=old))
    found["changed"] = sum(int((new[name] != old[name]).sum()) for name in new) / (raw_bytes(new) / 2)
    remove(whole)
    return found


def _run_rate(rate: float, folder: Path, rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    worker = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    held = {name: parameter.data for name, parameter in worker.named_parameters()}
    follower, found, read, deltas = tc.Follower(folder / "live", worker), defaultdict(list), 0, 0
    with tc.Publisher(folder / "live", "bf16") as publisher:
        publisher.publish(model)
        follower.update()
        for version, _ in enumerate(training_steps(model, _VERSIONS, rate), 2):
            is_timed = version > 1 + _VERSIONS - rounds
            turn = _peers(model, held, folder) if is_timed else {}
            turn["publish"] = seconds(publisher.publish, model)
            before = _bytes_read()
            turn["fetch"], turn["pause"] = seconds(follower.fetch), seconds(follower.update)
            read += _bytes_read() - before
            turn["update"] = turn["fetch"] + turn["pause"]
            turn["bytes"] = size_of(folder / f"live/delta-{version:08}.tsckpt")
            deltas += turn["bytes"]
            for name, value in turn.items() if is_timed else ():
                found[name].append(value)
    check_exact("The follower", held, bf16(model))
    remove(folder / "live")

    def row(label: str, key: str, pause: str) -> list[str]:
        times = (report.median_milliseconds(found[name]) for name in (f"{key}publish", f"{key}update", pause))
        return [label, *times, f"{statistics.median(found[f'{key}bytes']) / 1e6:.2f} MB"]

    changed, copy = statistics.median(found["changed"]), report.median_milliseconds(found["copy"])
    report.table(
        f"A rate of {rate:g}: {changed:.2%} of the values change, and a plain copy takes {copy}",
        ["", "Durable publish", "Update", "Of that, the pause", "Size"],
        [
            row("**ours**", "", "pause"),
            row("XOR, zstd", "xor ", "xor update"),
            row("safetensors", "whole ", "whole update"),
        ],
    )
    ratios = [
        ("`publish` against a plain copy", "publish", "copy", 4),
        ("`update` against a plain copy", "update", "copy", 3),
        ("Its pause against a plain copy", "pause", "copy", 1),
        ("Bytes against the grouped residual's", "bytes", "grouped bytes", 1.5),
        ("Bytes against XOR's", "bytes", "xor bytes", 1),
        ("Bytes against XOR's by byte plane", "bytes", "planes bytes", 1),
    ]
    rows = [(what, median_ratio(found[ours], found[theirs]), limit) for what, ours, theirs, limit in ratios]
    report.targets([*rows, (f"Bytes read over {_VERSIONS} versions, against their deltas'", read / deltas, 1.05)])


def run(folder: Path, rounds: int) -> None:
    for rate in (1e-6, 1e-5):
        _run_rate(rate, folder, rounds)
