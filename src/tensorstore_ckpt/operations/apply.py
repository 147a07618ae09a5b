"""`apply`: a delta written into the live tensors that are its base."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ..arrays.array import Array, part
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData, same_values
from ..delta.decoding import DeltaArray
from ..errors import BaseMismatchError, UnsupportedError, UsageError
from ..format.checksums import digest
from ..format.dtypes import NDArray, as_bytes
from ..format.encodings import Quantized, SparseCoo
from ..frameworks.base import Framework
from ..frameworks.registry import framework_of
from ..parallel import Workers
from ..reading.checkpoint import Checkpoint
from ..reading.live import LiveSource
from ..reading.locations import Location
from ..reading.opener import open_source
from ..storage.places import StorageOptions
from .overlaps import find_overlap

_UNCHANGED = "Nothing was changed."
# The versions of the deltas whose last `apply` was cut short. It may have been done all the same.
_interrupted: set[object] = set()


@dataclass(eq=False)
class _Update:
    # The tensor's index in the delta.
    number: int
    live_index: int
    framework: Framework
    # The target's own memory, if it can be written directly.
    memory: NDArray | None
    # Whether the new values depend on no live memory but the same region of the target.
    self_contained: bool
    unchanged: bool


def apply(delta: Location, into: Any, *, threads: int | None = None, storage_options: StorageOptions = None) -> None:
    """Update live NumPy or torch tensors in place, to the values that `delta` was saved with.

    `into` is the base: a state in memory, or an object with a `state_dict()`. Every chunk is decoded and checked before
    any tensor changes, so a refusal leaves them all as they were. Tensors that the delta lacks are left alone.
    After an interruption, call it again to finish.
    """
    if isinstance(delta, Checkpoint):
        raise UsageError("apply opens the delta itself, with `into` as its base. Pass its path or its bytes.")
    live = LiveSource(into.state_dict() if hasattr(into, "state_dict") else into, root="into")
    source = open_source(delta, live, storage_options=storage_options)
    try:
        with contextlib.closing(source), Workers(threads) as workers:
            updates = list(_plan(source, live))
            _refuse_overlaps(live, updates)
            if hasattr(into, "state_dict"):
                _refuse_copies(live, LiveSource(into.state_dict(), root="into"), updates)
            _write(source, live, updates, _check(source, live, updates, workers), workers)
        _interrupted.discard(source.version)
    except BaseException as error:
        if not isinstance(error, BaseMismatchError):
            _interrupted.add(source.version)
        raise


def _check(source: Source, live: LiveSource, updates: list[_Update], workers: Workers) -> dict[_Update, NDArray]:
    """Decode every chunk. Returns the values that read memory which another update may overwrite."""
    kept, begun = {}, False
    for update in updates:
        new, old = source.tensor(update.number), live.tensor(update.live_index)
        values = None if update.unchanged or update.self_contained else np.empty(new.shape, new.dtype.carrier)
        try:
            begun |= _decode(new.dense(), old.dense(), values, workers)
        except BaseMismatchError:
            if not _holds_values(old, new):
                raise
            begun = True
            continue
        if values is not None:
            kept[update] = values
    is_repeat = begun and source.version not in _interrupted
    if is_repeat and all(_holds_values(live.tensor(u.live_index), source.tensor(u.number)) for u in updates):
        raise BaseMismatchError(f"`into` is not the base of {source.label!r}: it has the delta's values already.")
    return kept


def _write(
    source: Source, live: LiveSource, updates: list[_Update], kept: dict[_Update, NDArray], workers: Workers
) -> None:
    def write_kept() -> None:
        for update, values in kept.items():
            update.framework.assign(live.owners[update.live_index], values, live.tensor(update.live_index).dtype)

    try:
        write_kept()
    except BaseException:
        write_kept()  # They may rest on each other's old values, which a second call would no longer find.
        raise
    for update in updates:
        if update.self_contained and not update.unchanged:
            array = source.tensor(update.number).dense()
            values = np.empty(array.shape, array.dtype.carrier) if update.memory is None else update.memory
            _decode(array, live.tensor(update.live_index).dense(), values, workers)
            update.framework.assign(live.owners[update.live_index], values, array.dtype)


def _plan(source: Source, live: LiveSource) -> Iterator[_Update]:
    # For each distinct live tensor, the first tensor of the delta that goes into it.
    claimed: dict[Hashable, tuple[str, TensorData]] = {}
    for number, index in enumerate(_places(source, live)):
        name, new = source.names[number], source.tensor(number)
        if isinstance(new.kind.encoding, Quantized) and any(isinstance(array, DeltaArray) for array in new.arrays):
            raise UnsupportedError(
                f"{name!r} is quantized, and its delta is against codes that `into` does not have. {_UNCHANGED} "
                "Use load_into, with the base's file."
            )
        old = live.tensor(index)
        first_name, first = claimed.setdefault(old.identity or index, (name, new))
        if first is not new:
            if not same_values(first, new):
                raise BaseMismatchError(
                    f"{first_name!r} and {name!r} differ in {source.label!r}, but are tied in `into`. {_UNCHANGED}"
                )
            continue
        stored = new.arrays[0]
        base_index = stored.counterpart[0] if isinstance(stored, DeltaArray) else None
        own_base = base_index is not None and (live.tensor(base_index).identity or base_index) == (
            old.identity or index
        )
        unchanged = own_base and all(isinstance(array, DeltaArray) and array.unchanged for array in new.arrays)
        framework = framework_of(live.owners[index])
        try:
            if framework is None or (isinstance(old.kind.encoding, SparseCoo) and not unchanged):
                raise UnsupportedError("it is lazy or sparse. Use load(delta, base=) instead.")
            memory = None if unchanged else framework.writable(live.owners[index])
        except UnsupportedError as error:
            raise UsageError(f"Cannot update {live.names[index]!r} in place: {error} {_UNCHANGED}") from None
        self_contained = new.kind.encoding is None and (own_base or base_index is None)
        yield _Update(number, index, framework, memory, self_contained, unchanged)


def _places(source: Source, live: LiveSource) -> list[int]:
    """For each tensor of the delta, its index in `live`. All the names may differ by one and the same prefix."""

    def place(number: int, cut: str, added: str) -> int | None:
        name, new = source.names[number], source.tensor(number)
        index = live.indexes.get(added + name[len(cut) :]) if name.startswith(cut) else None
        old = None if index is None else live.tensor(index)
        return index if old is not None and (old.dtype, old.shape) == (new.dtype, new.shape) else None

    first = next(iter(source.names), "")
    prefixes = [("", ""), *((first[: cut.end()], "") for cut in re.finditer("[/.]", first))]
    prefixes += [
        ("", name[: -len(first)]) for name in live.names if first and name.endswith((f"/{first}", f".{first}"))
    ]
    candidates = [[place(number, *pair) for number in range(len(source.names))] for pair in prefixes]
    complete = [[index for index in found if index is not None] for found in candidates if None not in found]
    if complete and (len(complete) == 1 or None not in candidates[0]):
        return complete[0]
    if complete:
        raise BaseMismatchError(
            f"`into` has several places for {first!r}. {_UNCHANGED} Pass only the part that is the base."
        )
    number = min(candidates, key=lambda found: found.count(None)).index(None)
    new = source.tensor(number)
    raise BaseMismatchError(
        f"`into` has no place for {source.names[number]!r}, {new.dtype.name} {new.shape}. {_UNCHANGED} "
        "A delta that adds, reshapes or retypes tensors cannot be applied in place: use load(delta, base=)."
    )


def _refuse_copies(live: LiveSource, again: LiveSource, updates: list[_Update]) -> None:
    """An entry that lies elsewhere in a second `state_dict` is a copy, and writing to it would change nothing."""
    for index in (update.live_index for update in updates if not update.unchanged):
        if live.identity(index) != again.identity(index):
            raise UsageError(
                f"Cannot update {live.names[index]!r} in place: state_dict() gives a copy of it. {_UNCHANGED} "
                "Use load_into, with base=."
            )


def _refuse_overlaps(live: LiveSource, updates: list[_Update]) -> None:
    footprints = {
        live.names[update.live_index]: footprint
        for update in updates
        if (footprint := update.framework.footprint(live.owners[update.live_index])) is not None
    }
    if names := find_overlap(footprints, {live.names[update.live_index] for update in updates if not update.unchanged}):
        raise UsageError(
            f"Elements of {names[0]!r} and {names[1]!r} overlap in memory, so they cannot be updated in place. "
            f"{_UNCHANGED} Use load(delta, base=) instead."
        )


def _holds_chunk(old: Array, new: Array, index: int) -> bool:
    return digest(as_bytes(np.ascontiguousarray(old.values(new.grid.box(index))))) == new.digest(index)


def _holds_values(old: TensorData, new: TensorData) -> bool:
    pairs = zip([array.resident() for array in old.arrays], new.arrays, strict=False)
    return all(_holds_chunk(mine, array, index) for mine, array in pairs for index in range(array.grid.count))


def _decode(new: Array, old: Array, out: NDArray | None, workers: Workers) -> bool:
    """With no `out`, the values are only checked. Returns whether `old` has some chunk's new values already."""
    current = cache(old.resident)

    def decode_chunk(index: int) -> bool:
        box, done = new.grid.box(index), False
        try:
            values = new.values(box)  # Not straight into `out`, which may be the base.
        except BaseMismatchError:
            if not _holds_chunk(current(), new, index):
                raise
            values, done = current().values(box), True
        if out is not None:
            part(out, box)[...] = values
        return done

    jobs = ((partial(decode_chunk, index), new.chunk_bytes) for index in range(new.grid.count))
    return sum(workers.map(jobs)) > 0
