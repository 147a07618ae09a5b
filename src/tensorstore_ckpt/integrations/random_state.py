"""The state of random generators: the process-wide ones, and those that are objects."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import CheckpointWarning


def generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """How to get and set the state of a generator, or None for anything else."""
    torch = sys.modules.get("torch")
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return lambda: value.get_state(legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    if torch is not None and isinstance(value, torch.Generator):
        return value.get_state, lambda state: value.set_state(state.cpu())
    return None


def global_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def set_global_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" not in state:
        return
    import torch

    # torch takes these only from the CPU, wherever load(device=) has put them.
    torch.set_rng_state(torch.as_tensor(state["torch"]).cpu())
    saved, devices = state.get("cuda", []), torch.cuda.device_count()
    for device, words in enumerate(saved[:devices]):
        torch.cuda.set_rng_state(torch.as_tensor(words).cpu(), device)
    if len(saved) > devices:
        message = f"The random state is of {len(saved)} GPUs, but there are {devices}. The run will not repeat exactly."
        warnings.warn(message, CheckpointWarning, stacklevel=3)
