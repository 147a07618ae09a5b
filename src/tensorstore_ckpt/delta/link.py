"""A delta's link to its base."""

from __future__ import annotations

from ..arrays.array import Array
from ..arrays.source import Source
from ..caching import cached_property
from ..errors import BaseMismatchError, CheckpointError
from ..format.manifest import BaseReference
from ..state.matching import NameMatcher
from ..storage.addresses import is_remote

HOW_TO_POINT = "Pass the right one as base= (--base on the command line, or --source-base for `convert`)."


class BaseLink:
    """`base` is the opened base, or why it could not be opened."""

    def __init__(self, label: str, reference: BaseReference, base: Source | CheckpointError, owner: bool) -> None:
        self.reference = reference
        self.base = base
        self._label = label
        self._owner = owner
        self._matcher = NameMatcher(base.names if isinstance(base, Source) else ())

    @property
    def source(self) -> Source:
        if isinstance(self.base, CheckpointError):
            raise self.base.with_traceback(None)
        return self.base

    @cached_property
    def remote(self) -> bool:
        """Whether any of the chain is on a server."""
        try:
            return any(is_remote(path) for path in self.source.paths())
        except CheckpointError:
            return False

    @property
    def confirmed(self) -> bool:
        """Whether the base is known to be the right one, before any of it is checked against a digest."""
        return self.reference.id is not None and self.source.id == self.reference.id

    def counterpart(self, name: str, array_number: int, array: Array) -> tuple[int, Array]:
        """The base's tensor that was recorded as `name`, and its stored array of that number."""
        source = self.source

        def fits(index: int) -> bool:
            arrays = source.tensor(index).arrays
            return array_number < len(arrays) and arrays_align(arrays[array_number], array)

        index = self._matcher.find([name], fits, source.identity)
        if index is None:
            raise self.mismatch(f"it has no {name!r} of type {array.dtype.name} and a shape like {array.shape}")
        return index, source.tensor(index).arrays[array_number]

    def mismatch(self, cause: str) -> BaseMismatchError:
        return mismatch(self._label, self.reference, self.source, cause)

    def close(self) -> None:
        if self._owner and isinstance(self.base, Source):
            self.base.close()


def arrays_align(old: Array, new: Array) -> bool:
    """The same type and shape, but for the length of the first axis."""
    return old.dtype is new.dtype and len(old.shape) == len(new.shape) and old.shape[1:] == new.shape[1:]


def describe(reference: BaseReference) -> str:
    what = f"the checkpoint with the id {reference.id}" if reference.id else "weights with no id"
    return f"{what}, then at {reference.hint!r}" if reference.hint else f"{what}, then in memory or out of reach"


def mismatch(label: str, reference: BaseReference, base: Source, cause: str) -> BaseMismatchError:
    return BaseMismatchError(
        f"{base.label!r} is not the base of {label!r}: {cause}. The base was {describe(reference)}. {HOW_TO_POINT}"
    )
