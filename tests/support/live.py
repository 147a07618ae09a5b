"""Weights that depend on the version alone, so that any process can tell whether it holds exactly that one."""

import ml_dtypes
import numpy as np

import tensorstore_ckpt as tc

from . import random_bits

# Several chunks for each of the larger tensors.
CHUNK = 16_000
_SHAPES = {"embed": (300, 96), "layer.weight": (64, 200), "layer.bias": (64,), "frozen": (50, 40)}


def state_at(version):
    """About 2% of the values differ from those of the version before."""
    state = {}
    for seed, (name, shape) in enumerate(_SHAPES.items()):
        moves = 0 if name == "frozen" else (version + random_bits("u1", shape, seed + 10).astype(int) % 50) // 50
        state[name] = (random_bits("u2", shape, seed, 64) + moves).astype("u2").view(ml_dtypes.bfloat16)
    return state | {"tied": state["embed"], "step": np.array(version)}


def blank():
    state = {name: np.zeros_like(values) for name, values in state_at(0).items()}
    return state | {"tied": state["embed"]}


def publisher_of(folder, **options):
    return tc.Publisher(folder, **{"chunk_size": CHUNK, "full_every": 32} | options)


def publish(publisher, count=1):
    for _ in range(count):
        publisher.wait()
        version = (publisher.version or 0) + 1
        assert publisher.publish(state_at(version), {"step": 10 * version}) == version
