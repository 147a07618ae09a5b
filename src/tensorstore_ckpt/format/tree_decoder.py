"""The tree that a JSON value stands for. A bad node raises one of `INVALID`."""

from __future__ import annotations

import base64
import keyword
import re
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .composites import KINDS, Composite
from .dtypes import DTYPES
from .features import VALUE_TAGS
from .limits import MAX_NESTING
from .manifest import unescape_text
from .tree import Children, TensorRef, named_tuple
from .values import decode_value

# The integers that every JSON reader holds exactly.
LEAST, MOST = -(2**53), 2**53
# Python's own parsers also take spaces, prefixes and capitals, which other readers would refuse.
_HEXADECIMAL, _INTEGER = re.compile("[0-9a-f]+"), re.compile("-?[0-9a-f]+")
# A named tuple is compiled, and so may raise SyntaxError.
INVALID = (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError, struct.error)


def class_name(label: str) -> str:
    return label if label.isidentifier() and not keyword.iskeyword(label) else "Record"


class TreeDecoder:
    def __init__(self, tensor_count: int) -> None:
        self._tensor_count = tensor_count

    def decode(self, node: Any, depth: int) -> Any:
        if type(node) is dict:  # The usual leaf first.
            index = node.get("$tensor")
            if type(index) is int and 0 <= index < self._tensor_count and len(node) == 1:
                return TensorRef(index)
        elif type(node) is not list:
            if type(node) is int and abs(node) > MOST:
                raise ValueError("an integer beyond 2^53 has no tag")
            return node
        if depth > MAX_NESTING + 1:
            raise ValueError("nested too deeply")
        depth += 1
        if isinstance(node, list):
            return self._each(node, depth)
        if len(node) == 1:
            ((tag, body),) = node.items()
            if tag.startswith("$"):
                return self._tagged(tag, body, depth)
        return dict(zip(node, self._each(node.values(), depth), strict=True))

    def _each(self, nodes: Iterable[Any], depth: int) -> list[Any]:
        """`decode` for each child, with no call for one that stands for itself."""
        unchanged = {float, str, bool, type(None)}
        return [
            node
            if (type(node) is int and LEAST <= node <= MOST) or type(node) in unchanged
            else self.decode(node, depth)
            for node in nodes
        ]

    def _pairs(self, body: Any, depth: int) -> Children:
        if type(body) is not list or not all(type(pair) is list for pair in body):
            raise ValueError("bad pairs")
        return [(self.decode(key, depth), self.decode(child, depth)) for key, child in body]

    def _tagged(self, tag: str, body: Any, depth: int) -> Any:
        match tag, body:
            case "$dict", list():
                return dict(self._pairs(body, depth))
            case "$namespace", list():
                import argparse

                namespace = argparse.Namespace()
                vars(namespace).update(self._pairs(body, depth))
                return namespace
            case "$counter", list():
                return Counter(dict(self._pairs(body, depth)))
            case "$ordered", {"items": items}:
                ordered: Any = OrderedDict(self._pairs(items, depth))
                if body.get("metadata") is not None:
                    ordered._metadata = self.decode(body["metadata"], depth)
                return ordered
            case "$namedtuple", {"name": str(name), "items": items}:
                pairs = self._pairs(items, depth)
                fields, values = tuple(key for key, _ in pairs), tuple(value for _, value in pairs)
                return named_tuple(class_name(name), fields, values)
            case "$tuple" | "$set" | "$frozenset", list():
                container = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}[tag]
                return container(self._each(body, depth))
            case "$int", str() if _INTEGER.fullmatch(body):
                return int(body, 16)
            case "$float", str() if _HEXADECIMAL.fullmatch(body):
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "$complex", [real, imaginary]:
                parts = self.decode(real, depth), self.decode(imaginary, depth)
                if type(parts[0]) is type(parts[1]) is float:
                    return complex(*parts)
            case "$scalar", [str(name), str(digits)] if _HEXADECIMAL.fullmatch(digits):
                (scalar,) = np.frombuffer(bytes.fromhex(digits), DTYPES[name].numpy)
                return scalar
            case "$bytes", str():
                return base64.b64decode(body, validate=True)
            case "$str", str():
                return unescape_text(body)
            case "$path", _ if type(text := self.decode(body, depth)) is str:
                return Path(text)
            case "$deque", [list(items), most]:
                most = self.decode(most, depth)
                if most is None or (type(most) is int and most >= len(items)):
                    return deque(self._each(items, depth), most)
            case "$composite", {"kind": str(kind), "shape": list(shape), "context": context, "parts": items}:
                context, named = TreeDecoder(0).decode(context, depth), dict(self._pairs(items, depth))
                is_shape = all(type(length) is int and 0 <= length <= MOST for length in shape)
                if kind in KINDS and is_shape and type(context) is dict and all(type(name) is str for name in named):
                    return Composite(kind, tuple(shape), context, named)
            case _, str() if tag in VALUE_TAGS:
                return decode_value(tag, body)
            case _, list() if tag in VALUE_TAGS:
                return decode_value(tag, TreeDecoder(0)._each(body, depth))
        raise ValueError(f"bad {tag} node")
