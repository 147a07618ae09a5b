"""From the boxes that the ranks hold to a tiling: one writer for each element, and chunks that line up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..errors import UsageError
from ..format.grid import Box, Shape, ceil_div, clipped_grid, row_grid
from ..format.tiling import MAX_BOXES, Tiling, box_name, overlapping_cells, tiling_of


class Holdings:
    """Who holds which part of a tensor. It refuses boxes that leave a gap, or that overlap without being equal."""

    def __init__(self, name: str, shape: Shape, held: Sequence[tuple[int, Box]]) -> None:
        """`held` has each rank with a box of its own, by rising rank."""
        self._name, self._shape = name, shape
        holders: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for rank, box in held:
            holders.setdefault(tuple([(span.start, span.stop) for span in box]), []).append(rank)
        self._boxes = [(tuple([slice(*span) for span in spans]), ranks) for spans, ranks in holders.items()]
        self.replicas = min(map(len, holders.values()), default=0)
        self._edges = [
            [0, *sorted({length, *(edge for spans in holders for edge in spans[axis] if edge)})]
            for axis, length in enumerate(shape)
        ]
        if tuple([edges[-1] for edges in self._edges]) != shape:
            raise UsageError(f"A shard of {name!r} reaches past its shape {shape}. Mend its metadata.")
        self._largest = tuple([max(b - a for a, b in itertools.pairwise(edges)) for edges in self._edges])
        self.is_whole = all(len(edges) == 2 for edges in self._edges)

    def chunks(self, itemsize: int, target_bytes: int, asked: Sequence[int | None] | None) -> Shape:
        """One chunk shape for all boxes. Where a near one divides them, no box needs a further cut."""
        largest = self._largest
        if asked is not None:
            return clipped_grid(largest, tuple([s or n for s, n in zip(asked, largest, strict=True)])).chunks
        chunks = []
        for step, length, edges in zip(
            row_grid(largest, itemsize, target_bytes).chunks, largest, self._edges, strict=True
        ):
            fewest = ceil_div(length, step)
            dividing = (length // count for count in range(fewest, 2 * fewest + 1) if length % count == 0)
            chunks.append(next(dividing, step) if len(edges) > 2 else step)
        return tuple(chunks)

    def tiling(self, chunks: Shape | None, replica: int) -> Tiling:
        """`replica` says which of the ranks that hold a box writes it."""
        edges = self._edges if chunks is None else list(map(_aligned, self._edges, chunks))
        count = math.prod([len(axis) - 1 for axis in edges])
        if count > MAX_BOXES:
            raise UsageError(f"{self._name!r} would be cut into {count:,} boxes, over {MAX_BOXES:,}. Shard it coarser.")
        writers = [-1] * count
        for box, ranks in self._boxes:
            for cell in [0] if 0 in self._shape else overlapping_cells(edges, box):
                if writers[cell] >= 0:
                    raise UsageError(
                        f"The shard {box_name(self._name, box)!r} of rank {ranks[0]} overlaps another one of rank "
                        f"{writers[cell]}. Give the tensor the same mesh and placements on every rank."
                    )
                writers[cell] = ranks[replica]
        tiling = tiling_of(edges, writers)
        if -1 in writers:
            raise UsageError(
                f"No rank holds {box_name(self._name, tiling.box(writers.index(-1)))!r}. "
                "Save with a process group that has every rank of the tensor's mesh, and from each of them."
            )
        return tiling


def _aligned(edges: list[int], step: int) -> list[int]:
    """A box that starts within a chunk is cut where that chunk ends, so that its own chunks are those of the whole."""
    cuts = {min(ceil_div(start, step) * step, stop) for start, stop in itertools.pairwise(edges)}
    return sorted(cuts.union(edges))
