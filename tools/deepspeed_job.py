"""Runs DeepSpeed on the CPU, and saves ZeRO checkpoints for the tests and the benchmark. Each job is for `on_ranks`.

transformers and accelerate act otherwise wherever DeepSpeed can be imported, so `make` installs it in a folder that
only these processes see.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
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


def _engine(rank: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, setup: Setup) -> Any:
    sys.path.append(str(PACKAGES))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(torch.distributed.get_world_size()))
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo does its job with no minute of compiling.
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": setup.bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": setup.stage, "reduce_bucket_size": 2**20, **(setup.zero or {})},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _odd_model() -> torch.nn.Module:
    """With sizes that the ranks do not divide, a tie, a frozen layer, a scalar, buffers, and modules with two names."""
    torch.manual_seed(0)
    embed, head = torch.nn.Embedding(11, 7), torch.nn.Linear(7, 11, bias=False)
    frozen = torch.nn.Linear(7, 7).requires_grad_(False)
    frozen.register_buffer("positions", torch.arange(5))
    frozen.register_buffer("running_mean", torch.randn(3, dtype=torch.bfloat16))
    head.weight = embed.weight
    head.first = head.again = torch.nn.BatchNorm1d(3)
    model = torch.nn.Sequential(embed, torch.nn.Linear(7, 7), torch.nn.Linear(7, 7), frozen, head)
    model.scale = torch.nn.Parameter(torch.tensor(1.5))
    model.register_forward_hook(lambda module, _, output: output * module.scale)
    return model


def train(rank: int, folder: Path, setups: Sequence[Setup]) -> None:
    """Saves two steps for each setup. What DeepSpeed's own script makes of the last lies beside them."""
    for setup in setups:
        model = _odd_model()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [{"params": [weight for weight in trained if (weight.ndim == 2) == decays]} for decays in (1, 0)]
        engine = _engine(rank, model, torch.optim.AdamW(groups, 0.01), setup)
        for step in range(2):
            engine.backward(engine(torch.arange(4) + rank + step).float().square().mean())
            engine.step()
            engine.save_checkpoint(folder / setup.name, exclude_frozen_parameters=not setup.saves_frozen)
        if rank == 0:
            from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

            torch.save(get_fp32_state_dict_from_zero_checkpoint(folder / setup.name), folder / f"{setup.name}.pt")
        engine.destroy()


def save_untrained(rank: int, folder: Path, setup: Setup, make_weights: Callable[[], Mapping[str, Any]]) -> None:
    model = torch.nn.ParameterDict({name: torch.from_numpy(array) for name, array in make_weights().items()})
    _engine(rank, model, torch.optim.SGD(model.parameters(), 0.01), setup).save_checkpoint(folder / setup.name)
