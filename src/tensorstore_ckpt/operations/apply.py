"""`apply`: a delta written into the live tensors that are its base."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arrays.array import Array, ChunkedArray, MemoryArray, part
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData
from ..caching import cached_property
from ..delta.decoding import DeltaArray
from ..errors import BaseMismatchError, UnsupportedError, UsageError
from ..format.checksums import digest
from ..format.dtypes import NDArray, as_bytes
from ..format.encodings import Kind, Quantized, SparseCoo
from ..parallel import Workers
from ..reading.checkpoint import Checkpoint
from ..reading.detection import Location
from ..reading.fill import UNCHANGED, Fill, FillPlan
from ..reading.opener import open_source
from ..state.live import LiveSource
from ..state.matching import NameMatcher, PrefixChange
from ..state.modules import entries_of, is_module, refresh
from ..storage.urls import StorageOptions

# The versions of the deltas whose last `apply` was cut short. It may have been done all the same.
_interrupted: set[object] = set()


def apply(delta: Location, into: Any, *, threads: int | None = None, storage_options: StorageOptions = None) -> None:
    """Update live NumPy or torch tensors in place, to the values that `delta` was saved with.

    `into` is the base: a state in memory, or an object with a `state_dict()`. Every chunk is decoded and checked before
    any tensor changes, so a refusal leaves them all as they were. Tensors that the delta lacks are left alone.
    After an interruption, call it again to finish.
    """
    if isinstance(delta, Checkpoint):
        raise UsageError("apply opens the delta itself, with `into` as its base. Pass its path or its bytes.")
    live = _live_state(into)
    source = open_source(delta, live, storage_options=storage_options)
    try:
        with contextlib.closing(source):
            plan = _plan(source, live, _live_state(into) if hasattr(into, "state_dict") else None)
            _write(plan, *_check(plan, source, live, threads), threads)
        if is_module(into):
            refresh(into)
        _interrupted.discard(source.version)
    except BaseException as error:
        if not isinstance(error, BaseMismatchError):
            _interrupted.add(source.version)
        raise


def _live_state(into: Any) -> LiveSource:
    state = entries_of(into) if is_module(into) else into.state_dict() if hasattr(into, "state_dict") else into
    return LiveSource(state, root="into")


def _plan(source: Source, live: LiveSource, again: LiveSource | None) -> FillPlan:
    """`again` is a second `state_dict`. An entry that lies elsewhere in it is a copy, and not worth writing to."""
    plan = FillPlan()
    for number, index in enumerate(_targets(source, live)):
        name, new, old = source.names[number], source.tensor(number), live.tensor(index)
        if isinstance(new.kind.encoding, Quantized) and any(isinstance(array, DeltaArray) for array in new.arrays):
            raise UnsupportedError(
                f"{name!r} is quantized, and its delta is against codes that `into` does not have. {UNCHANGED} "
                "Use load_into, with the base's file."
            )
        same = all(isinstance(array, DeltaArray) and array.unchanged for array in new.arrays)
        writes = not (same and _rests_on_itself(new, old, live))
        try:
            if writes and isinstance(old.kind.encoding, SparseCoo):
                raise UnsupportedError("it is sparse. Use load(delta, base=) instead.")
            fill = Fill.of(repr(name), new, live.owners[index], writes=writes)
            has_address = fill.framework.footprint(fill.target) is not None
            if writes and again and has_address and old.identity != again.identity(index):
                raise UnsupportedError("state_dict() gives a copy of it. Use load_into, with base=.")
        except UnsupportedError as error:
            raise UsageError(f"Cannot update {live.names[index]!r} in place: {error} {UNCHANGED}") from None
        if earlier := plan.add(fill):
            raise BaseMismatchError(
                f"{earlier.name} and {name!r} differ in {source.label!r}, but are tied in `into`. {UNCHANGED}"
            )
    for first, second in plan.overlaps():
        raise UsageError(
            f"Elements of {first.name} and {second.name} overlap in memory, so they cannot be updated in place. "
            f"{UNCHANGED} Use load(delta, base=) instead."
        )
    return plan


def _counterpart(new: TensorData) -> int | None:
    stored = new.arrays[0]
    return stored.counterpart[0] if isinstance(stored, DeltaArray) else None


def _rests_on_itself(new: TensorData, old: TensorData, live: LiveSource) -> bool:
    """Whether the new values depend on no live memory but that of their own target."""
    index = _counterpart(new)
    return index is None or (old.identity is not None and old.identity == live.identity(index))


def _targets(source: Source, live: LiveSource) -> list[int]:
    """For each tensor of the delta, its index in `live`. The names may differ by wrappers, or all by one prefix."""
    tensors, matcher = [source.tensor(number) for number in range(len(source.names))], NameMatcher(live.names)

    def targets(rename: Callable[[str], str]) -> list[int | None]:
        found = (live.indexes.get(rename(name)) for name in source.names)
        return [
            index if index is not None and _alike(live.tensor(index), new) else None
            for index, new in zip(found, tensors, strict=True)
        ]

    candidates = [targets(PrefixChange())]
    if None in candidates[0]:
        changes = matcher.prefix_changes(source.names[:1])
        candidates += [targets(c) for c in changes if all(name.startswith(c.cut) for name in source.names)]
        candidates.append(targets(matcher.rewrapped(source.names).__getitem__))
    if all(None in found for found in candidates):
        # A prefix may also have been swapped for another, if the delta was saved against those very names.
        for name, new in zip(source.names, tensors, strict=True):
            if (index := _counterpart(new)) is not None:
                change = PrefixChange.between(name, live.names[index])
                if change and all(other.startswith(change.cut) for other in source.names):
                    candidates.append(targets(change))
                break
    complete = [[index for index in found if index is not None] for found in candidates if None not in found]
    if len(set(map(tuple, complete))) == 1:
        return complete[0]
    if complete:
        raise BaseMismatchError(
            f"`into` has several places for {source.names[0]!r}. {UNCHANGED} Pass only the part that is the base."
        )
    number = min(candidates, key=lambda found: found.count(None)).index(None)
    new = tensors[number]
    raise BaseMismatchError(
        f"`into` has no place for {source.names[number]!r}, {new.dtype.name} {new.shape}. {UNCHANGED} "
        "A delta that adds, reshapes or retypes tensors cannot be applied in place: use load(delta, base=)."
    )


def _alike(old: TensorData, new: TensorData) -> bool:
    return (old.dtype, old.shape) == (new.dtype, new.shape)


class _NewValues(ChunkedArray):
    """A delta's values over the live tensor that is its base, even where that has some of them already."""

    def __init__(self, new: Array, old: Array) -> None:
        self.dtype, self.grid = new.dtype, new.grid
        self._new, self._old = new, old
        self.begun = False

    @cached_property
    def _current(self) -> Array:
        return self._old.resident()

    def chunk_values(self, index: int) -> NDArray:
        try:
            return self._new.values(self.grid.box(index))
        except BaseMismatchError:
            if not _holds_chunk(self._current, self._new, index):
                raise
            self.begun = True
            return self._current.values(self.grid.box(index))

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        out[...] = self.chunk_values(index)  # In one step, and not straight into `out`, which may be the base.


def _holds_chunk(old: Array, new: Array, index: int) -> bool:
    return digest(as_bytes(np.ascontiguousarray(old.values(new.grid.box(index))))) == new.digest(index)


def _holds_values(old: TensorData, new: TensorData) -> bool:
    pairs = zip([array.resident() for array in old.arrays], new.arrays, strict=False)
    return all(_holds_chunk(mine, array, index) for mine, array in pairs for index in range(array.grid.count))


def _check(plan: FillPlan, source: Source, live: LiveSource, threads: int | None) -> tuple[list[Fill], list[Fill]]:
    """Decode every chunk. Returns the fills whose values are kept from this pass, and those that decode again."""
    kept: list[Fill] = []
    streamed: list[Fill] = []
    begun = False
    with Workers(threads) as workers:
        for fill in plan.fills:
            array = _NewValues(fill.saved.dense().resident(), fill.live.dense())
            # A tensor with no address may share its memory with any other.
            alone = fill.saved.kind.encoding is None and fill.framework.footprint(fill.target) is not None
            keeps = fill.writes and not (alone and _rests_on_itself(fill.saved, fill.live, live))
            values = np.empty(array.shape, array.dtype.carrier) if keeps else None
            try:
                jobs = ((partial(array.chunk_values, index), array.chunk_bytes) for index in range(array.grid.count))
                for index, chunk in enumerate(workers.map(jobs)):
                    if values is not None:
                        part(values, array.grid.box(index))[...] = chunk
            except BaseMismatchError:
                if not _holds_values(fill.live, fill.saved):
                    raise
                begun = True
                continue
            begun |= array.begun
            checked = array if values is None else MemoryArray(values, array.dtype)
            (kept if keeps else streamed).append(
                replace(fill, saved=TensorData(Kind(fill.saved.kind.framework), (checked,)))
            )
    if begun and source.version not in _interrupted and all(_holds_values(f.live, f.saved) for f in plan.fills):
        raise BaseMismatchError(f"`into` is not the base of {source.label!r}: it has the delta's values already.")
    return kept, streamed


def _write(plan: FillPlan, kept: list[Fill], streamed: list[Fill], threads: int | None) -> None:
    try:
        plan.write(kept, threads)
    except BaseException:
        plan.write(kept, threads)  # They may rest on each other's old values, which a second call would not find.
        raise
    plan.write(streamed, threads)
