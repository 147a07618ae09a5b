"""A state in memory as a source. Lazy tensors in it stay lazy."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.limits import MAX_AXES, within_limits
from ..format.tree import Keys, location, tensor_name
from ..format.tree_json import TreeEncoder, decode_tree
from ..frameworks.registry import framework_of
from ..sources.base import Source
from .checkpoint import Checkpoint, open
from .tensor import Tensor


class LiveSource(Source):
    """Refuses what cannot be saved when it is made. It reads no values until they are asked for."""

    format = "memory"
    label = "<memory>"

    def __init__(self, state: Any, keys: Keys = (), first_index: int = 0) -> None:
        """A `Writer` gives the `keys` at which `state` lies in its tree, and the count of tensors before it."""
        self.names = []
        self.keys: dict[str, Keys] = {}
        self._first_index = first_index
        self._tensors: list[TensorData] = []
        # Identities hold addresses, which mean something only while their owners live.
        self._owners: list[object] = []
        self.node = TreeEncoder("state", self._find_tensor).encode(
            state.tree if isinstance(state, Checkpoint) else state, keys
        )

    def _find_tensor(self, keys: Keys, value: Any) -> int | None:
        if framework := framework_of(value):
            try:
                data = framework.capture(value)
                if not within_limits(data.shape):
                    raise UnsupportedError(f"it has over {MAX_AXES} axes or 2**53 elements. Reshape it.")
            except UnsupportedError as error:
                raise UnsupportedError(f"Cannot save {location('state', keys)}: {error}") from None
        elif isinstance(value, Tensor):
            data = value._data
        else:
            return None
        name = tensor_name(keys)
        if name in self.keys:
            raise name_clash(name, self.keys[name], keys)
        self.keys[name] = keys
        self.names.append(name)
        self._tensors.append(data)
        self._owners.append(value)
        return self._first_index + len(self.names) - 1

    def tensor(self, index: int) -> TensorData:
        return self._tensors[index]

    def tree(self) -> Any:
        return decode_tree(msgspec.Raw(msgspec.json.encode(self.node)), len(self.names), self.label)

    def stored_bytes(self) -> int:
        return sum(data.nbytes for data in self._tensors)

    def close(self) -> None:
        pass


def name_clash(name: str, first: Keys, second: Keys) -> UsageError:
    places = f"{location('state', first)} and {location('state', second)}"
    return UsageError(f"{places} would both be named {name!r}. Rename one of them.")


def open_any(source: Any) -> Checkpoint:
    """Open a checkpoint, or present a state in memory as one."""
    if isinstance(source, Checkpoint | str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read"):
        return open(source)
    return Checkpoint(LiveSource(source), "numpy")
