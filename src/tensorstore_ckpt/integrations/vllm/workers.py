"""What the workers of one engine must agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group

from ...errors import CheckpointError

_Result = TypeVar("_Result")


def agreed(job: Callable[[], _Result]) -> _Result:
    """Every worker runs `job`. All get the first one's result, or all raise if any of them did."""
    failure: Exception | None = None
    result = None
    try:
        result = job()
    except Exception as error:
        failure = error
    # Not every exception can be pickled.
    outcomes: list[tuple[Any, str | None]] = [(result, None if failure is None else repr(failure))]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, outcomes, group.cpu_group)
            outcomes = [outcome for part in gathered for outcome in part]
    if failure is not None:
        raise failure
    for _, message in outcomes:
        if message is not None:
            raise CheckpointError(f"Another worker failed, so this one stops too. {message}")
    first: _Result = outcomes[0][0]
    return first
