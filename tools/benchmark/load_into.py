"""Filling a live transformers model from a warm file, beside safetensors' `load_model`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import tensorstore_ckpt as tc

from . import report
from .devices import seconds_on
from .measure import flush, in_turns, median_ratio, remove
from .models import MODELS, check_exact, cloned, live_model


def compare(label: str, model: torch.nn.Module, device: str, folder: Path, rounds: int) -> None:
    expected, ours, theirs = cloned(model.state_dict()), folder / "model.tsckpt", folder / "model.safetensors"
    tc.save(model.state_dict(), ours)
    safetensors.torch.save_model(model, str(theirs))
    flush(theirs)
    load_model = partial(safetensors.torch.load_model, model, theirs, device=device)
    contenders = {
        "**ours**, `load_into`": partial(tc.load_into, model, ours),
        "safetensors, `load_model`": load_model,
        "safetensors, `load_model` with pread": partial(load_model, backend="pread"),
    }

    def turn(name: str, fill: Callable[[], object]) -> float:
        for tensor in model.state_dict().values():
            tensor.zero_()  # Or a load that did nothing would pass the check.
        took = seconds_on(device, fill)
        check_exact(name, model.state_dict(), expected)
        return took

    times = in_turns({name: partial(turn, name, fill) for name, fill in contenders.items()}, rounds)
    remove(ours)
    remove(theirs)
    report.timings(f"A warm load into a live model: {label}, on {device}", times)
    first, second, _ = times.values()
    report.targets([("`load_into` against `load_model`", median_ratio(first, second), 1)])


def run(folder: Path, rounds: int) -> None:
    for repo in MODELS:
        compare(repo, live_model(repo), "cpu", folder, rounds)
