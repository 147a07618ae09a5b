"""What checkpoints cost a training loop: the stall of a background save, a long run, and disk space."""

from __future__ import annotations

import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import tensorstore_ckpt as tc

from . import report
from .measure import median_ratio, remove, seconds, size_of
from .models import SMOLLM, State, check_exact, raw_bytes, weights

_EARLY, _LATE, _SAMPLES = 100, 10_000, 200


def _stalls(state: State, folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each contender runs alone: its background work ends before the next one starts."""
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    stalls, futures = defaultdict(list), []
    with tc.CheckpointManager(folder / "run", keep_last=1, background=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # That there is no process group.
        contenders = {
            "**ours**, `background=True`": lambda step: run.save(step, state),
            "a plain copy (`clone`)": lambda step: {name: tensor.clone() for name, tensor in state.items()},
            "a copy into used memory (`copy_`)": lambda step: [target[name].copy_(state[name]) for name in state],
            "torch.distributed.checkpoint, `async_save`": lambda step: futures.append(
                dcp.async_save(state, checkpoint_id=folder / "dcp", no_dist=True)
            ),
        }
        for turn in range(rounds + 1):
            for name, start in contenders.items():
                stalls[name].append(seconds(start, turn))
                run.wait()
                while futures:
                    futures.pop().result()
                remove(folder / "dcp")
        check_exact("The background save", run.load(), state)
    remove(folder / "run")
    return stalls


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
    stalls = _stalls(state, folder, rounds)
    report.table(
        f"The stall of a background save: SmolLM2-135M, {report.megabytes(raw_bytes(state))} in main memory",
        ["", "First", "Later"],
        ([name, _milliseconds(times[:1]), _milliseconds(times[1:])] for name, times in stalls.items()),
    )
    ours, clone, _, theirs = (times[1:] for times in stalls.values())
    report.targets(
        [
            ("Stall against a plain copy", median_ratio(ours, clone), 1.2),
            ("Stall against torch.distributed.checkpoint", median_ratio(ours, theirs), 1),
        ]
    )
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
