"""One rank writes its boxes, as an ordinary single file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..arrays.array import Array, DeferredArray, MemoryArray
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData
from ..errors import UsageError
from ..format.grid import Box, box_shape, intersect, relative
from ..format.index import piece_name
from ..format.tiling import box_name
from ..lossy.rules import ChosenRules, Rule
from ..parallel import ranks_on_this_machine, thread_count
from ..reading.checkpoint import opened
from ..reading.sharded_source import ShardedSource
from ..state.live import LiveSource
from ..storage import addresses
from ..writing.background import save_in_writer
from ..writing.catalog import SaveReport
from ..writing.options import SaveOptions
from ..writing.session import Session
from .planning import WritePlan
from .rank_state import RankState


def piece_of(rank_state: RankState, write_plan: WritePlan) -> tuple[LiveSource, dict[str, Rule | None]]:
    """The tensors that a rank writes, and the rule of each."""
    tensors: dict[str, TensorData] = {}
    rules: dict[str, Rule | None] = {}
    for whole_name, index, tiling, rule in zip(*write_plan.tensors, strict=True):
        boxes = write_plan.boxes.get(tiling, ())
        blocks = rank_state.blocks(index) if boxes else []
        for box in boxes:
            name = whole_name if box is None else box_name(whole_name, box)
            if name in tensors:
                raise UsageError(f"{name!r} names both a tensor and a box of another. Rename it.")
            data = blocks[0][1] if box is None else _cut(blocks, box)
            tensors[name], rules[name] = data._replace(identity=None), rule  # The index has the ties.
    source = LiveSource(tensors)
    source.shared_memory = rank_state.shared_memory
    return source, rules


def write_piece(folder: str, rank_state: RankState, write_plan: WritePlan, options: SaveOptions) -> SaveReport | None:
    """None if the rank has nothing to write."""
    source, rules = piece_of(rank_state, write_plan)
    if not source.names:
        return None
    with _base_of_piece(options, write_plan) as base:
        return save_piece(folder, source, write_plan, replace(options, base=base, rules=ChosenRules(rules)))


def save_piece(folder: str, source: LiveSource, write_plan: WritePlan, options: SaveOptions) -> SaveReport:
    path = addresses.join(folder, piece_name(write_plan.write_id, write_plan.rank))
    threads = thread_count(options.threads, ranks_on_this_machine())
    return save_in_writer(Session(path, None, replace(options, container="file", threads=threads)), source)


def _cut(blocks: list[tuple[Box, TensorData]], box: Box) -> TensorData:
    held, data = next((held, data) for held, data in blocks if intersect(held, box) == box)
    if held == box:
        return data
    array, within = data.arrays[0], relative(box, held)
    part: Array = DeferredArray(partial(array.values, within), box_shape(box), array.dtype)
    if isinstance(array, MemoryArray):
        part = MemoryArray(array.values(within), array.dtype)
    return data._replace(arrays=(part,))


@contextlib.contextmanager
def _base_of_piece(options: SaveOptions, write_plan: WritePlan) -> Iterator[Source | None]:
    """Of a sharded base, the piece of the same rank. Any other base can serve the tensors that are saved whole."""
    if options.base is None:
        yield None
        return
    with opened(options.base, storage_options=options.storage_options) as source:
        rank = write_plan.rank
        if write_plan.base is None or write_plan.base.id != source.id:
            raise UsageError(
                f"The base of rank {rank}, {source.label!r}, is not the first rank's. "
                "Give every rank the same base, and save nothing over it meanwhile."
            )
        if not isinstance(source, ShardedSource):
            yield source
        else:
            yield source.piece(rank) if rank in source.piece_ids else None
