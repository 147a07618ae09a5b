"""`like=`: a saved tree in the caller's own types."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from ..errors import UsageError, suggestion
from ..format.composites import SUBCLASS, Composite, composite_of
from ..format.tree import Children, Keys, TensorRef, children, is_scalar_list, location, rebuild, replace_refs
from ..format.values import EnumMember
from ..frameworks.registry import framework_of
from ..state.reviving import misfit_of

# Given the keys, the saved tensor and the template's leaf (or None), returns what stands there in the result.
Leaf: TypeAlias = Callable[[Keys, TensorRef, Any], Any]
Build: TypeAlias = Callable[[Any, Children], Any]


class Beside(NamedTuple):
    """In place of a template's leaf: it gives the framework and the device, but no shape."""

    tensor: Any


def restore(template: Any, saved: Any, leaf: Leaf, keys: Keys = (), build: Build = rebuild) -> Any:
    """Where the template has None or an empty dict or list, or lacks a key of a dict, the saved value is taken."""
    if hasattr(type(template), "named_parameters"):
        raise UsageError(f"{location('like', keys)} is a module, which would stay as it is. Use load_into or restore.")
    if is_scalar_list(template) and is_scalar_list(saved) and 0 < len(template) == len(saved):
        return type(template)(saved)
    is_tensor = isinstance(template, Beside) or framework_of(template) is not None
    if type(saved) is Composite:
        return _composite(template if is_tensor else None, saved, leaf, keys)
    wanted, found = None if is_tensor or isinstance(template, enum.Enum) else children(template), children(saved)
    # How far a window has filled is no part of its form.
    is_window = isinstance(template, deque) and len(template) != len(found or ())
    if wanted is None or is_window or (not wanted and isinstance(template, dict | list)):
        if isinstance(saved, TensorRef):
            return leaf(keys, saved, template if is_tensor else None)
        if is_tensor and (found is not None or len(getattr(template, "shape", ()))):
            raise _mismatch(keys, f"is a tensor, but a {type(saved).__name__} was saved there")
        if isinstance(template, enum.Enum) and saved is not None:
            return _member(type(template), saved, keys)
        return replace_refs(saved, lambda inner, ref: leaf(inner, ref, None), keys)
    if found is None:
        what = "a tensor" if isinstance(saved, TensorRef) else repr(saved)
        raise _mismatch(keys, f"is a {type(template).__name__}, but {what} was saved there")
    pairs = _paired(template, wanted, found, saved, keys)
    return build(template, [(key, restore(ours, theirs, leaf, (*keys, key), build)) for key, (ours, theirs) in pairs])


def _composite(template: Any, saved: Composite, leaf: Leaf, keys: Keys) -> Composite:
    """Still a record, but with its parts on the template's device."""
    parts: dict[str, Any] = {}
    if template is not None and saved.kind == SUBCLASS:
        if cause := misfit_of(saved, template):
            raise _mismatch(keys, cause)
        parts = getattr(composite_of(template), "parts", {})
    elif template is not None:  # The number of its entries may differ, so its parts say only where they belong.
        check_shape(keys, template, (saved.shape,))
        parts = dict.fromkeys(saved.parts, Beside(template))
    items = {name: restore(parts.get(name), part, leaf, (*keys, name)) for name, part in saved.parts.items()}
    return replace(saved, parts=items)


def _paired(template: Any, wanted: Children, found: Children, saved: Any, keys: Keys) -> Children:
    """For each key, the template's child and the saved one."""
    if type(saved) in (list, tuple) and isinstance(template, list | tuple | deque):
        if len(wanted) != len(found):
            raise _mismatch(keys, f"has {len(wanted)} items, but {len(found)} were saved")
        found = [(key, child) for (key, _), (_, child) in zip(wanted, found, strict=True)]
    templates, values = dict(wanted), dict(found)
    for key in templates:
        if key not in values:
            hint = suggestion(str(key), map(str, values), f"Its keys are {list(values)[:10]}.")
            raise _mismatch((*keys, key), f"is not in the checkpoint. {hint}".removesuffix("."))
    extra = [key for key in values if key not in templates]
    if extra and not isinstance(template, Mapping):
        raise _mismatch(keys, f"has no place for the saved {extra}")
    return [(key, (templates.get(key), values[key])) for key in (*templates, *extra)]


def _member(kind: type[enum.Enum], value: Any, keys: Keys) -> enum.Enum:
    if isinstance(value, EnumMember):
        if (member := value.of(kind)) is None:
            raise _mismatch(keys, f"is a {kind.__name__}, which has no member {value.name!r}")
        return member
    for member in kind if isinstance(value, dict) else ():  # One that is also a dataclass is saved as its fields.
        if dict(children(member) or ()) == value:
            return member
    try:
        return kind(value)
    except ValueError:
        raise _mismatch(keys, f"is a {kind.__name__}, which has no member {value!r}") from None


def _mismatch(keys: Keys, cause: str) -> UsageError:
    ending = "" if cause.endswith("?") else "."
    return UsageError(f"{location('like', keys)} {cause}{ending} Change the template, or load without like=.")


def check_shape(keys: Keys, template: Any, saved_shapes: tuple[tuple[int, ...], ...]) -> None:
    if tuple(template.shape) not in saved_shapes:
        raise _mismatch(keys, f"has the shape {tuple(template.shape)}, but {saved_shapes[0]} was saved")
