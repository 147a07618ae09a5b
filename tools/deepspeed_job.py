"""Trains with DeepSpeed on the CPU, and saves ZeRO checkpoints for the tests and the benchmark to read.

transformers and accelerate act otherwise wherever DeepSpeed can be imported, so `make` installs it in a folder that
only these processes see.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

PACKAGES = Path(sys.prefix, "deepspeed")


class Setup(NamedTuple):
    name: str
    stage: int
    bf16: bool = False
    # Further keys of "zero_optimization".
    zero: dict[str, Any] | None = None
    saves_frozen: bool = True
    width: int = 7
    layers: int = 2


def _model(width: int, layers: int) -> torch.nn.Module:
    """With sizes that the ranks do not divide, a tie, a frozen layer, a scalar and buffers."""
    hidden = [torch.nn.Linear(width, width) for _ in range(layers)]
    frozen = torch.nn.Linear(width, width).requires_grad_(False)
    embed, head = torch.nn.Embedding(11, width), torch.nn.Linear(width, 11, bias=False)
    head.weight = embed.weight
    model = torch.nn.Sequential(embed, *hidden, frozen, head)
    model.scale = torch.nn.Parameter(torch.tensor(1.5))
    frozen.register_buffer("positions", torch.arange(5))
    frozen.register_buffer("running_mean", torch.randn(3, dtype=torch.bfloat16))
    model.register_forward_hook(lambda module, _, output: output * module.scale)
    return model


def save_checkpoints(rank: int, folder: Path, setups: Sequence[Setup], consolidate: bool) -> None:
    """Runs on each rank. With `consolidate`, what DeepSpeed's own script makes of each lies beside it."""
    sys.path.append(str(PACKAGES))
    ranks = torch.distributed.get_world_size()
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed
    from deepspeed.utils import zero_to_fp32

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo does its job with no minute of compiling.
    for setup in setups:
        torch.manual_seed(0)
        model = _model(setup.width, setup.layers)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [{"params": [weight for weight in trained if (weight.ndim == 2) == decays]} for decays in (1, 0)]
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "bf16": {"enabled": setup.bf16},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": setup.stage, "reduce_bucket_size": 2**20, **(setup.zero or {})},
        }
        optimizer = torch.optim.AdamW(groups, 0.01) if consolidate else torch.optim.SGD(groups, 0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(2 if consolidate else 1):
            engine.backward(engine(torch.arange(4) + rank + step).float().square().mean())
            engine.step()
            engine.save_checkpoint(folder / setup.name, exclude_frozen_parameters=not setup.saves_frozen)
        if consolidate and rank == 0:
            whole = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder / setup.name)
            torch.save(whole, folder / f"{setup.name}.pt")
        engine.destroy()
