"""Real objects in place of a loaded tree's stand-ins. Each class comes from a fixed list or from a live object."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import importlib
from typing import Any

from ..errors import UnsupportedError, damaged
from ..format.composites import SUBCLASS, Composite, composite_of, is_wrapper
from ..format.tree import Keys, TensorRef, children, is_scalar_list, location, map_tree, nodes, rebuild
from ..format.tree_json import TreeEncoder
from ..format.values import EnumMember, TorchValue, encode_value
from ..frameworks.registry import framework_of

_STAND_INS = frozenset({Composite, EnumMember, TorchValue})
_ORDINARY = frozenset({TensorRef, int, float, str, bool, type(None)})


def has_stand_ins(tree: Any) -> bool:
    """Quick on a tree of references, which few states make it leave."""
    if type(tree) in _STAND_INS:
        return True
    if isinstance(tree, dict):
        inner: Any = (*tree, *tree.values())
    else:
        inner = tree if isinstance(tree, list | tuple | set | frozenset) else dict(children(tree) or ()).values()
    return not _ORDINARY.issuperset(map(type, inner)) and any(map(has_stand_ins, inner))


def form_of(record: Composite) -> str:
    """Equal for two tensors whose parts mean the same, on whatever devices they are."""

    def portable(keys: Keys, leaf: Any) -> Any:
        return None if (found := encode_value(leaf)) and found[0] == "$device" else leaf

    def unordered(branch: Any, items: list[tuple[Any, Any]]) -> Any:  # A list may have become a tuple.
        return sorted(items, key=lambda item: repr(item[0]))

    context = TreeEncoder("context").encode(map_tree(portable, record.context, build=unordered))
    return repr((record.kind, record.shape, sorted(record.parts), context))


def _has_form(tensor: Any, live: Composite, saved: Composite) -> bool:
    """Read from a pickle without its class, a subclass's tensor has all its `fields`, as values with no classes."""
    if "fields" not in saved.context:
        return form_of(live) == form_of(saved)

    def form(record: Composite, fields: Any) -> str:
        # Marks such as `_is_param` say how a tensor is used, and not what its parts mean.
        fields = {name: v for name, v in children(fields) or () if name not in live.parts and str(name)[:4] != "_is_"}
        fields = map_tree(lambda _, leaf: leaf.value if isinstance(leaf, enum.Enum) else leaf, fields)
        return form_of(dataclasses.replace(record, context={"dtype": record.context.get("dtype"), "fields": fields}))

    try:
        return form(live, getattr(tensor, "__dict__", {})) == form(saved, saved.context["fields"])
    except (UnsupportedError, RecursionError):  # It has a field that no file could have given.
        return False


def misfit_of(saved: Composite, tensor: Any) -> str | None:
    """Why a live tensor cannot take the saved parts, as the end of a sentence about it."""
    live = composite_of(tensor)
    if live is None or (live.kind, live.label) != (saved.kind, saved.label):
        return f"is {f'a {live.label}' if live else 'an ordinary tensor'}, but a {saved.label} was saved"
    if live.shape != saved.shape:
        return f"has the shape {live.shape}, but {saved.shape} was saved"
    if live.parts.keys() != (parts := {name for name, part in saved.parts.items() if part is not None}):
        return f"is made of {sorted(live.parts)}, but {sorted(parts)} were saved or selected"
    if saved.kind == SUBCLASS and not _has_form(tensor, live, saved):
        return f"has the settings {live.context}, but {saved.context} were saved"
    return None


class Reviver:
    """It takes its classes from anywhere in `live`, which need not have the form of the saved tree."""

    def __init__(self, live: Any = None, label: str = "the state") -> None:
        self._label = label
        self._enums: dict[str, set[type[enum.Enum]]] = {}
        self._wrappers: dict[str, Any] = {}
        for keys, node, _ in nodes(live, is_scalar_list):
            for value in (node, *keys[-1:], *(node if isinstance(node, set | frozenset) else ())):
                if isinstance(value, enum.Enum):
                    self._enums.setdefault(type(value).__name__, set()).add(type(value))
            self._note_wrapper(node)

    def _note_wrapper(self, value: Any) -> None:
        if is_wrapper(value) and (record := composite_of(value)):
            self._wrappers[form_of(record)] = value
            for part in record.parts.values():
                self._note_wrapper(part)

    def revived(self, tree: Any, keys: Keys = ()) -> Any:
        """What has no class at hand stays a stand-in. A branch with nothing to change is the same object."""
        if isinstance(tree, TorchValue):
            with contextlib.suppress(ImportError):
                importlib.import_module("torch")
            return tree.real()
        if isinstance(tree, EnumMember):
            kinds = list(self._enums.get(tree.class_name, ()))
            member = tree.of(kinds[0]) if len(kinds) == 1 else None
            return tree if member is None else member
        if type(tree) in (set, frozenset):
            return type(tree)(map(self.revived, tree)) if has_stand_ins(tree) else tree
        if is_scalar_list(tree) or (items := children(tree)) is None:
            return tree
        new = [(self.revived(key), self.revived(child, (*keys, key))) for key, child in items]
        if any(a[0] is not b[0] or a[1] is not b[1] for a, b in zip(items, new, strict=True)):
            tree = rebuild(tree, new)
        return self._tensor(tree, keys) if type(tree) is Composite else tree

    def _template(self, record: Composite) -> Any:
        if "fields" in record.context:
            return next((tensor for tensor in self._wrappers.values() if not misfit_of(record, tensor)), None)
        return self._wrappers.get(form_of(record))

    def _tensor(self, record: Composite, keys: Keys) -> Any:
        """The record stays if a part was left out, or was loaded for another framework."""
        if {getattr(framework_of(part), "name", None) for part in record.parts.values()} != {"torch"}:
            return record
        from ..frameworks.torch_composites import built, built_like

        if self._wrappers and (template := self._template(record)) is not None:
            return built_like(template, record.parts)
        try:
            # Its context was decoded before the parts' framework was imported.
            return built(Composite(record.kind, record.shape, self.revived(record.context), record.parts))
        except ValueError as error:
            cause = f"the {record.label} at {location('state', keys)} is invalid ({error})"
            raise damaged(self._label, cause) from None


def revived(tree: Any, live: Any = None, label: str = "the state") -> Any:
    return Reviver(live, label).revived(tree)
