"""One step of training with rounded moments: its size and its time, beside an exact save and `torch.save`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import tensorstore_ckpt as tc

from . import report
from .measure import flush, in_turns, median_ratio, remove, seconds, size_of
from .models import SMOLLM, check_exact, token_rows

_STEPS = 8


def _trained() -> dict[str, Any]:
    """Training fills the low bits of the weights, which the Hub's bfloat16 leaves zero."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for row in token_rows(_STEPS):
        model(input_ids=row[None], labels=row[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _torch_save(state: Any, path: Path) -> None:
    torch.save(state, path)
    flush(path)


def _turn(save: Callable[[Path], object], path: Path) -> tuple[float, int]:
    remove(path)
    return seconds(save, path), size_of(path)


def run(folder: Path, rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    state, rule = _trained(), tc.Rule.for_moments()
    rounded, path = f"Moments rounded to {rule.mantissa_bits} bits", folder / "rounded.tsckpt"
    turns = {
        "Exact": partial(_turn, partial(tc.save, state), folder / "exact.tsckpt"),
        rounded: partial(_turn, partial(tc.save, state, rules=rule), path),
    }
    found = {"torch.save, with a flush, once": [_turn(partial(_torch_save, state), folder / "step.pt")]}
    remove(folder / "step.pt")
    found |= in_turns(turns, rounds)
    check_exact("The rounded step", tc.load(path, prefix="model"), state["model"])
    times, sizes = ({name: [turn[at] for turn in each] for name, each in found.items()} for at in (0, 1))
    stock = next(iter(sizes.values()))[0]
    rows = [
        [name, report.megabytes(size), f"{size / stock:.3f}", report.median_milliseconds(times[name])]
        for name, (size, *_) in sizes.items()
    ]
    report.table(f"SmolLM2-135M in fp32 with AdamW, after {_STEPS} steps", ["", "Size", "Share", "Save"], rows)
    report.targets(
        [
            ("The rounded step against torch.save's size", sizes[rounded][0] / stock, 0.45),
            ("The rounded save against the exact one's time", median_ratio(times[rounded], times["Exact"]), 1),
        ]
    )
