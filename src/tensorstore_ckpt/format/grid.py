"""Regular chunk grids. Chunks are numbered in C order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
# One slice per axis, each with a start and a stop and no step.
Box: TypeAlias = tuple[slice, ...]

DEFAULT_CHUNK_BYTES = 1 << 20


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def box_shape(box: Box) -> Shape:
    return tuple([part.stop - part.start for part in box])


def whole_box(shape: Shape) -> Box:
    return tuple([slice(0, length) for length in shape])


def intersect(first: Box, second: Box) -> Box:
    """The common part of two boxes, which may be empty."""
    starts = [max(a.start, b.start) for a, b in zip(first, second, strict=True)]
    return tuple([slice(s, max(s, min(a.stop, b.stop))) for s, a, b in zip(starts, first, second, strict=True)])


def relative(box: Box, origin: Box) -> Box:
    """`box` as seen from the first corner of `origin`."""
    return tuple([slice(b.start - o.start, b.stop - o.start) for b, o in zip(box, origin, strict=True)])


def flat_index(coords: Sequence[int], shape: Shape) -> int:
    index = 0
    for coord, length in zip(coords, shape, strict=True):
        index = index * length + coord
    return index


def flat_span(box: Box, shape: Shape) -> tuple[int, int]:
    """The C-order positions from the first element of a non-empty box to just past its last."""
    return flat_index([part.start for part in box], shape), flat_index([part.stop - 1 for part in box], shape) + 1


class Grid:
    __slots__ = ("chunks", "count", "counts", "shape")

    def __init__(self, shape: Shape, chunks: Shape) -> None:
        self.shape = shape
        self.chunks = chunks
        self.counts = tuple(map(ceil_div, shape, chunks))
        self.count = math.prod(self.counts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.shape == other.shape and self.chunks == other.chunks

    def __hash__(self) -> int:
        return hash((self.shape, self.chunks))

    @property
    def contiguous(self) -> bool:
        """Whether the chunks, laid end to end, are the array in C order."""
        axis = next((axis for axis, length in enumerate(self.chunks) if length > 1), len(self.chunks))
        return self.count == 0 or self.chunks[axis + 1 :] == self.shape[axis + 1 :]

    def coords(self, index: int) -> Shape:
        coords = []
        for count in reversed(self.counts):
            index, coord = divmod(index, count)
            coords.append(coord)
        return tuple(reversed(coords))

    def box(self, index: int) -> Box:
        """The part of the array in a chunk. At the array's edge it is smaller than `chunks`."""
        if self.count == 1:
            return whole_box(self.shape)
        axes = zip(self.coords(index), self.chunks, self.shape, strict=True)
        return tuple([slice(coord * step, min((coord + 1) * step, length)) for coord, step, length in axes])

    def stretches(self, most: int) -> Iterator[tuple[range, Box]]:
        """All the chunks, in runs of up to `most` that are one box. Its C order is that of the chunks end to end."""
        if self.count == 1:
            yield range(1), whole_box(self.shape)
        elif most == 1 or not self.count or not self.contiguous:
            yield from ((range(index, index + 1), self.box(index)) for index in range(self.count))
        else:
            axis = max(axis for axis, count in enumerate(self.counts) if count > 1)
            along, step, length = self.counts[axis], self.chunks[axis], self.shape[axis]
            for origin in range(0, self.count, along):
                box = self.box(origin)
                before, after = box[:axis], box[axis + 1 :]
                for first in range(0, along, most):
                    stop = min(along, first + most)
                    span = slice(first * step, min(stop * step, length))
                    yield range(origin + first, origin + stop), (*before, span, *after)

    def overlapping(self, box: Box) -> Iterator[int]:
        if 0 not in box_shape(box):
            spans = [range(b.start // n, ceil_div(b.stop, n)) for b, n in zip(box, self.chunks, strict=True)]
            for coords in itertools.product(*spans):
                yield flat_index(coords, self.counts)


def clipped_grid(shape: Shape, chunks: Shape) -> Grid:
    """A grid whose chunks are cut down to the array."""
    return Grid(shape, tuple([max(1, min(step, length)) for step, length in zip(chunks, shape, strict=True)]))


@lru_cache(maxsize=1024)
def row_grid(shape: Shape, itemsize: int, target_bytes: int = DEFAULT_CHUNK_BYTES) -> Grid:
    """Chunks of whole rows up to `target_bytes`, evened out so that the last one needs little padding."""
    if 0 in shape:
        return Grid(shape, (1,) * len(shape))
    chunks = []
    room = max(1, target_bytes // itemsize)
    for length in reversed(shape):
        chunks.append(ceil_div(length, ceil_div(length, max(1, room))))
        room //= length
    return Grid(shape, tuple(reversed(chunks)))
