"""What every source of tensors offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

from ..caching import cached_property
from ..errors import UnsupportedError, damaged
from ..format.dtypes import NDArray
from ..format.tree import TensorRef
from .tensor_data import TensorData

_Key = TypeVar("_Key")


class Source(ABC):
    format: str
    label: str
    names: list[str]
    # Only our own checkpoints have one.
    id: str | None = None
    # Changes when the source is written again.
    version: object = None
    # Where a delta can find it again: an absolute path, or a Hub address at a fixed commit.
    address: str | None = None
    # A function and its arguments that open this version again in another process.
    reopen: tuple[Callable[..., Source], tuple[Any, ...]] | None = None
    # If it was opened as a folder: `left_out` of that folder.
    folder_left_out: Callable[[Collection[str]], list[str]] | None = None

    @abstractmethod
    def tensor(self, index: int) -> TensorData:
        """Describe a tensor, with no read of its data."""

    @abstractmethod
    def stored_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def tree(self) -> Any:
        """A new copy of the saved state, with a `TensorRef` for each tensor."""
        return {name: TensorRef(index) for index, name in enumerate(self.names)}

    def metadata(self) -> dict[Any, Any]:
        return {}

    def paths(self) -> set[str]:
        """The local files and directories that the values come from, through any chain of bases."""
        return set()

    def left_out(self, kept: Collection[str]) -> list[str]:
        """Warnings that name what a copy lacks of the source's folder, if it holds the files `kept` as well."""
        return self.folder_left_out(kept) if self.folder_left_out else []

    def depth(self) -> int:
        """How many deltas lie between the values and a full checkpoint."""
        return 0

    def check_chain(self) -> None:
        """Raise the error of the first base that could not be opened. Counting the links follows each of them."""
        self.depth()

    def ordinary_array(self, index: int) -> NDArray | None:
        """The live NumPy array that a tensor is, if it can be stored with no description from `tensor`."""
        return None

    def identity(self, index: int) -> Hashable | None:
        return self.tensor(index).identity

    def ties(self) -> list[list[str]]:
        """The names of each tensor that has several. Most states have none, which is quicker to see than to group."""
        identities = {self.identity(index) or index for index in range(len(self.names))}
        return [] if len(identities) == len(self.names) else [names for names, _ in tied_names(self) if names[1:]]

    @cached_property
    def indexes(self) -> dict[str, int]:
        indexes = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(indexes) != len(self.names):
            raise damaged(self.label, "two of its tensors have the same name")
        return indexes

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen is None:
            raise UnsupportedError(f"{self.label!r} cannot be sent to another process. Save it and send the path.")
        return self.reopen


def distinct(tensors: Iterable[tuple[_Key, TensorData]]) -> list[tuple[list[_Key], TensorData]]:
    """Each distinct tensor, with all the keys that it came under."""
    groups: dict[Hashable, tuple[list[_Key], TensorData]] = {}
    for place, (key, data) in enumerate(tensors):
        groups.setdefault(data.identity or place, ([], data))[0].append(key)
    return list(groups.values())


def originals(tensors: Iterable[tuple[_Key, TensorData]]) -> dict[_Key, _Key]:
    """For each key of a tensor that came before, the first key of that tensor."""
    return {key: keys[0] for keys, _ in distinct(tensors) for key in keys[1:]}


def tied_names(source: Source) -> list[tuple[list[str], TensorData]]:
    """Each distinct tensor, with all its names."""
    return distinct((name, source.tensor(index)) for index, name in enumerate(source.names))
