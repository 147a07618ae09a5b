"""Size against quality for each lossy setting, and the accuracy of `estimate`."""

from __future__ import annotations

import io
import math
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers

import tensorstore_ckpt as tc

from . import report
from .measure import remove, seconds
from .models import DISTILBERT, SMOLLM, State, weights

_SETTINGS: tuple[dict[str, Any], ...] = (
    {"dtype": "bf16"},
    {"dtype": "fp16"},
    {"dtype": "fp8"},
    {"bits": 8},
    {"bits": 8, "group_size": "channel"},
    {"bits": 4},
    {"bits": 4, "group_size": 32},
    {"bits": 2},
    {"prune": 0.1},
    {"prune": 0.1, "exclude": "*norm*"},
    {"prune": 0.3, "exclude": "*norm*"},
    {"prune": 0.3, "prune_scope": "model"},
    {"prune_below": 0.02},
)


def _quality() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[:, :1024]
    state: State = {name: tensor.clone() for name, tensor in model.named_parameters()}

    def measure(rules: list[tc.Rule]) -> tuple[float, float, float, State]:
        stream = io.BytesIO()
        saved = tc.save(state, stream, rules=rules)
        loaded = tc.loads(stream.getvalue(), dtype="float32")
        model.load_state_dict(loaded, strict=False)
        with torch.no_grad():
            loss = model(tokens, labels=tokens).loss.item()
        worst = max((error.relative_error for error in saved.losses.values()), default=0)
        return saved.stored_bytes / saved.raw_bytes, worst, loss, loaded

    size, _, exact, _ = measure([])
    rows, targets = [["Lossless", f"{size:.3f}", "0", f"{exact:.4f}", ""]], []
    for options in _SETTINGS:
        size, worst, loss, loaded = measure([tc.Rule("*", **options)])
        rise = 100 * math.expm1(loss - exact)
        label = ", ".join(f"{key}={value!r}" for key, value in options.items())
        change = f"{rise:+.2f}%" if rise < 1000 else f"{rise / 100 + 1:.2g} times"
        rows.append([f"`{label}`", f"{size:.3f}", f"{worst:.2%}", f"{loss:.4f}", change])
        if list(options) == ["bits"]:
            targets.append((f"Size at {label}", size, {8: 0.29, 4: 0.16, 2: 0.10}[options["bits"]]))
        if options == {"bits": 8}:
            targets += [("Worst L2 error at bits=8", worst, 0.02), ("Rise in perplexity at bits=8, %", rise, 1)]
        if "prune_scope" in options:
            zeros = sum(int((tensor == 0).sum()) for tensor in loaded.values()) / sum(map(torch.numel, loaded.values()))
            targets.append(("Miss of the fraction pruned over the model", abs(zeros - options["prune"]), 0.001))
    heading = ["`Rule('*', ...)`", "Size", "Worst L2 error", "Loss", "Perplexity"]
    report.table(f"{SMOLLM} as fp32, on the first 1024 tokens of the Apache licence", heading, rows)
    report.targets(targets)


def _estimates(folder: Path, rounds: int) -> None:
    rows, targets, path = [], [], folder / "state.tsckpt"
    for repo in (SMOLLM, DISTILBERT):
        state, estimating, saving = weights(repo), [], []
        for _ in range(rounds):
            remove(path)
            saving.append(seconds(tc.save, state, path))
            estimating.append(seconds(tc.estimate, state))
        misses = {
            codec: cost.stored_bytes / len(tc.dumps(state, codec=codec)) - 1
            for codec, cost in tc.estimate(state).codecs.items()
        }
        time_share = statistics.median(estimating) / statistics.median(saving)
        rows.append([repo, *(f"{miss:+.2%}" for miss in misses.values()), f"{time_share:.3f}"])
        targets += [("Worst miss of the estimate", max(map(abs, misses.values())), 0.03), ("Its time", time_share, 0.1)]
    report.table("Error of the estimated size", ["", *misses, "Time against a save"], rows)
    report.targets(targets)


def run(folder: Path, rounds: int) -> None:
    _quality()
    _estimates(folder, rounds)
