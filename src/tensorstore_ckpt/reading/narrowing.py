"""`prefix=` and `select=`: the part of a tree that the caller asked for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..arrays.source import Source, SourceView
from ..errors import MissingNameError, UsageError, suggestion
from ..format.tree import children, key_text, tensor_name, tensor_refs, without_tensors
from ..lossy.rules import matches, pattern_list

_NOTHING = object()


def narrowed(source: Source, prefix: str | None, select: str | Iterable[str] | None = None) -> Source:
    if prefix is None and select is None:
        return source
    return SourceView(source, _narrow(source.tree(), source.label, prefix, select))


def _narrow(tree: Any, label: str, prefix: str | None, select: str | Iterable[str] | None) -> Any:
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
    names = {tensor_name(keys): ref.index for keys, ref in tensor_refs(tree)}
    selected: set[str] = set()
    for pattern in pattern_list(select, "select"):
        found = [name for name in names if matches(name, pattern)]
        if not found:
            hint = suggestion(pattern, names, "List the names with `tsckpt ls`.")
            raise MissingNameError(f"{label!r} has no tensor that matches {pattern!r}. {hint}")
        selected.update(found)
    return without_tensors(tree, {index for name, index in names.items() if name not in selected}, keep_emptied=False)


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
