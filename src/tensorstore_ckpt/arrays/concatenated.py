"""An array whose elements lie in pieces of other arrays, end to end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ..format.dtypes import DType, NDArray
from ..format.grid import Box, Grid, Shape, flat_span
from ..storage.files import Extent
from .array import Array
from .flat import FlatArray


class Span(NamedTuple):
    """Of an array with one axis."""

    array: Array
    start: int
    length: int

    @property
    def box(self) -> Box:
        return (slice(self.start, self.start + self.length),)


class Spans:
    """Spans, end to end. What does not fit raises `ValueError`."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = list(spans)
        self._starts = [0, *accumulate(span.length for span in self.spans)]
        self.length = self._starts[-1]

    @staticmethod
    def of(arrays: Iterable[Array]) -> Spans:
        return Spans(Span(array, 0, length) for array in arrays for (length,) in [array.shape])

    def cut(self, start: int, length: int) -> Iterator[Span]:
        if not 0 <= start <= start + length <= self.length:
            raise ValueError(f"{self.length} elements have no {length} from {start} on")
        at = bisect_right(self._starts, start) - 1
        while length:
            span, skipped = self.spans[at], start - self._starts[at]
            if taken := min(length, span.length - skipped):
                yield Span(span.array, span.start + skipped, taken)
            start, length, at = start + taken, length - taken, at + 1


class ConcatenatedArray(FlatArray):
    def __init__(self, spans: Iterable[Span], shape: Shape, dtype: DType) -> None:
        """Elements beyond the shape are padding."""
        super().__init__(shape, dtype)
        self._spans = Spans(spans)
        arrays = [span.array for span in self._spans.spans]
        self.remote = any(array.remote for array in arrays)
        if self._spans.length < self.size or any(array.dtype is not dtype for array in arrays):
            raise ValueError(f"the pieces do not make up {dtype.name} {shape}")

    def _read_run(self, start: int, out: NDArray) -> None:
        rest = out.reshape(-1)
        for span in self._spans.cut(start, out.size):
            span.array.read_box(span.box, rest[: span.length])
            rest = rest[span.length :]

    def extents(self, box: Box) -> Iterable[Extent]:
        start, stop = flat_span(box, self.shape)
        return (extent for span in self._spans.cut(start, stop - start) for extent in span.array.extents(span.box))

    def prepared(self, grid: Grid) -> Array:
        return self if grid.contiguous else super().prepared(grid)
