"""The coordinator's plan: one writer for each element, chunks that line up, and all that the index can know by then."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import msgspec

from ..arrays.array import DeferredArray
from ..arrays.source import tied_names
from ..arrays.tensor_data import TensorData
from ..errors import UsageError
from ..format.dtypes import DTYPES
from ..format.grid import DEFAULT_CHUNK_BYTES, Box, Shape, ceil_div, clipped_grid, row_grid
from ..format.index import JoinedColumns, JoinedKind
from ..format.limits import MAX_CHUNK_BYTES
from ..format.manifest import BaseReference, escape_text
from ..format.tiling import MAX_BOXES, Tiling, box_name, overlapping_cells, tiling_of
from ..format.tree import Keys, map_tree
from ..format.tree_json import encoded
from ..lossy.rules import Rule, RuleList
from ..lossy.source import LossySource
from ..state.live import LiveSource
from .merging import Leaf, Merger, tensors_in
from .rank_state import RankSummary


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


# Plain tensors up to this size all come from the lowest rank, so that statistics which differ still belong together.
_SPREAD_BYTES = 64 << 10


class TensorsToWrite(NamedTuple):
    """The tensors of which a group's ranks may write boxes. In columns, since they are sent once for each rank."""

    name: list[str]
    index_in_outline: list[int]
    tiling: list[int]
    rule: list[Rule | None]


class WritePlan(NamedTuple):
    """What one rank is told."""

    write_id: str
    # The base that the index will name.
    base: BaseReference | None
    rank: int
    tensors: TensorsToWrite
    # For each tiling, the boxes that this rank writes. None stands for the whole tensor.
    boxes: dict[int, list[Box | None]]


class Plan:
    def __init__(self, summaries: Sequence[RankSummary], rules: RuleList, chunk_size: int | None) -> None:
        merger = Merger(summaries)
        self._summaries, self._groups, self._differing = summaries, merger.groups, merger.differing
        self._chunk_bytes = min(chunk_size or DEFAULT_CHUNK_BYTES, MAX_CHUNK_BYTES)
        self._holdings: dict[Hashable, Holdings] = {}
        self._tilings: dict[Tiling, int] = {}
        self._cut: dict[Hashable, int] = {}
        # For each number of replicas, a heap of the bytes that each has been given.
        self._loads: dict[int, list[tuple[int, int]]] = {}
        self._tensors_to_write = [TensorsToWrite([], [], [], []) for _ in self._groups]
        self._rules: dict[Rule | None, Rule | None] = {}
        found = tensors_in(merger.tree)
        # Tensors with no values stand in, so that names, ties and rules work as in any save.
        source = LiveSource(map_tree(partial(_stand_in, self._identities(found)), merger.tree))
        stored = LossySource(source, rules) if rules.lossy else source
        kinds: dict[JoinedKind, int] = {}
        rows: dict[str, tuple[int, int, int]] = {}
        self.raw_bytes = 0
        for names, data in tied_names(source):
            index, rule = source.indexes[names[0]], rules.rule_for(names, data)
            tiling, chunks = self._assign(names[0], found[index], data, rule)
            final = stored.tensor(index)
            kind = JoinedKind(final.kind.framework, final.dtype.name, chunks, final.kind.lossy)
            rows |= dict.fromkeys(names, (kinds.setdefault(kind, len(kinds)), tiling, index))
            self.raw_bytes += data.original_bytes
        columns = ([rows[name][column] for name in source.names] for column in range(3))
        self.tensors = JoinedColumns(list(map(escape_text, source.names)), *columns)
        self.kinds, self.tilings = list(kinds), list(self._tilings)
        self.tree: msgspec.Raw = encoded(source.node)
        self.warnings = merger.warnings() + rules.warnings()

    def _layout(self, leaf: Leaf) -> tuple[tuple[int, int], ...]:
        return tuple([(group, self._groups[group].outline.layout[index]) for group, index in leaf.holders.items()])

    def _identities(self, found: list[Leaf]) -> dict[Leaf, Hashable]:
        """Two tensors are tied if they share memory on every rank that holds any of them."""
        return {
            leaf: (
                leaf.described,
                self._layout(leaf),
                *[self._groups[group].outline.tied_to[index] for group, index in leaf.holders.items()],
            )
            for leaf in found
        }

    def _assign(self, name: str, leaf: Leaf, data: TensorData, rule: Rule | None) -> tuple[int, Shape | None]:
        """Gives out the boxes of a tensor. Returns its tiling, and its chunk shape if it has several boxes."""
        layout = self._layout(leaf)
        if layout not in self._holdings:
            ranks = sorted((rank, entry) for group, entry in layout for rank in self._groups[group].ranks)
            held = [(rank, box) for rank, entry in ranks for box in self._summaries[rank].boxes[entry]]
            self._holdings[layout] = Holdings(name, leaf.described.shape, held)
        holdings, chunks = self._holdings[layout], None
        if not holdings.is_whole:
            chunks = holdings.chunks(data.dtype.itemsize, self._chunk_bytes, rule.chunks if rule else None)
            rule = _rule_for_boxes(rule, chunks)
        spread = leaf.described.distributed or data.nbytes > _SPREAD_BYTES
        replica = self._least_loaded(holdings.replicas, data.nbytes) if spread else 0
        key = (layout, chunks, 0 if leaf.keys in self._differing else replica)
        if key not in self._cut:
            self._cut[key] = self._tilings.setdefault(holdings.tiling(*key[1:]), len(self._tilings))
        rule = self._rules.setdefault(rule, rule)  # Equal ones are then sent once.
        for group, index in leaf.holders.items():
            tensors = self._tensors_to_write[group]
            tensors.name.append(name)
            tensors.index_in_outline.append(index)
            tensors.tiling.append(self._cut[key])
            tensors.rule.append(rule)
        return self._cut[key], chunks

    def _least_loaded(self, replicas: int, nbytes: int) -> int:
        """It goes by the order of the tree alone, so the next save of the state finds its base in the same piece."""
        if replicas not in self._loads:
            self._loads[replicas] = [(0, replica) for replica in range(max(1, replicas))]
        load, replica = self._loads[replicas][0]
        heapq.heapreplace(self._loads[replicas], (load + nbytes, replica))
        return replica

    def write_plans(self, write_id: str, base: BaseReference | None) -> list[WritePlan]:
        boxes: list[dict[int, list[Box | None]]] = [{} for _ in self._summaries]
        for number, tiling in enumerate(self.tilings):
            for cell, rank in enumerate(tiling.writers):
                boxes[rank].setdefault(number, []).append(tiling.box(cell) if tiling.count > 1 else None)
        tensors = {
            rank: tensors
            for group, tensors in zip(self._groups, self._tensors_to_write, strict=True)
            for rank in group.ranks
        }
        return [WritePlan(write_id, base, rank, tensors[rank], boxes[rank]) for rank in range(len(boxes))]


def _rule_for_boxes(rule: Rule | None, chunks: Shape) -> Rule:
    if rule is None:
        return Rule("*", chunks=chunks)
    return rule if rule.bits else dataclasses.replace(rule, chunks=chunks)


def _no_values() -> NoReturn:
    raise AssertionError("The coordinator has no values to read.")


def _stand_in(identities: dict[Leaf, Hashable], keys: Keys, leaf: Any) -> Any:
    if not isinstance(leaf, Leaf):
        return leaf
    arrays = [DeferredArray(_no_values, shape, DTYPES[dtype]) for dtype, shape in leaf.described.arrays]
    return TensorData(leaf.described.kind, tuple(arrays), identities[leaf])
