"""Checks of what a caller gives to a run. They fail at the call, and not later in a background save."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError, check_options
from ..format.manifest import STEP_KEY
from ..format.step_names import parse_step_name
from ..format.tree_json import encode_metadata
from ..reading.checkpoint import opened
from ..storage import addresses
from ..storage.urls import StorageOptions
from .names import Names

_OPTIONS_IN_PLACE = ("strict", "prefix", "base", "threads")


def whole_number(value: Any, argument: str, least: int) -> int:
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{argument} must be an integer of at least {least}, not {value!r}.")


def optional_number(value: Any, argument: str) -> int | None:
    return None if value is None else whole_number(value, argument, 0)


def checked_entry(step: Any, metrics: Any, epoch: Any) -> tuple[int, dict[str, float], int | None]:
    return whole_number(step, "step", 0), checked_metrics(metrics), optional_number(epoch, "epoch")


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f"metrics must be a dict such as {{'loss': 0.5}}, not a {type(metrics).__name__}.")
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(
                f"A metric is a name and one real number, unlike {name!r}: {value!r}. Put other things in metadata=."
            ) from None
    return numbers


def checked_metadata(metadata: Mapping[Any, Any] | None) -> dict[Any, Any]:
    if not isinstance(metadata, Mapping | None) or STEP_KEY in (metadata or {}):
        raise UsageError(f"metadata must be a dict without the reserved key {STEP_KEY!r}, not {metadata!r}.")
    encode_metadata(metadata)
    return copy.deepcopy(dict(metadata or {}))


def checked_base(base: Any, delta: bool, names: Names, storage_options: StorageOptions) -> str | None:
    if base is None:
        return None
    if delta or not isinstance(base, str | os.PathLike):
        raise UsageError("A run takes either delta=True, or as base= the path or address of a checkpoint.")
    path = addresses.resolve(base, storage_options)
    store = addresses.store_for(path)
    folder, name = store.split(store.real(path))
    if folder == names.directory and names.step_of(name) is not None:
        raise UsageError(f"The base {path!r} is a step of this run, and may be deleted. Pass delta=True instead.")
    if store.version(path) is None and store.is_folder(path) and any(map(parse_step_name, store.names(path))):
        with opened(path, require_base=False) as source:
            if STEP_KEY in source.metadata() and parse_step_name(store.split(source.label)[1]):
                raise UsageError(f"The base {path!r} is a run's folder, whose latest step changes. Name one step.")
    return path if store.is_remote else store.real(path)


def checked_load_options(options: dict[str, Any], newest: bool, in_place: bool) -> dict[str, Any]:
    if newest and "base" in options:  # A wrong one would look like damage.
        raise UsageError("To load against another base, name the step too, or pass base= to the manager.")
    if in_place:
        check_options(options, _OPTIONS_IN_PLACE, "With into=, load")
    return options
