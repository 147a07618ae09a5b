"""A state in memory as a source. Lazy tensors in it stay lazy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..arrays.allocation import SharedMemory
from ..arrays.source import LazyTensor, Source, lazy_data, lazy_source
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import NDArray
from ..format.grid import Shape
from ..format.limits import MAX_AXES, within_limits
from ..format.tree import Keys, TensorRef, location, replace_refs, tensor_name
from ..format.tree_json import TreeEncoder, decode_tree, encoded
from ..frameworks.numpy_arrays import array_identity, is_ordinary
from ..frameworks.registry import framework_named, framework_of


def is_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor | TensorData) or framework_of(value) is not None


def describe_tensor(value: Any) -> TensorData:
    """Of a value for which `is_tensor` holds. An `UnsupportedError` has the cause, and the caller adds the place."""
    if isinstance(value, LazyTensor):
        return lazy_data(value)
    framework = framework_of(value)
    data: TensorData = framework.capture(value) if framework else value
    check_limits(data.shape if data.kind.encoding else data.arrays[0].grid.shape)
    return data


def check_limits(shape: Shape) -> None:
    if not within_limits(shape):
        raise UnsupportedError(f"it has over {MAX_AXES} axes or 2**53 elements. Reshape it.")


class LiveSource(Source):
    """Refuses what cannot be saved when it is made. It reads no values until they are asked for."""

    format = "memory"
    label = "<memory>"
    # Of a snapshot: where its arrays lie, if another process can map them.
    shared_memory: SharedMemory | None = None

    def __init__(self, state: Any, keys: Keys = (), first_index: int = 0, root: str = "state") -> None:
        """A `Writer` gives the `keys` at which `state` lies in its tree, and the count of tensors before it."""
        self.names = []
        self.keys: dict[str, Keys] = {}
        self._first_index = first_index
        self._root = root
        # An ordinary array is described on demand, since that costs more than saving a small one.
        self._tensors: list[TensorData | None] = []
        # Identities hold addresses, which mean something only while their owners live.
        self.owners: list[Any] = []
        encoder = TreeEncoder(root, self._find_tensor)
        self.node = encoder.encode(state, keys)
        inside = set(encoder.composites)
        self._parts = {name for name, path in self.keys.items() if path[:-1] in inside} if inside else set()

    @staticmethod
    def of(state: Any) -> LiveSource:
        """For a state that may have been described already."""
        return state if isinstance(state, LiveSource) else LiveSource(state)

    def _find_tensor(self, keys: Keys, value: Any) -> int | None:
        if is_ordinary(value):
            data = None
        elif is_tensor(value):
            try:
                data = describe_tensor(value)
            except UnsupportedError as error:
                raise UnsupportedError(f"Cannot store {location(self._root, keys)}: {error}") from None
        else:
            return None
        name = tensor_name(keys)
        if name in self.keys:
            raise name_clash(name, self.keys[name], keys)
        self.keys[name] = keys
        self.names.append(name)
        self._tensors.append(data)
        self.owners.append(value)
        return self._first_index + len(self.names) - 1

    def tensor(self, index: int) -> TensorData:
        data = self._tensors[index]
        if data is None:
            data = self._tensors[index] = framework_named("numpy").capture(self.owners[index])
        return data

    def detach(self, copies: list[TensorData]) -> None:
        """Let go of the state's own tensors, in favour of these copies."""
        self._tensors, self.owners = [*copies], []

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a snapshot can be sent to another process."""
        if self.shared_memory is None:
            return super().__reduce__()
        tensors = [self.tensor(index) for index in range(len(self.names))]
        return LiveSource, ({},), {"names": self.names, "node": self.node, "_tensors": tensors, "_parts": self._parts}

    def part_names(self) -> set[str]:
        return self._parts

    def ordinary_array(self, index: int) -> NDArray | None:
        return self.owners[index] if self._tensors[index] is None else None

    def identity(self, index: int) -> Hashable | None:
        data = self._tensors[index]
        return array_identity(self.owners[index]) if data is None else data.identity

    def ties(self) -> list[list[str]]:
        # Arrays that each own their memory share none, which spares asking for their addresses.
        owning = {id(owner) for owner in self.owners if type(owner) is np.ndarray and owner.flags.owndata}
        return [] if len(owning) == len(self.names) else super().ties()

    def tree(self) -> Any:
        tree = decode_tree(encoded(self.node), self._first_index + len(self.names), self.label)
        return (
            replace_refs(tree, lambda _, ref: TensorRef(ref.index - self._first_index)) if self._first_index else tree
        )

    def stored_bytes(self) -> int:
        return sum(self.tensor(index).nbytes for index in range(len(self.names)))

    def paths(self) -> set[str]:
        return {path for source in self.lazy_sources() for path in source.paths()}

    def depth(self) -> int:
        return max((source.depth() for source in self.lazy_sources()), default=0)

    def lazy_sources(self) -> set[Source]:
        return {lazy_source(owner) for owner in self.owners if isinstance(owner, LazyTensor)}

    def close(self) -> None:
        pass


def name_clash(name: str, first: Keys, second: Keys) -> UsageError:
    where = f"{location('state', first)} and {location('state', second)}"
    return UsageError(f"{where} would both be named {name!r}. Rename one of them.")
