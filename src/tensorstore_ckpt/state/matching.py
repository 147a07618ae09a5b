"""Matches the names of tensors to other names, which may differ by a prefix or by torch's wrappers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..caching import cached_property

# An ending that this many names share says nothing.
_MOST_CANDIDATES = 8
# What torch.compile, FSDP and activation checkpointing add, at any depth.
_WRAPPERS = re.compile(r"(?<![^/.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What DistributedDataParallel adds. Any submodule may have this name, so it counts only at the start of every name.
_DATA_PARALLEL = re.compile(r"^(?:module\.)*")


@dataclass(frozen=True)
class PrefixChange:
    """A start that names lose, and one that they gain. Each ends in its separator."""

    cut: str = ""
    added: str = ""

    def __call__(self, name: str) -> str:
        return self.added + name.removeprefix(self.cut)

    @staticmethod
    def between(name: str, other: str) -> PrefixChange | None:
        """The least change that turns one into the other, if they end alike."""
        theirs = set(_endings(other))
        ending = next((ending for ending in _endings(name) if ending in theirs), None)
        return None if ending is None else PrefixChange(name.removesuffix(ending), other.removesuffix(ending))


def _endings(name: str) -> Iterator[str]:
    """The name, then what is left of it after each "/" or "."."""
    yield name
    yield from (name[cut.end() :] for cut in re.finditer(r"[/.](?=.)", name, re.DOTALL))


class NameMatcher:
    """Finds other names among these."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return dict(zip(self._names, range(len(self._names)), strict=True))

    @cached_property
    def _by_ending(self) -> dict[str, list[int]]:
        by_ending: dict[str, list[int]] = {}
        for index, name in enumerate(self._names):
            for ending in _endings(name):
                by_ending.setdefault(ending, []).append(index)
        return by_ending

    def find(
        self, names: Sequence[str], fits: Callable[[int], bool], identity: Callable[[int], Hashable]
    ) -> int | None:
        """The index that stands for one tensor with these tied `names`: the same name, or else the longest ending."""
        exact = [self._indexes[name] for name in names if name in self._indexes]
        if exact:
            return next(filter(fits, exact), None)
        for name in names:
            ending = next((ending for ending in _endings(name) if ending in self._by_ending), name)
            candidates = [self._indexes[ending]] if ending in self._indexes else self._by_ending.get(ending, [])
            fitting = list(filter(fits, candidates)) if len(candidates) <= _MOST_CANDIDATES else []
            if len({identity(index) or index for index in fitting}) == 1:
                return fitting[0]
        return None

    def prefix_changes(self, names: Iterable[str]) -> Counter[PrefixChange]:
        """Each change that only cuts or only adds, with how many of `names` it turns into one of ours."""
        found: Counter[PrefixChange] = Counter()
        for name in names:
            cuts = (name.removesuffix(ending) for ending in _endings(name) if ending in self._indexes)
            additions = (self._names[index].removesuffix(name) for index in self._by_ending.get(name, ()))
            found.update(PrefixChange(cut) for cut in cuts)
            found.update(PrefixChange(added=added) for added in additions if added)
        return found

    def rewrapped(self, names: Collection[str], may_add_module: bool = True) -> dict[str, str]:
        """Each of `names` with our wrappers in place of its own. It need only lie in one of our modules.

        Without `may_add_module`, a "module." that only our names have is no wrapper's.
        """
        same = dict(zip(names, names, strict=True))
        if self._indexes.keys() >= same.keys():
            return same
        if not may_add_module and _data_parallel_length(self._names) > _data_parallel_length(same):
            return same
        exact = {bare: name for name, bare in unwrapped(self._names).items()}
        # The modules on the way to our tensors, by what they are called with no wrapper.
        modules: dict[str, str] = {}
        for bare, name in exact.items():
            cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
            starts = {_WRAPPERS.sub("", name[:cut]): name[:cut] for cut in cuts}
            outer = _WRAPPERS.sub("", name).removesuffix(bare)
            modules |= {start.removeprefix(outer): ours for start, ours in starts.items() if start.startswith(outer)}
        renamed = {}
        for name, bare in unwrapped(same).items():
            parents = (bare.removesuffix(ending) for ending in _endings(bare))
            module = max((start for start in parents if start in modules), key=len, default="")
            nearest = modules.get(module, "") + bare.removeprefix(module)
            renamed[name] = name if name in self._indexes else exact.get(bare, nearest)
        return renamed if len(set(renamed.values())) == len(renamed) else same


def _data_parallel_length(names: Iterable[str]) -> int:
    """Of the start that all the names owe to data parallelism."""
    return min((len(_DATA_PARALLEL.findall(_WRAPPERS.sub("", name))[0]) for name in names), default=0)


def unwrapped(names: Collection[str]) -> dict[str, str]:
    """Each name as it would be with no wrapper around its modules."""
    start = _data_parallel_length(names)
    return {name: _WRAPPERS.sub("", name)[start:] for name in names}


def bare_module_name(name: str) -> str:
    """The same for a wrapper as for the module in it."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", f"{name}.")).removesuffix(".")
