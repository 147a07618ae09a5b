"""One level of a class that is registered with JAX. A program that has not imported JAX can have registered none."""

from __future__ import annotations

import itertools
import sys
from typing import Any, NamedTuple


class Pytree(NamedTuple):
    items: list[tuple[Any, Any]]
    # JAX's record of the class and of its static data.
    definition: Any

    def with_items(self, items: list[tuple[Any, Any]]) -> Any:
        values = dict(items)
        return self.definition.unflatten([values[key] for key, _ in self.items])


def pytree_of(value: Any) -> Pytree | None:
    """None for what JAX takes for a leaf."""
    trees = getattr(sys.modules.get("jax"), "tree_util", None)
    if trees is None or trees.all_leaves([value]):
        return None
    visits = itertools.count()
    pairs, definition = trees.tree_flatten_with_path(value, is_leaf=lambda _: next(visits) > 0)
    keys = [_key(path[0]) for path, _ in pairs]
    unique = keys if len(set(map(str, keys))) == len(keys) else range(len(keys))
    return Pytree([(key, child) for key, (_, child) in zip(unique, pairs, strict=True)], definition)


def is_nnx_object(value: Any) -> bool:
    """A module, an optimizer or a variable of Flax NNX. Unlike other pytrees, these are meant to change in place."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Variable | (getattr(nnx, "Pytree", None) or nnx.Object))


def _key(entry: Any) -> Any:
    """JAX's own entries hold an attribute's name, a key or a position. A class may give any other object."""
    key = next((getattr(entry, field) for field in ("name", "key", "idx") if hasattr(entry, field)), entry)
    return key if isinstance(key, str | int) else str(key)
