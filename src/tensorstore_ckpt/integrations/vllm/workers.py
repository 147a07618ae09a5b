"""What the workers of one engine must agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group

from ...errors import CheckpointError, UsageError

_Result = TypeVar("_Result")


def agreed(job: Callable[[], _Result]) -> _Result:
    """Every worker runs `job`. All get the first one's result, or all raise if any of them did."""
    return _results(job)[0]


def unanimous(job: Callable[[], _Result], what: str) -> _Result:
    """`agreed`, and all raise if the results differ."""
    results = _results(job)
    if any(result != results[0] for result in results):
        raise UsageError(f"The workers differ in {what}: {results}. Give them all the same.")
    return results[0]


def _results(job: Callable[[], _Result]) -> list[_Result]:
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
    return [result for result, _ in outcomes]
