"""Trains a small network with JAX and optax. Kill it and run it again: it ends with the same bits.

Usage: python examples/train_optax.py FOLDER
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import tensorstore_ckpt as tc

STEPS = 60
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.02, STEPS)))


class TrainState(NamedTuple):
    params: dict[str, jax.Array]
    optimizer: Any
    key: jax.Array


def initial_state() -> TrainState:
    first, second, key = jax.random.split(jax.random.key(0), 3)
    params = {"hidden": jax.random.normal(first, (8, 64)) / 3, "out": jax.random.normal(second, (64,)) / 8}
    return TrainState(params, OPTIMIZER.init(params), key)


def loss_of(params: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    inputs = jax.random.normal(key, (32, 8))
    return jnp.mean((jnp.tanh(inputs @ params["hidden"]) @ params["out"] - inputs[:, 0]) ** 2)


# A background save has its own copy, so the next step may donate the state.
@partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState) -> tuple[TrainState, jax.Array]:
    key, batch_key = jax.random.split(state.key)
    loss, gradients = jax.value_and_grad(loss_of)(state.params, batch_key)
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer, key), loss


def main(folder: str) -> None:
    state = initial_state()
    with tc.CheckpointManager(folder, every=5, keep_last=2, keep_best=tc.Best("loss"), background=True) as run:
        if run.latest_step is not None:
            state = run.load(like=state)  # The template gives optax its own NamedTuples back.
        for step in range((run.latest_step or 0) + 1, STEPS + 1):
            state, loss = train_step(state)
            run.record(step, {"loss": loss})
            if run.should_save(step):
                run.save(step, state)
            print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
