"""The state of random generators: the process-wide ones, those that are objects, and those of data loaders."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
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


def loader_generators(*loaders: Any) -> list[Any]:
    """The torch generators that they shuffle with, under any wrappers of their samplers, but for the global one."""
    import torch

    owners = list(loaders)
    for owner in owners:
        # On several ranks, Lightning makes the user's sampler the dataset of its own.
        wrapped = getattr(getattr(owner, "dataset", None), "_sampler", None)
        for inner in (getattr(owner, "sampler", None), getattr(owner, "batch_sampler", None), wrapped):
            if inner is not None and id(inner) not in map(id, owners):
                owners.append(inner)
    # accelerate's seedable sampler seeds its own anew in each epoch.
    owners = [owner for owner in owners if not hasattr(owner, "initial_seed")]
    found = (getattr(owner, name, None) for owner in owners for name in ("generator", "synchronized_generator"))
    generators = dict.fromkeys(generator for generator in found if isinstance(generator, torch.Generator))
    return [generator for generator in generators if generator is not torch.default_generator]


def loader_states(*loaders: Any) -> list[Any]:
    return [generator.get_state() for generator in loader_generators(*loaders)]


def set_loader_states(states: Iterable[Any], *loaders: Any) -> None:
    for generator, words in zip(loader_generators(*loaders), states, strict=False):
        generator.set_state(words.cpu())
