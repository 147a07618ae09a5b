"""What checkpoints cost a training loop: a long run, and disk space."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import torch

import tensorstore_ckpt as tc

from . import report
from .measure import median_ratio, size_of
from .models import SMOLLM, State, check_exact, raw_bytes, weights

_EARLY, _LATE, _SAMPLES = 100, 10_000, 200


def _early_and_late(folder: Path) -> tuple[list[float], list[float]]:
    """Saves of a young and of an old run, in turns, so that both meet the same disk. A tiny state hides nothing."""
    state = {"weight": torch.randn(64)}
    options = {"keep_last": 5, "keep_every": 10, "keep_best": tc.Best("loss")}

    def save(run: tc.CheckpointManager, step: int) -> float:
        start = time.perf_counter()
        run.save(step, state, {"loss": 1 / step})
        return time.perf_counter() - start

    with tc.CheckpointManager(folder / "a", **options) as young, tc.CheckpointManager(folder / "b", **options) as old:
        for run, steps in ((old, _LATE), (young, _EARLY)):
            for step in range(1, steps):
                save(run, step)
        pairs = [(save(young, _EARLY + more), save(old, _LATE + more)) for more in range(_SAMPLES)]
    return [early for early, _ in pairs], [late for _, late in pairs]


def _frozen_sizes(state: State, folder: Path) -> tuple[float, int, int]:
    """The share that is trained, one full step, and the most that the run took. Its changes are noise, at any step."""
    trained = [name for name in state if ".layers.29.self_attn." in name or "norm" in name]
    state, noise, most = dict(state), torch.Generator().manual_seed(0), 0
    with tc.CheckpointManager(folder, keep_last=10, delta=True) as run:
        for step in range(15):
            for name in trained:
                state[name] = (state[name] + 0.01 * torch.randn(state[name].shape, generator=noise)).bfloat16()
            run.save(step, state)
            most = max(most, size_of(folder))
        check_exact("The last delta", run.load(), state)
        return raw_bytes({name: state[name] for name in trained}) / raw_bytes(state), run.history[0].stored_bytes, most


def _milliseconds(times: list[float]) -> str:
    return f"{1000 * statistics.median(times):.2f} ms"


def run(folder: Path, rounds: int) -> None:
    state = weights(SMOLLM)
    early, late = _early_and_late(folder)
    trained, one, ten = _frozen_sizes(state, folder / "frozen")
    report.table(
        "A long run",
        ["", "Measured"],
        [
            [f"A durable save of a tiny state, from step {_EARLY} on", _milliseconds(early)],
            [f"The same from step {_LATE:,} on, with every tenth step kept", _milliseconds(late)],
            ["One full step of SmolLM2-135M", report.megabytes(one)],
            [f"Ten kept steps and their base, with {trained:.1%} of the weights changing", report.megabytes(ten)],
        ],
    )
    report.targets(
        [
            (f"A save at step {_LATE:,} against step {_EARLY}, with 10% for noise", median_ratio(late, early), 1.1),
            ("Ten kept steps of a mostly frozen model against one", ten / one, 1.2),
        ]
    )
