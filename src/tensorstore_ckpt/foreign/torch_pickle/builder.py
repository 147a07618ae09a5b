"""Plain data and lazy tensors from a pickle's graph. A name with no maker gives an `Unknown`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...arrays.tensor_data import TensorData
from ...errors import UnsupportedError, damaged
from ...format.composites import Composite
from ...format.limits import MAX_NESTING
from .graph import PERSISTENT, Call, name_of, typed, unwrapped
from .storages import Storage
from .unknown import Unknown, UnreadableError

# It raises `TypeError` for a form that it does not know, and `ValueError` for one that cannot be right.
Maker: TypeAlias = Callable[["Builder", Call], Any]

# A pickle may refer to one list twice, and to that pair twice, and so on. So what is built is counted, in units of
# about 4 bytes, against an allowance that a pickle with no repeats cannot use up.
_ALLOWANCE, _ALLOWANCE_PER_BYTE = 1 << 23, 32
_BRANCH_COST, _TENSOR_COST = 32, 128
# An object's state is a level of its own.
_DEEPEST = 2 * MAX_NESTING + 8
_FIXED_SIZE = frozenset({float, bool, type(None)})
_LONGEST_KEY_BITS = 8192


class _Built(NamedTuple):
    # Held, so that no other node gets its id.
    node: Any
    value: Any
    cost: int
    # The tensors and unknown objects in it.
    named_leaves: int
    height: int


class Builder(ABC):
    # By their names: the classes and functions that the program has allowed.
    allowed_classes: dict[str, Any]

    def __init__(self, label: str, pickle_bytes: int, find_outside: Callable[[Any], Any]) -> None:
        """`find_outside` gives what a persistent id stands for: a storage, or a tensor."""
        self.label, self._find_outside = label, find_outside
        self._left = _ALLOWANCE + _ALLOWANCE_PER_BYTE * pickle_bytes
        self._depth = self._deepest = self._named_leaves = 0
        self._built: dict[int, _Built] = {}

    def state(self, node: Any) -> Any:
        """`build`, for a caller outside."""
        try:
            return self.build(node)
        except RecursionError:
            raise UnsupportedError(
                f"{self.label!r} contains itself, or is nested over {MAX_NESTING} deep. Flatten its state."
            ) from None

    def spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise UnsupportedError(
                f"{self.label!r} repeats its own parts so often that it would fill the memory. If you trust it, load "
                "it with torch.load and pass what you need of its state to tensorstore_ckpt.save."
            )

    def build(self, node: Any) -> Any:
        kind = type(node)
        if kind is int:
            self.spend(1 + node.bit_length() // 16)
        elif kind in _FIXED_SIZE:
            self.spend(1)
        elif kind is str or kind is bytes:
            self.spend(1 + len(node) // 4)
        else:
            return self._once(node)
        return node

    def _once(self, node: Any) -> Any:
        """One object gives one value, which ties the tensors that have no storage. But each use of it is paid for."""
        if (built := self._built.get(id(node))) is None:
            left, leaves, deepest = self._left, self._named_leaves, self._deepest
            self._depth = self._deepest = self._depth + 1
            try:
                if self._depth > _DEEPEST:
                    raise RecursionError
                value = self._value(node)
            finally:
                self._depth -= 1
            height, self._deepest = self._deepest - self._depth, max(deepest, self._deepest)
            self._built[id(node)] = _Built(node, value, left - self._left, self._named_leaves - leaves, height)
            return value
        self.spend(built.cost)
        self._named_leaves += built.named_leaves
        self._deepest = max(self._deepest, self._depth + built.height)
        if self._depth + built.height > _DEEPEST:
            raise RecursionError
        return built.value

    def _value(self, node: Any) -> Any:
        self.spend(_BRANCH_COST)
        if (kind := type(node)) is list or kind is tuple:
            return kind(map(self.build, node))
        value = self._called(unwrapped(node)) if (name := name_of(node)) is None else self._bare(name)
        if type(value) in (TensorData, np.ndarray, Unknown):
            self.spend(_TENSOR_COST)
            self._named_leaves += 1
        return value

    @abstractmethod
    def _named(self, name: str) -> Any:
        """The value that a bare name stands for, or None."""

    @abstractmethod
    def _maker(self, name: str) -> Maker | None: ...

    def _bare(self, name: str) -> Any:
        self.spend(len(name) // 4)
        return Unknown(name) if (value := self._named(name)) is None else value

    def _called(self, call: Call) -> Any:
        name, description = name_of(call.callee) or "the result of another call", None
        self.spend(len(call.arguments))
        try:
            if call.callee is PERSISTENT:
                return self._outside(call)
            if make := self._maker(name):
                return make(self, call)
        except UnreadableError as error:
            description = str(error)
        except TypeError:  # As from a release that has added an argument.
            description = f"{name} in a form that we do not know"
        except (ValueError, LookupError, OverflowError) as error:
            raise damaged(self.label, f"its pickle has an invalid {name.rpartition('.')[2]} ({error!s:.200})") from None
        self.spend(len(name) // 4)
        return Unknown(name, lambda: self.state(call.arguments), lambda: self.state(call.state), description)

    def _outside(self, call: Call) -> Any:
        found = self._find_outside(call.arguments[0])
        if type(found) is Storage:
            raise UnreadableError("a storage with no tensor")
        return found

    def storage(self, node: Any) -> Storage:
        if type(node) is not Call or node.callee is not PERSISTENT:
            raise TypeError
        storage: Storage = typed(self._find_outside(node.arguments[0]), Storage)
        return storage

    def known(self, node: Any) -> Any:
        """`build`, for what an object cannot do without."""
        if type(value := self.build(node)) is Unknown:
            raise UnreadableError(value.description)
        return value

    def entries(self, nodes: list[Any]) -> list[tuple[Any, Any]]:
        """From keys and values in turn. A key that a state cannot have becomes an `Unknown`."""
        pairs = []
        for key_node, value_node in zip(nodes[::2], nodes[1::2], strict=True):
            left = self._left
            key = self.key(key_node)
            key_cost, leaves = left - self._left, self._named_leaves
            pairs.append((key, self.build(value_node)))
            self.spend(key_cost * (self._named_leaves - leaves))  # It is a part of each name beneath it.
        return pairs

    def key(self, node: Any) -> Any:
        key = self.build(node)
        return key if type(key) is str else _fault_of_key(key) or key


def _fault_of_key(key: Any) -> Unknown | None:
    if type(key) is Unknown:
        return key
    if isinstance(key, TensorData | np.ndarray | Composite):
        return Unknown("torch.Tensor", description="a tensor as a key")
    if isinstance(key, tuple | frozenset):
        return next(filter(None, map(_fault_of_key, key)), None)
    if type(key) is int and key.bit_length() > _LONGEST_KEY_BITS:  # Python would refuse to print it.
        return Unknown("builtins.int", description="a vast integer as a key")
    return None
