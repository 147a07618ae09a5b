"""The disk that a run of 10 kept steps takes, of which the last 2 are resumable."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

import tensorstore_ckpt as tc

from . import report
from .measure import remove, size_of
from .models import SMOLLM, check_exact, cloned, token_rows

_KEPT, _RESUMABLE, _UPDATES_BETWEEN = 10, 2, 2
_EXACT, _ROUNDED = "trimmed, no bit lost", "trimmed, with rounded moments"


def _saved_by_torch(state: Any, path: Path) -> int:
    torch.save(state, path)
    nbytes = size_of(path)
    remove(path)
    return nbytes


def run(folder: Path, rounds: int) -> None:
    """Sizes are the same in every round, so there is one."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    rules = {_EXACT: [], _ROUNDED: [tc.Rule.for_moments()]}
    keep = {"keep_last": _RESUMABLE, "keep_every": 1, "trim_older_to": "model"}
    untrimmed = 0
    with contextlib.ExitStack() as stack:
        runs = {
            name: stack.enter_context(tc.CheckpointManager(folder / f"run-{number}", rules=rules[name], **keep))
            for number, name in enumerate(rules)
        }
        for step, rows in enumerate(token_rows(_KEPT * _UPDATES_BETWEEN).split(_UPDATES_BETWEEN), 1):
            for row in rows:
                model(input_ids=row[None], labels=row[None]).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            state = tc.capture(model=model, optimizer=optimizer)
            reports = {name: manager.save(step, state) for name, manager in runs.items()}
            untrimmed += reports[_EXACT].stored_bytes
            if step == 1:
                first = cloned(state["model"])
    for name, manager in runs.items():
        check_exact(f"The first step, {name},", manager.load(1)["model"], first)
        check_exact(f"The last step, {name},", manager.load(prefix="model"), state["model"])
    # A file of torch.save has the same size at every step.
    whole, weights = (_saved_by_torch(part, folder / "step.pt") for part in (state, {"model": state["model"]}))
    stock, by_hand = _KEPT * whole, _RESUMABLE * whole + (_KEPT - _RESUMABLE) * weights
    sizes = {"`torch.save`": stock, "`torch.save`, trimmed by hand": by_hand, "Ours, untrimmed": untrimmed}
    sizes |= {f"Ours, {name}": size_of(manager.path(1).parent) for name, manager in runs.items()}
    for manager in runs.values():
        remove(manager.path(1).parent)
    report.table(
        f"SmolLM2-135M in fp32 with AdamW: {_KEPT} steps, {_UPDATES_BETWEEN} updates apart, {_RESUMABLE} resumable",
        ["", "Size", "Of `torch.save`", "Of trimming by hand"],
        (
            [name, f"{size / 1e9:.2f} GB", f"{size / stock:.3f}", f"{size / by_hand:.3f}"]
            for name, size in sizes.items()
        ),
    )
    limits = {_EXACT: 0.40, _ROUNDED: 0.33}
    report.targets(
        (f"A run, {name}, against torch.save", sizes[f"Ours, {name}"] / stock, limits[name]) for name in runs
    )
