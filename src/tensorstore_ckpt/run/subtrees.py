"""What `trim_older_to` keeps of a state. Nothing here touches a file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..errors import UsageError, suggestion
from ..format.composites import Composite
from ..format.tree import children, key_text, rebuild, ref_indexes

_GONE = object()


def checked_subtrees(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) else list(names) if isinstance(names, list | tuple) else []
    if not listed or not all(isinstance(name, str) and name.rstrip("/.") for name in listed):
        raise UsageError(f"trim_older_to must be a key of the state such as 'model', or a list of them, not {names!r}.")
    return tuple(dict.fromkeys(name.rstrip("/.") for name in listed))


def cut_to(tree: Any, names: Collection[str]) -> Any:
    """The named subtrees, where they stood. Outside a dict None takes the place of what goes, so positions hold."""
    return {} if (rest := _cut(tree, names, "")) is _GONE else rest


def _cut(tree: Any, names: Collection[str], start: str) -> Any:
    items = []
    for key, child in () if type(tree) is Composite else children(tree) or ():
        path = start + key_text(key)
        if any(path == name or path.startswith((f"{name}/", f"{name}.")) for name in names):
            items.append((key, child))
        else:
            leads_on = any(name.startswith(f"{path}/") for name in names)
            items.append((key, _cut(child, names, f"{path}/") if leads_on else _GONE))
    if not (kept := [(key, child) for key, child in items if child is not _GONE]):
        return _GONE
    return rebuild(tree, kept if isinstance(tree, Mapping) else [(k, None if v is _GONE else v) for k, v in items])


class Found(NamedTuple):
    """What one state, or one rank's part of it, has of the subtrees."""

    names: list[str]
    has_tensors: bool
    top_keys: list[str]

    @classmethod
    def within(cls, tree: Any, names: Collection[str]) -> Found:
        found = [name for name in names if _cut(tree, [name], "") is not _GONE]
        top_keys = [key_text(key) for key, _ in children(tree) or ()] if len(found) < len(names) else []
        return cls(found, bool(ref_indexes(cut_to(tree, names))), top_keys)


def check_subtrees(names: Collection[str], parts: Collection[Found], what: str, remedy: str) -> None:
    """A wrong name would otherwise cost the weights. Each rank may hold other keys."""
    for name in names:
        if not any(name in part.names for part in parts):
            keys = list(dict.fromkeys(key for part in parts for key in part.top_keys))
            hint = suggestion(name, keys, f"Its keys begin with {keys[:8]}.")
            raise UsageError(f"{what} has no {name!r} to be trimmed to. {hint} {remedy}".rstrip())
    if not any(part.has_tensors for part in parts):
        raise UsageError(f"{what} has no tensor under {listed(names)}, so trimming would keep none. {remedy}".rstrip())


def check_state(names: Collection[str], parts: Collection[Found]) -> None:
    remedy = "Nothing was saved or deleted. Open the run with another trim_older_to, or with None."
    check_subtrees(names, parts, "The state", remedy)


def listed(names: Collection[str]) -> str:
    return " and ".join(map(repr, names))
