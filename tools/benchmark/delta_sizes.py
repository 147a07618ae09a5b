"""Deltas, beside ZipNN's and XOR with zstd: fine-tunes, steps of a real run, and a mostly frozen model."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numcodecs import zstd
from zipnn import ZipNN

import tensorstore_ckpt as tc

from . import report
from .models import DISTILBERT, SMOLLM, State, check_exact, raw_bytes, weights

SMOLLM_BASE = "HuggingFaceTB/SmolLM2-135M"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def as_bytes(tensor: Any) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()


def zipnn_delta(tensor: Any) -> ZipNN:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return ZipNN(input_format="byte", bytearray_dtype=dtype, delta_compressed_type="byte")


def _counterpart(name: str, tensor: Any, base: State) -> Any:
    return as_bytes(base[name] if name in base else torch.zeros_like(tensor))


def _zipnn_bytes(old: State, new: State) -> int:
    total = 0
    for name, tensor in new.items():
        base = _counterpart(name, tensor, old).tobytes()
        frame = zipnn_delta(tensor).compress(as_bytes(tensor).tobytes(), delta_second_data=base)
        restored = zipnn_delta(tensor).decompress(frame, delta_second_data=base)
        check_exact("ZipNN's delta", {name: np.frombuffer(restored, np.uint8)}, {name: tensor})
        total += len(frame)
    return total


def xor_bytes(old: State, new: State) -> int:
    total = 0
    for name, tensor in new.items():
        base = _counterpart(name, tensor, old).reshape(-1, tensor.itemsize)
        frames = [zstd.compress(plane.copy(), 3) for plane in (as_bytes(tensor).reshape(base.shape) ^ base).T]
        planes = np.stack([np.frombuffer(zstd.decompress(frame), np.uint8) for frame in frames], axis=1)
        check_exact("XOR with zstd", {name: planes ^ base}, {name: tensor})
        total += sum(map(len, frames))
    return total


def _size_row(label: str, old: State, new: State) -> tuple[list[str], float]:
    base = tc.dumps(old)
    delta = tc.dumps(new, base=base)
    check_exact("Our delta", tc.loads(delta, base=base), new)
    sizes = [
        size / raw_bytes(new) for size in (len(tc.dumps(new)), _zipnn_bytes(old, new), xor_bytes(old, new), len(delta))
    ]
    return [label, *(f"{size:.4f}" for size in sizes)], sizes[-1]


def training_steps(model: Any, steps: int, rate: float = 1e-5) -> Iterator[torch.optim.Optimizer]:
    """Real AdamW steps on the text of the licence, with fp32 weights."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[0]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    starts = torch.randint(len(tokens) - 64, (steps, 2), generator=torch.Generator().manual_seed(0))
    for step_starts in starts:
        batch = torch.stack([tokens[start : start + 64] for start in step_starts])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        yield optimizer


def bf16(model: Any) -> State:
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def _with_moments(model: Any, optimizer: torch.optim.Optimizer) -> State:
    """One layer in five: the whole state would be 1.6 GB."""
    state = {}
    for name, parameter in model.named_parameters():
        if ".layers." in name and int(name.split(".")[2]) % 5 == 0:
            moments = optimizer.state[parameter]
            state |= {name: parameter.detach(), f"{name}.m": moments["exp_avg"], f"{name}.v": moments["exp_avg_sq"]}
    return copy.deepcopy(state)


def _run_pairs() -> Iterator[tuple[str, State, State, float | None]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    # The published weights are exact bf16 values, so the first steps change fewer of them than later ones do.
    warm_up, published = 20, bf16(model)
    for step, optimizer in enumerate(training_steps(model, warm_up + 20), 1 - warm_up):
        if step == 0:
            start, start_with_moments = bf16(model), _with_moments(model, optimizer)
            yield "SmolLM2 as bf16, published and 20 AdamW steps on", published, start, 0.03
        elif step == 1:
            yield "The same run, steps 20 and 21", start, bf16(model), 0.01
    yield "The same run, steps 20 and 40", start, bf16(model), 0.03
    yield "The same as fp32, with Adam's moments", start_with_moments, _with_moments(model, optimizer), None

    model.requires_grad_(False).model.layers[-1].requires_grad_(True)
    start = bf16(model)
    for _ in training_steps(model, 5):
        pass
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    with tc.open(tc.dumps(bf16(model), base=start), base=start) as checkpoint:
        stored = sum(checkpoint[name].stored_bytes for name in frozen)
    yield f"Only the last layer trained ({stored} bytes for {len(frozen)} frozen tensors)", start, bf16(model), None


def run(folder: Path, rounds: int) -> None:
    def pairs() -> Iterator[tuple[str, State, State, float | None]]:
        yield "SmolLM2-135M to its Instruct (bf16)", weights(SMOLLM_BASE), weights(SMOLLM), 0.47
        yield "distilbert to its SST-2 fine-tune (fp32)", weights(DISTILBERT), weights(SST2), 0.55
        yield from _run_pairs()

    rows, targets = [], []
    for label, old, new, limit in pairs():
        row, size = _size_row(label, old, new)
        rows.append(row)
        targets += [(label, size, limit)] if limit else []
    report.table("Delta size as a fraction of the raw bytes", ["", "No base", "ZipNN", "XOR, zstd", "**Ours**"], rows)
    report.targets(targets)
