"""`prefix=` and `select=`: the part of a tree that the caller asked for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..errors import MissingNameError, UsageError, suggestion
from ..format.tree import Keys, TensorRef, children, key_text, rebuild, tensor_name, tensor_refs
from ..lossy.rules import matches, pattern_list

_NOTHING = object()


def narrow(tree: Any, label: str, prefix: str | None, select: str | Iterable[str] | None = None) -> Any:
    if prefix is not None and not isinstance(prefix, str):
        raise UsageError(f"prefix must be a string such as 'model', not {prefix!r}.")
    if prefix:
        subtree = _subtree(tree, prefix)
        if subtree is _NOTHING:
            hint = suggestion(prefix, _prefixes(tree), "List the names with `tsckpt ls`.")
            raise MissingNameError(f"{label!r} has nothing under the prefix {prefix!r}. {hint}")
        tree = subtree
    if select is None:
        return tree
    names = [tensor_name(keys) for keys, _ in tensor_refs(tree)]
    selected: set[str] = set()
    for pattern in pattern_list(select, "select"):
        found = [name for name in names if matches(name, pattern)]
        if not found:
            hint = suggestion(pattern, names, "List the names with `tsckpt ls`.")
            raise MissingNameError(f"{label!r} has no tensor that matches {pattern!r}. {hint}")
        selected.update(found)
    pruned = _pruned(tree, selected, ())
    return {} if pruned is _NOTHING else pruned


def _subtree(tree: Any, prefix: str) -> Any:
    """Follows keys, and also cuts into the long keys of a flat mapping, at a "/" or a "."."""
    starts = (prefix,) if prefix.endswith(("/", ".")) else (f"{prefix}/", f"{prefix}.")
    found, cut = [], []
    for key, child in children(tree) or ():
        text = key_text(key)
        if prefix in (text, f"{text}/"):
            found.append(child)
        elif prefix.startswith(f"{text}/"):
            if (inner := _subtree(child, prefix[len(text) + 1 :])) is not _NOTHING:
                found.append(inner)
        elif text.startswith(starts):
            cut.append((text[len(starts[0]) :], child))
    if len(found) + bool(cut) <= 1 and len(dict(cut)) == len(cut):
        return found[0] if found else dict(cut) or _NOTHING
    items = cut + [item for branch in found if isinstance(branch, dict) for item in branch.items()]
    if not all(isinstance(branch, dict) for branch in found) or len(dict(items)) != len(items):
        raise UsageError(f"The prefix {prefix!r} fits several keys. End it with '/' or '.', or use select=.")
    return dict(items)


def _prefixes(tree: Any) -> set[str]:
    names = [tensor_name(keys) for keys, _ in tensor_refs(tree)]
    return {name[:place] for name in names for place, letter in enumerate(name) if letter in "/."}


def _pruned(tree: Any, selected: set[str], keys: Keys) -> Any:
    """Plain values stay. In a list or a tuple None takes a dropped tensor's place, so that positions hold."""
    if isinstance(tree, TensorRef):
        return tree if tensor_name(keys) in selected else _NOTHING
    items = children(tree)
    if not items:
        return tree
    items = [(key, _pruned(child, selected, (*keys, key))) for key, child in items]
    kept = [(key, child) for key, child in items if child is not _NOTHING]
    if not kept:
        return _NOTHING
    if isinstance(tree, dict):
        return rebuild(tree, kept)
    return rebuild(tree, [(key, None if child is _NOTHING else child) for key, child in items])
