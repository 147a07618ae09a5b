"""Timing work that may run on a CUDA device."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .measure import seconds


def seconds_on(device: str, action: Callable[[], object]) -> float:
    """Until the caller's stream could go on, since CUDA calls return before their work is done."""
    if device == "cpu":
        return seconds(action)
    torch.cuda.synchronize(device)
    return seconds(lambda: (action(), torch.cuda.current_stream(device).synchronize()))
