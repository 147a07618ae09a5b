"""Nested state as strict JSON. What JSON lacks becomes an object with one key that starts with "$"."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

import msgspec
import numpy as np

from ..errors import UnsupportedError, UsageError, damaged
from .composites import Composite, composite_of
from .dtypes import from_numpy
from .limits import MAX_NESTING
from .manifest import escape_text
from .tree import Children, HoldsTree, Keys, children, is_named_tuple, is_namespace, location
from .tree_decoder import INVALID, LEAST, MOST, TreeDecoder, class_name
from .values import encode_value

# Given a value that is not plain, returns its index as a tensor, or None if it is no tensor.
FindTensor: TypeAlias = Callable[[Keys, Any], int | None]

_NOT_PLAIN = object()


def _no_tensors(keys: Keys, value: object) -> None:
    return None


class TreeEncoder:
    def __init__(self, root: str, find_tensor: FindTensor = _no_tensors) -> None:
        self._root = root
        self._find_tensor = find_tensor
        self._ancestors: list[int] = []
        # Where the composite tensors stand.
        self.composites: list[Keys] = []

    def encode(self, value: Any, keys: Keys = (), tensors: bool = True) -> Any:
        """`value` as data for a JSON encoder. Keys and set members may hold no `tensors`."""
        record = None
        if type(value) is not np.ndarray:
            if isinstance(value, HoldsTree):
                value = value.__saved_state__()
            if (node := _encode_plain(value)) is not _NOT_PLAIN:
                return node
            record = composite_of(value)
        if tensors and record is None and (index := self._find_tensor(keys, value)) is not None:
            return {"$tensor": index}
        if id(value) in self._ancestors:
            raise UnsupportedError(f"{location(self._root, keys)} contains itself. Remove the cycle.")
        if len(self._ancestors) >= MAX_NESTING:
            raise UnsupportedError(f"{location(self._root, keys)} is nested over {MAX_NESTING} deep. Flatten it.")
        self._ancestors.append(id(value))
        try:
            if record and not (tensors and self._find_tensor is not _no_tensors):
                raise self._refusal(value, keys)
            return self._composite(record, keys) if record else self._branch(value, keys, tensors)
        finally:
            self._ancestors.pop()

    def _composite(self, record: Composite, keys: Keys) -> Any:
        self.composites.append(keys)
        context = self.encode(record.context, keys, tensors=False)
        parts = self._pairs([(name, self.encode(part, (*keys, name))) for name, part in record.parts.items()], keys)
        return {"$composite": {"kind": record.kind, "shape": list(record.shape), "context": context, "parts": parts}}

    def _value(self, value: Any, keys: Keys) -> Any:
        if (found := encode_value(value)) is None:
            raise self._refusal(value, keys)
        tag, body = found
        if tag == "$enum":
            with contextlib.suppress(UnsupportedError):
                return {tag: [self.encode(part, keys, tensors=False) for part in body]}
            body = [*body[:2], None]  # Its name is enough to find a member whose value is a function.
        return {tag: [self.encode(part, keys, tensors=False) for part in body] if type(body) is list else body}

    def mapping(self, items: Children, keys: Keys = ()) -> Any:
        """The node of a dict whose values are encoded already."""
        if _are_simple_keys([key for key, _ in items]):
            return dict(items)
        return {"$dict": self._pairs(items, keys)}

    def _pairs(self, items: Children, keys: Keys) -> list[list[Any]]:
        return [[self._key(key, keys), node] for key, node in items]

    def _key(self, key: Any, keys: Keys) -> Any:
        # None of these would return as a key that finds its entry.
        if isinstance(key, io.BytesIO | type) or (children(key) is not None and not isinstance(key, tuple)):
            raise self._refusal(key, (*keys, key))
        if isinstance(key, tuple):
            for part in key:
                self._key(part, keys)
        return self.encode(key, (*keys, key), tensors=False)

    def _each(self, names: Iterable[Any], values: Collection[Any], keys: Keys, tensors: bool) -> list[Any]:
        """`encode` for each child, with no call for one that is its own JSON: a list may have millions."""
        text = "".join([value for value in values if type(value) is str])
        unchanged = {bool, type(None), str} if escape_text(text) is text else {bool, type(None)}
        return [
            value
            if (type(value) is int and LEAST <= value <= MOST)
            or (type(value) is float and -math.inf < value < math.inf)
            or type(value) in unchanged
            else self.encode(value, (*keys, name), tensors)
            for name, value in zip(names, values, strict=False)
        ]

    def _branch(self, value: Any, keys: Keys, tensors: bool) -> Any:
        if type(value) is dict and _are_simple_keys(list(value)):  # The usual branch, with no list of pairs.
            return dict(zip(value, self._each(value, value.values(), keys, tensors), strict=True))
        if type(value) in (list, tuple):
            nodes = self._each(range(len(value)), value, keys, tensors)
            return nodes if type(value) is list else {"$tuple": nodes}
        if isinstance(value, set | frozenset):
            members = sorted((self._key(member, keys) for member in value), key=msgspec.json.encode)
            return {"$set" if isinstance(value, set) else "$frozenset": members}
        if isinstance(value, deque):
            return {"$deque": [self._each(range(len(value)), value, keys, tensors), _encode_plain(value.maxlen)]}
        if (items := children(value)) is None:
            return self._value(value, keys)
        if hasattr(type(value), "named_parameters"):  # A dataclass may be a torch module too.
            raise self._refusal(value, keys)
        items = [(key, self.encode(child, (*keys, key), tensors)) for key, child in items]
        if is_named_tuple(value):
            return {"$namedtuple": {"name": class_name(type(value).__name__), "items": self._pairs(items, keys)}}
        if isinstance(value, list | tuple):
            nodes = [node for _, node in items]
            return nodes if isinstance(value, list) else {"$tuple": nodes}
        if is_namespace(value):
            return {"$namespace": self._pairs(items, keys)}
        if isinstance(value, Counter):
            return {"$counter": self._pairs(items, keys)}
        if isinstance(value, OrderedDict):
            body = {"items": self._pairs(items, keys)}
            if hasattr(value, "_metadata"):  # The module versions of a torch state_dict.
                body["metadata"] = self.encode(value._metadata, (*keys, "_metadata"), tensors=False)
            return {"$ordered": body}
        return self.mapping(items, keys)

    def _refusal(self, value: object, keys: Keys) -> UnsupportedError:
        if hasattr(value, "state_dict"):
            remedy = "Save its state_dict() instead."
        elif isinstance(value, Composite) or (hasattr(value, "shape") and hasattr(value, "tolist")):
            remedy = "A tensor can only be a value in the state; convert it with .tolist() to keep it here."
        else:
            remedy = "Convert it to tensors, numbers, strings, bytes, lists or dicts; nothing is ever pickled."
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        return UnsupportedError(f"Cannot store {location(self._root, keys)}, of type {kind}. {remedy}")


def _are_simple_keys(keys: list[Any]) -> bool:
    # JavaScript would reorder keys that look like integers.
    return (
        set(map(type, keys)) <= {str}
        and not any(map(str.isdigit, keys))
        and not ("$" in (text := "".join(keys)) and any(key[:1] == "$" for key in keys))
        and isinstance(escape_text(text), str)
    )


def _encode_plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return escape_text(str.__str__(value))
    if isinstance(value, bytes | bytearray):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        dtype = from_numpy(value.dtype)
        return _NOT_PLAIN if dtype is None else {"$scalar": [dtype.name, np.asarray(value).tobytes().hex()]}
    if isinstance(value, int):
        return int.__int__(value) if abs(value) <= MOST else {"$int": int.__format__(value, "x")}
    if isinstance(value, float):
        return float.__float__(value) if math.isfinite(value) else {"$float": struct.pack(">d", value).hex()}
    if isinstance(value, complex):
        return {"$complex": [_encode_plain(value.real), _encode_plain(value.imag)]}
    if isinstance(value, PurePath):
        return {"$path": escape_text(value.as_posix())}
    return _NOT_PLAIN


def encoded(node: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(node))


def encode_metadata(metadata: Mapping[Any, Any] | None) -> msgspec.Raw:
    if not isinstance(metadata, Mapping | None):
        raise UsageError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    return encoded(TreeEncoder("metadata").encode(dict(metadata or {})))


def decode_metadata(data: msgspec.Raw, label: str) -> dict[Any, Any]:
    metadata = decode_tree(data, 0, label)
    if not isinstance(metadata, dict):
        raise damaged(label, "its metadata is not a mapping")
    return metadata


def decode_tree(data: msgspec.Raw, tensor_count: int, label: str) -> Any:
    """The saved tree, with a `TensorRef` for each tensor."""
    try:
        return TreeDecoder(tensor_count).decode(msgspec.json.decode(data), 0)
    except (*INVALID, msgspec.DecodeError) as error:
        raise damaged(label, f"its tree is invalid ({error!r})") from None
