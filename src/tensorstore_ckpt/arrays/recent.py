"""For readers whose boxes cut across an array's chunks, and who would otherwise decode each many times."""

from __future__ import annotations

from ..format.dtypes import NDArray
from .array import Array, ChunkedArray

_REMEMBERED = 4


def remembering(array: Array) -> Array:
    """The same values, with the last few chunks kept."""
    return _Remembering(array) if isinstance(array, ChunkedArray) and not isinstance(array, _Remembering) else array


class _Remembering(ChunkedArray):
    def __init__(self, array: Array) -> None:
        self.dtype, self.grid = array.dtype, array.grid
        self._array = array
        # Replaced and never changed, so that threads need no lock.
        self._recent: tuple[tuple[int, NDArray], ...] = ()

    def chunk_values(self, index: int) -> NDArray:
        values = dict(self._recent).get(index)
        if values is None:
            values = self._array.chunk_values(index)
            self._recent = ((index, values), *self._recent[: _REMEMBERED - 1])
        return values

    def _decode_chunk(self, index: int, out: NDArray) -> None:
        out[...] = self.chunk_values(index)
