"""Walking and rebuilding nested state."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

from ..errors import UnsupportedError
from .composites import Composite
from .pytrees import Pytree, pytree_of
from .values import enum_member

Keys: TypeAlias = tuple[Any, ...]
Children: TypeAlias = list[tuple[Any, Any]]
IsLeaf: TypeAlias = Callable[[Any], object] | None

_SCALARS = frozenset({int, float, str, bool, type(None)})
_DATA = (int, float, str, type(None), complex, bytes, bytearray, set, frozenset, PurePath)


@dataclasses.dataclass(slots=True)
class TensorRef:
    """Stands in a tree for the tensor with this index in its source."""

    index: int


class HoldsTree:
    def __saved_state__(self) -> Any:
        """What is saved in its place, wherever it stands in a state."""
        raise NotImplementedError


def key_text(key: object) -> str:
    """What a key adds to a tensor's name."""
    # `str()` of an enum member is its name, but its value is what is stored.
    if isinstance(key, str):
        return str.__str__(key)
    if not isinstance(key, int | float | bytes | tuple) and (member := enum_member(key)):
        return f"{member.class_name}.{member.name}"
    try:
        return int.__repr__(key) if isinstance(key, int) and not isinstance(key, bool) else str(key)
    except ValueError:  # Python prints no integer of over 4,300 digits.
        raise UnsupportedError("A key is too large an integer to name a tensor. Use a shorter key.") from None


def tensor_name(keys: Keys) -> str:
    try:
        return "/".join(keys)
    except TypeError:
        return "/".join(map(key_text, keys))


def location(root: str, keys: Keys) -> str:
    """A place in a tree as Python would spell it, for messages."""
    return root + "".join(f"[{key!r}]" for key in keys)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_namespace(value: object) -> bool:
    argparse = sys.modules.get("argparse")
    return isinstance(value, types.SimpleNamespace) or (argparse is not None and isinstance(value, argparse.Namespace))


def is_scalar_list(value: Any) -> bool:
    """Whether it is a list or tuple of only numbers, strings and None. A walk need not enter one, which may be long."""
    return type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value))


def children(value: Any) -> Children | None:
    """The keys and values of a branch, or None for a leaf."""
    if type(value) in _SCALARS or isinstance(value, TensorRef):
        return None
    if isinstance(value, Mapping):
        if not isinstance(value, dict) and (pytree := _pytree_with_keys(value, value)):
            inner = dict(pytree.items)  # Flax wraps the dicts that it hands out, which makes them another tree.
            return [(key, inner[key]) for key in value]
        return list(value.items())
    if is_named_tuple(value):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if type(value) is Composite:
        return list(value.parts.items())
    if is_namespace(value):
        return list(vars(value).items())
    if pytree := _as_jax_has_it(value):
        return pytree.items
    return _fields(value) if is_dataclass_instance(value) else None


def _fields(record: Any) -> Children:
    # Flax marks the fields that hold code rather than state.
    fields = [field for field in dataclasses.fields(record) if field.metadata.get("pytree_node", True)]
    return [(field.name, getattr(record, field.name)) for field in fields]


def _pytree_with_keys(value: Any, keys: Iterable[Any]) -> Pytree | None:
    """Of a container that JAX sees as we do."""
    pytree = pytree_of(value)
    if pytree is None or dict(pytree.items).keys() != set(keys):
        return None
    return pytree if all(child is value[key] or type(child) is dict for key, child in pytree.items) else None


def _as_jax_has_it(value: Any) -> Pytree | None:
    """A dataclass goes by its fields, unless a static one is no data or JAX knows of attributes beside them."""
    pytree = pytree_of(value)
    if pytree is None or not is_dataclass_instance(value):
        return pytree
    fields, dynamic = dict(_fields(value)), {id(child) for _, child in pytree.items}
    static = [child for child in fields.values() if id(child) not in dynamic]
    is_data = all(isinstance(leaf, _DATA) or isinstance(getattr(leaf, "shape", 0), tuple) for _, leaf in leaves(static))
    beside = vars(value).keys() - fields.keys() if hasattr(value, "__dict__") else ()
    return None if is_data and not any(key in beside for key, _ in pytree.items) else pytree


def rebuild(branch: Any, items: Children) -> Any:
    """A branch of the same type with other children."""
    if type(branch) is dict:
        return dict(items)
    if isinstance(branch, dict):
        rebuilt = copy.copy(branch)  # Keeps a default factory and torch's `_metadata`.
        rebuilt.clear()
        for key, value in items:
            rebuilt[key] = value
        return rebuilt
    if type(branch) is Composite:
        return dataclasses.replace(branch, parts=dict(items))
    if isinstance(branch, collections.deque):
        return collections.deque([value for _, value in items], branch.maxlen)
    if is_named_tuple(branch):
        return branch._make(value for _, value in items)
    is_own_container = type(branch) not in (list, tuple) and isinstance(branch, Mapping | list | tuple)
    if is_own_container and (pytree := _pytree_with_keys(branch, dict(items))):
        return pytree.with_items(items)  # Its constructor may want more, which JAX has kept.
    if isinstance(branch, Mapping):
        return type(branch)(dict(items))  # type: ignore[call-arg]
    if isinstance(branch, list | tuple):
        return type(branch)([value for _, value in items])
    if is_namespace(branch):  # Its keys may be any, even "__class__".
        kind: Any = type(branch)
        rebuilt = kind.__new__(kind)
        vars(rebuilt).update(items)
        return rebuilt
    if pytree := _as_jax_has_it(branch):
        return pytree.with_items(items)
    rebuilt = copy.copy(branch)
    for name, value in items:
        object.__setattr__(rebuilt, name, value)
    return rebuilt


def nodes(tree: Any, is_leaf: IsLeaf = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any, Children | None]]:
    """Each branch before its children, and each leaf. `is_leaf` can keep the walk out of a branch."""
    items = None if is_leaf and is_leaf(tree) else children(tree)
    yield keys, tree, items
    for key, child in items or ():
        yield from nodes(child, is_leaf, (*keys, key))


def leaves(tree: Any, is_leaf: IsLeaf = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    return ((path, node) for path, node, items in nodes(tree, is_leaf, keys) if items is None)


def map_tree(
    function: Callable[[Keys, Any], Any],
    tree: Any,
    is_leaf: IsLeaf = None,
    keys: Keys = (),
    build: Callable[[Any, Children], Any] = rebuild,
) -> Any:
    """The tree with `function(keys, leaf)` for each leaf. `build` makes each branch from its new children."""
    items = None if is_leaf and is_leaf(tree) else children(tree)
    if items is None:
        return function(keys, tree)
    return build(tree, [(key, map_tree(function, child, is_leaf, (*keys, key), build)) for key, child in items])


def tensor_refs(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, TensorRef]]:
    if type(tree) is TensorRef:
        yield keys, tree
    elif not is_scalar_list(tree):
        for key, child in tree.items() if type(tree) is dict else children(tree) or ():
            if type(child) is TensorRef:
                yield (*keys, key), child
            elif type(child) not in _SCALARS:
                yield from tensor_refs(child, (*keys, key))


def replace_refs(tree: Any, replace: Callable[[Keys, TensorRef], Any], keys: Keys = ()) -> Any:
    if type(tree) is TensorRef:
        return replace(keys, tree)
    if type(tree) is dict:  # The usual branch, with no list of pairs.
        return {
            key: replace((*keys, key), v) if type(v) is TensorRef else replace_refs(v, replace, (*keys, key))
            for key, v in tree.items()
        }
    if is_scalar_list(tree):
        return tree[:]
    if (items := children(tree)) is None:
        return tree
    return rebuild(tree, [(k, v if type(v) in _SCALARS else replace_refs(v, replace, (*keys, k))) for k, v in items])


def without_tensors(tree: Any, indexes: Container[int], keep_emptied: bool) -> Any:
    """Plain values stay. Outside a dict None takes the place of what goes, so that positions hold."""
    gone = object()

    def rest_of(node: Any) -> Any:
        if type(node) is TensorRef:
            return gone if node.index in indexes else node
        if is_scalar_list(node):
            return node[:]
        if type(node) is dict:  # The usual branch, with no list of pairs.
            wanted = (pair for pair in node.items() if type(pair[1]) is not TensorRef or pair[1].index not in indexes)
            left = {key: rest for key, child in wanted if (rest := rest_of(child)) is not gone}
            return left if left or not node or keep_emptied else gone
        if (items := children(node)) is None:
            return node
        items = [(key, rest_of(child)) for key, child in items]
        kept = [(key, child) for key, child in items if child is not gone]
        if items and not kept and not keep_emptied:
            return gone
        return rebuild(node, kept if isinstance(node, dict) else [(k, None if v is gone else v) for k, v in items])

    return {} if (rest := rest_of(tree)) is gone else rest


def ref_indexes(tree: Any) -> list[int]:
    """`tensor_refs` with no keys, which cost more than a small tensor's values."""
    if type(tree) is TensorRef:
        return [tree.index]
    if is_scalar_list(tree):
        return []
    indexes = []
    for child in tree.values() if type(tree) is dict else [child for _, child in children(tree) or ()]:
        if type(child) is TensorRef:
            indexes.append(child.index)
        elif type(child) not in _SCALARS:
            indexes += ref_indexes(child)
    return indexes


def composite_parts(tree: Any) -> list[int]:
    """The indexes of the tensors that are parts of others."""
    if type(tree) is Composite:
        return ref_indexes(tree)
    if is_scalar_list(tree):
        return []
    inner = tree.values() if type(tree) is dict else [child for _, child in children(tree) or ()]
    return [index for child in inner if type(child) is not TensorRef for index in composite_parts(child)]


def fill_refs(tree: Any, values: Mapping[int, Any]) -> Any:
    """`replace_refs` by index alone."""
    if type(tree) is dict:
        return {key: values[v.index] if type(v) is TensorRef else fill_refs(v, values) for key, v in tree.items()}
    if type(tree) is TensorRef:
        return values[tree.index]
    if is_scalar_list(tree):
        return tree[:]
    items = children(tree)
    if items is None:
        return tree
    return rebuild(tree, [(k, v if type(v) in _SCALARS else fill_refs(v, values)) for k, v in items])


@functools.lru_cache(maxsize=256)
def _named_tuple_type(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    made = make(name, fields, rename=True)
    made.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))
    return made


def named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """A stand-in for a saved NamedTuple, since a file may not make us import its class."""
    return _named_tuple_type(name, fields)(*values)
