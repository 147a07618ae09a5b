"""`capture` and `restore` for a job of any number of ranks, whose models may be sharded."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ..arrays.source import Source, SourceView
from ..errors import CheckpointWarning
from ..format.tree import Keys, TensorRef, is_scalar_list, leaves, map_tree, replace_refs, tensor_name, tensor_refs
from ..frameworks.registry import framework_named
from ..frameworks.torch_distributed import is_distributed
from ..reading.checkpoint import Checkpoint
from ..reading.load import load
from ..sharded.collective import load_sharded
from ..sharded.group import Group
from ..state.matching import NameMatcher
from ..state.modules import entries_of, is_module
from .random_state import generator_access
from .training_state import RNG, capture, is_optimizer, restore, stateful_objects

T = TypeVar("T")
# No keyword can have this name.
_RANKS = "per-rank"


class RankObjects:
    """A job's objects, by their names in the state.

    In a group, what differs between ranks lies under `["per-rank"][rank]`: random states and data loaders.
    """

    def __init__(self, group: Group | None, objects: Mapping[str, Any]) -> None:
        self._group, self._objects = group, dict(objects)
        self._rank, self._size = (group.rank, group.size) if group else (0, 1)
        self._has_rng = self._objects.pop(RNG, True)
        self._own = {
            name
            for name, value in self._objects.items()
            if any(_differs_by_rank(found) for _, found in stateful_objects(value))
        }

    def capture(self, shared: Mapping[str, Any] | None = None, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`shared` and `own` have further values. Of `shared`, the first rank's count."""
        state = capture(**self._objects, global_rng=self._has_rng)
        state |= (shared or {}) if self._rank == 0 else {}
        if self._size == 1:
            return _overlaid(state, own or {})
        mine = {name: state.pop(name) for name in list(state) if name in self._own or name == RNG}
        return state | {_RANKS: {self._rank: mine | dict(own or {})}}

    def read(self, source: Source, names: tuple[str, ...] | None = None) -> Any:
        """The state as one process would have captured it, or those entries. Of sharded tensors it reads its shards.

        If other ranks than these saved it, the first one's stands for all.
        """
        tree = source.tree()
        if not isinstance(tree, Mapping):
            return _loaded(source, tree)
        rank = self._rank if saved_ranks(tree) == self._size else 0
        tree = _overlaid(tree, tree.get(_RANKS, {}).get(rank, {}))
        tree = {name: value for name, value in tree.items() if name != _RANKS and name in (names or tree)}
        shards: dict[int, Any] = {}
        for name in self._objects.keys() & tree.keys():
            for ref, live in _counterparts(self._objects[name], tree[name]):
                data = source.tensor(ref.index)
                if is_distributed(live) and tuple(live.shape) == data.shape:
                    dtype = framework_named("torch").dtype(data.dtype)
                    shards[ref.index] = sys.modules["torch"].empty_like(live, dtype=dtype, requires_grad=False)
        if shards:
            load_sharded(list(shards.values()), SourceView(source, list(map(TensorRef, shards))), Group.alone())
        state = _loaded(source, replace_refs(tree, lambda _, ref: shards.get(ref.index, ref)))
        return state | {_RANKS: saved_ranks(source.tree())}

    def has_same_ranks(self, state: Mapping[str, Any]) -> bool:
        return bool(state[_RANKS] == self._size)

    def restore(self, state: Any) -> None:
        """Every rank calls it, with what it has `read`."""
        objects, has_rng = self._objects, self._has_rng
        if isinstance(state, Mapping) and not self.has_same_ranks(state) and (has_rng or self._own):
            objects = objects | {name: _without_own(objects[name]) for name in self._own}
            has_rng = False
            message = (
                f"The step was saved by {state[_RANKS]} processes, and {self._size} resume it. Random states and "
                "places in the data are not restored, so the run will not repeat exactly."
            )
            if self._rank == 0:
                warnings.warn(message, CheckpointWarning, stacklevel=3)
        together(self._group, lambda: restore(state, global_rng=has_rng, **objects))


def together(group: Group | None, job: Callable[[], T]) -> T:
    """This rank's result of a job that all run. An error on one is raised on all."""
    if group is None:
        return job()
    results: list[T] = []
    group.from_all(lambda: results.append(job()))
    return results[0]


def saved_ranks(tree: Mapping[str, Any]) -> int:
    return len(tree[_RANKS]) if isinstance(tree.get(_RANKS), Mapping) else 1


def _differs_by_rank(value: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return generator_access(value) is not None or (data is not None and isinstance(value, data.DataLoader))


def _is_leaf(node: Any) -> bool:
    return is_scalar_list(node) or hasattr(node, "state_dict")


def _without_own(value: Any) -> Any:
    """A list or a dict may have a scheduler beside a data loader. None if nothing is left."""
    rest = map_tree(lambda _, leaf: None if _differs_by_rank(leaf) else leaf, value, _is_leaf)
    return rest if any(stateful_objects(rest)) else None


def _overlaid(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, **{name: state[name] | value if name in state else value for name, value in own.items()}}


def _loaded(source: Source, tree: Any) -> Any:
    return load(Checkpoint(SourceView(source, tree), None, owner=False))


def _counterparts(value: Any, saved: Any) -> Iterator[tuple[TensorRef, Any]]:
    """Saved tensors, each with the live one whose sharding it should have."""
    live: dict[str, Any] = {}
    refs = dict(tensor_refs(saved))
    for keys, found in leaves(value, _is_leaf):
        if is_optimizer(found):
            yield from _moments(found, keys, refs)
        else:
            state = entries_of(found) if is_module(found) else getattr(found, "state_dict", lambda: found)()  # noqa: B023
            live |= {tensor_name(inner): tensor for inner, tensor in leaves(state, is_scalar_list, keys)}
    if any(map(is_distributed, live.values())):
        named = {tensor_name(keys): ref for keys, ref in refs.items()}
        for name, ours in NameMatcher(live).rewrapped(named).items():
            yield named[name], live.get(ours)


def _moments(optimizer: Any, at: Keys, refs: Mapping[Keys, TensorRef]) -> Iterator[tuple[TensorRef, Any]]:
    """An optimizer that has not stepped has no moments yet, but they are sharded as their parameters are."""
    parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
    for keys, ref in refs.items():
        if keys[: len(at) + 1] == (*at, "state") and len(keys) > len(at) + 1:
            yield ref, parameters.get(keys[len(at) + 1])
