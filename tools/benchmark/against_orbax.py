"""A JAX training state through our manager and through Orbax's, each at its defaults and saving in the background."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch

import tensorstore_ckpt as tc

from . import report
from .measure import evict, flush, in_turns, median_ratio, seconds, size_of
from .models import SMOLLM, live_model

_STEPS, _TOKENS = 3, 64


class _Manager(NamedTuple):
    save: Callable[[int, Any], object]
    wait: Callable[[], object]
    restore: Callable[[int, Any], Any]
    folder: Path


class _Turn(NamedTuple):
    stall: float
    # A manager that has not copied the arrays makes the step that donates them do so.
    with_next_step: float
    save: float
    restore: float
    size: int


def training_state() -> dict[str, Any]:
    """fp32 weights and Adam's moments after real steps on real text. torch takes them, as it has the model's code."""
    import transformers

    model, text = live_model(SMOLLM).float(), (Path(__file__).parents[2] / "FORMAT.md").read_text()[:10_000]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    adam = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for batch in tokens.split(_TOKENS, dim=1)[:_STEPS]:
        model(batch, labels=batch).loss.backward()
        adam.step()
        adam.zero_grad()

    def tree(of: Callable[[Any], Any]) -> dict[str, jax.Array]:
        return {name: jnp.array(of(weight).detach().numpy()) for name, weight in model.named_parameters()}

    moments = (tree(lambda weight, name=name: adam.state[weight][name]) for name in ("exp_avg", "exp_avg_sq"))
    optimizer = (optax.ScaleByAdamState(jnp.int32(_STEPS), *moments), optax.EmptyState(), optax.EmptyState())
    return {"params": tree(lambda weight: weight), "optimizer": optimizer}


@partial(jax.jit, donate_argnums=0)
def _step(state: Any) -> Any:
    """It stands for training: it gives up the old arrays and writes every element."""
    return jax.tree.map(jnp.negative, state)


def _check_exact(who: str, found: Any, expected: Any) -> None:
    def same(one: jax.Array, other: jax.Array) -> bool:
        return one.dtype == other.dtype and np.array_equal(np.asarray(one).view("u4"), np.asarray(other).view("u4"))

    if not jax.tree.all(jax.tree.map(same, found, expected)):
        raise SystemExit(f"{who} did not return the state bit for bit.")


def run(folder: Path, rounds: int) -> None:
    states, steps = [training_state()], itertools.count(1)
    like = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), states[0]
    )
    raw = sum(array.nbytes for array in jax.tree.leaves(states[0]))

    def train() -> None:
        states[0] = jax.block_until_ready(_step(states[0]))

    def turn(who: str, manager: _Manager) -> _Turn:
        step = next(steps)
        train()
        alone = seconds(train)  # Twice, so that the signs are as Adam left them.
        start = time.perf_counter()
        manager.save(step, states[0])
        stall = time.perf_counter() - start
        train()
        with_next_step = max(stall, time.perf_counter() - start - alone)
        manager.wait()
        whole = time.perf_counter() - start
        train()
        flush(manager.folder)  # Pages that are not written yet cannot be evicted.
        evict(manager.folder)
        start = time.perf_counter()
        restored = jax.block_until_ready(manager.restore(step, like))
        restore = time.perf_counter() - start
        if step <= len(managers):
            _check_exact(who, restored, states[0])
        return _Turn(stall, with_next_step, whole, restore, size_of(manager.folder))

    folder = folder.absolute()
    with (
        tc.CheckpointManager(folder / "ours", keep_last=1, background=True) as ours,
        ocp.CheckpointManager(folder / "orbax", options=ocp.CheckpointManagerOptions(max_to_keep=1)) as theirs,
    ):
        managers = {
            "tensorstore_ckpt": _Manager(
                ours.save, ours.wait, lambda step, like: ours.load(step, like=like), folder / "ours"
            ),
            "Orbax": _Manager(
                lambda step, state: theirs.save(step, args=ocp.args.StandardSave(state)),
                theirs.wait_until_finished,
                lambda step, like: theirs.restore(step, args=ocp.args.StandardRestore(like)),
                folder / "orbax",
            ),
        }
        turns = in_turns({who: partial(turn, who, manager) for who, manager in managers.items()}, rounds)
    found = {who: _Turn(*zip(*each, strict=True)) for who, each in turns.items()}
    report.table(
        f"JAX: SmolLM2-135M in fp32 with Adam's moments, {report.megabytes(raw)} on {jax.default_backend()}",
        ["", "Stall in the call", "With the next step's delay", "Whole save", "Restore, cold", "On the disk"],
        (
            [who, *map(report.median_milliseconds, times), report.megabytes(statistics.median(sizes))]
            for who, (*times, sizes) in found.items()
        ),
    )
    ratio = _Turn(*map(median_ratio, *found.values()))
    report.targets(
        [
            ("Stall in the call against Orbax's", ratio.stall, 0.5),
            ("The same with the delay of the next step, which donates the state", ratio.with_next_step, 0.5),
            ("Save against Orbax's", ratio.save, 1),
            ("Restore against Orbax's", ratio.restore, 1),
            ("Size against Orbax's", ratio.size, 0.85),
        ]
    )
