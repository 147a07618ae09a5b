"""What stands in a state for an object that is not read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...caching import cached_property
from ...errors import warn
from ...format.tree import (
    Keys,
    TensorRef,
    children,
    is_scalar_list,
    key_text,
    leaves,
    location,
    map_tree,
    ref_indexes,
    without_tensors,
)
from ..unreadable import NeedsCodeError, listed

_MOST_NAMED = 10
RESAVE = "If you trust it, load it with torch.load(weights_only=False) and pass its state to tensorstore_ckpt.save."


class Unknown:
    """It is inert. What the object was to be made of becomes plain data only when it is asked for."""

    def __init__(
        self,
        class_name: str,
        arguments: Callable[[], tuple[Any, ...]] | None = None,
        state: Callable[[], Any] = lambda: None,
        description: str | None = None,
    ) -> None:
        """`class_name` has its module, and may be a function's. `description` is for what its name does not explain."""
        self.class_name, self._arguments, self._state = class_name, arguments, state
        # Whether only its class is unknown. If not, it is a bare name or something that we know and do not read.
        self.is_instance = description is None and arguments is not None
        self.description = description or repr(class_name[:200])[1:-1]

    @cached_property
    def arguments(self) -> tuple[Any, ...]:
        return self._arguments() if self._arguments else ()

    @cached_property
    def state(self) -> Any:
        """For most classes a dict of the attributes, or None if there are none."""
        return self._state()

    def __repr__(self) -> str:
        return f"<{self.description}>"


class UnreadableError(Exception):
    """An object is sound, but we have no value for it. The message says what it is, and it becomes an `Unknown`."""


def _unknown_objects(tree: Any) -> list[tuple[Keys, Unknown]]:
    return [(keys, leaf) for keys, leaf in leaves(tree, is_scalar_list) if type(leaf) is Unknown]


def _places(tree: Any, prefix: str | None) -> str:
    """What the unknown objects in a tree are and where they lie, for a message."""
    found, root = _unknown_objects(tree), f"state[{prefix!r}]" if prefix else "state"
    named = [f"{unknown.description} at {location(root, keys)}" for keys, unknown in found[:_MOST_NAMED]]
    return ", ".join(named) + (f" and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else "")


def refusal(label: str, tree: Any, prefix: str | None = None) -> NeedsCodeError:
    """For a tree with unknown objects, which lies at `prefix` in its file."""
    remedy = RESAVE
    if type(tree) is not Unknown:
        skip = "load and convert leave that out with skip_unknown=True (--skip-unknown)"
        remedy = f"{_way_round(tree, prefix)}{skip}. {RESAVE}"
    return NeedsCodeError(f"{label!r} is a pickle that needs code: it holds {_places(tree, prefix)}. {remedy}")


def without_unknown(tree: Any, label: str, prefix: str | None, skip: bool) -> Any:
    """Refuses a tree that has unknown objects, unless it may `skip` them. In a list, None keeps the place of one."""
    if not _unknown_objects(tree):
        return tree
    if not skip or type(tree) is Unknown:
        raise refusal(label, tree, prefix)
    warn([f"{label!r} is read without {_places(tree, prefix)}."], stacklevel=4)
    gone = TensorRef(-1)
    marked = map_tree(lambda _, leaf: gone if type(leaf) is Unknown else leaf, tree, is_scalar_list)
    return without_tensors(marked, {gone.index}, keep_emptied=True)


def _way_round(tree: Any, prefix: str | None) -> str:
    """Offers the branches that have tensors and no unknown object."""
    clean = [key_text(key) for key, branch in children(tree) or () if _is_clean_branch(branch)]
    return f"Take a part without it: prefix= may be {listed(clean)}. Or " if clean and not prefix else "Both "


def _is_clean_branch(node: Any) -> bool:
    return bool(children(node) and ref_indexes(node)) and not _unknown_objects(node)
