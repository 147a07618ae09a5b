"""Finds a tensor in another checkpoint, by its name or by its name less a leading prefix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from ..arrays.source import Source
from ..caching import cached_property

# An ending that this many names share says nothing.
_MOST_CANDIDATES = 8


def _endings(name: str) -> Iterator[str]:
    """The name, then what is left of it after each "/" or "."."""
    yield name
    yield from (name[cut.end() :] for cut in re.finditer(r"[/.](?=.)", name, re.DOTALL))


class Counterparts:
    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def _by_ending(self) -> dict[str, list[int]]:
        by_ending: dict[str, list[int]] = {}
        for index, name in enumerate(self._source.names):
            for ending in _endings(name):
                by_ending.setdefault(ending, []).append(index)
        return by_ending

    def find(self, names: Sequence[str], fits: Callable[[int], bool]) -> int | None:
        """The index of the tensor that stands for one of `names`, which are those of one tied tensor."""
        exact = [self._source.indexes[name] for name in names if name in self._source.indexes]
        if exact:
            return next(filter(fits, exact), None)
        found = (self._by_longest_ending(name, fits) for name in names)
        return next((index for index in found if index is not None), None)

    def _by_longest_ending(self, name: str, fits: Callable[[int], bool]) -> int | None:
        for ending in _endings(name):
            if candidates := self._by_ending.get(ending):
                if ending in self._source.indexes:
                    candidates = [self._source.indexes[ending]]
                fitting = list(filter(fits, candidates)) if len(candidates) <= _MOST_CANDIDATES else []
                distinct = {self._source.tensor(index).identity or index for index in fitting}
                return fitting[0] if len(distinct) == 1 else None
        return None
