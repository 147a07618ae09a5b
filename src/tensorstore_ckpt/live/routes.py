"""The two ways from one version to a later one: through each delta between them, or by reading the later one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ..arrays.source import Source
from ..arrays.staging import DeviceArray
from ..arrays.stored import StoredArray
from ..codecs.sparse import Changes
from ..delta.decoding import DeltaArray
from ..errors import BaseMismatchError
from ..format.checksums import digest
from ..format.dtypes import as_bytes
from ..format.table import RESIDUAL, WHOLE
from ..parallel import Workers, run_all
from ..reading.sharded_source import ShardedSource
from ..reading.stored_source import StoredSource
from ..reading.update import Cell, TensorUpdate
from ..storage.read_ahead import ReadAhead

# An update, and the index of its tensor in a version.
Target = tuple[TensorUpdate, int]


class NoRoute(Exception):
    """The deltas are sound, but are not of the kind that can be followed with no base at hand."""


def outline(version: Source) -> Hashable:
    """The names and ties of a version. Where two have the same, each tensor of a delta rests on its own past."""
    if isinstance(version, ShardedSource):
        return tuple(version.names), tuple(version.index.tensors.stored)
    return tuple(version.names), isinstance(version, StoredSource) and tuple(version.manifest.tensors.array)


def fingerprint(update: TensorUpdate) -> Hashable:
    """Of the values that a tensor has now. It stands in for the digests where those cannot be checked."""
    if isinstance(array := update.live, DeviceArray):
        return array.bus.checksum(array)
    boxes = map(array.grid.box, range(array.grid.count))
    return digest(b"".join([digest(as_bytes(array.values(box))) for box in boxes]))


def needs_fingerprint(update: TensorUpdate) -> bool:
    return update.on_device or update.fill.live.shape != update.fill.saved.shape


def not_as_left(name: str) -> BaseMismatchError:
    return BaseMismatchError(f"{name} has been changed since the last update.")


def read_version(targets: Sequence[Target], threads: int | None) -> None:
    """Reads only the chunks that the tensors are not known to have already."""
    wanted = [(update, cell) for update, _ in targets for cell in update.cells(update.fill.saved)]
    held: set[int] = set()

    def compare(position: int, update: TensorUpdate, cell: Cell) -> None:
        if not update.on_device and update.holds(cell):
            held.add(position)

    def read(update: TensorUpdate, cell: Cell) -> None:
        update.overwrite(cell, cell.values())

    with Workers(threads) as workers:
        run_all(workers, ((partial(compare, at, *pair), pair[1].nbytes) for at, pair in enumerate(wanted)))
    wanted = [pair for at, pair in enumerate(wanted) if at not in held]
    remote = (cell for _, cell in wanted if cell.array.remote)
    fetching = ReadAhead(extent for cell in remote for extent in cell.array.extents(cell.array.grid.box(cell.number)))
    with fetching, Workers(threads, in_order=fetching.is_remote) as workers:
        run_all(workers, ((partial(read, *pair), pair[1].nbytes) for pair in wanted))


def follow_deltas(targets: Sequence[Target], deltas: Sequence[Source], threads: int | None) -> None:
    """The first delta is against the version that the tensors were left at, and the last is that of their fills."""
    histories = [(update, history) for update, index in targets for history in _histories(update, index, deltas)]
    remote = (cell for _, history in histories for cell in history if cell.array.remote)
    fetching = ReadAhead(extent for cell in remote for extent in _stored(cell).own_extents(cell.number))
    with fetching, Workers(threads, in_order=fetching.is_remote) as workers:
        run_all(workers, ((partial(_follow, *pair), pair[1][0].nbytes) for pair in histories))


def _stored(cell: Cell) -> StoredArray:
    if not isinstance(cell.array, StoredArray) or cell.array.layout.residual not in (None, "sparse"):
        raise NoRoute
    return cell.array


def _histories(update: TensorUpdate, index: int, deltas: Sequence[Source]) -> Iterator[list[Cell]]:
    """Each cell in each delta, oldest first, from the last one that stores it whole."""
    tensors = [*(delta.tensor(index) for delta in deltas[:-1]), update.fill.saved]
    versions = list(map(update.cells, tensors))
    for earlier, data in zip(versions[:-1], tensors, strict=False):
        places = ([(cell.array.grid, *cell[1:]) for cell in cells] for cells in (earlier, versions[-1]))
        if (data.dtype, data.shape) != (tensors[-1].dtype, tensors[-1].shape) or next(places) != next(places):
            raise NoRoute
    for history in zip(*versions, strict=True):
        wholes = [at for at, cell in enumerate(history) if _stored(cell).row(cell.number).kind == WHOLE]
        yield list(history[max(wholes, default=0) :])


def _follow(update: TensorUpdate, history: list[Cell]) -> None:
    first, last = history[0], history[-1]
    changes: list[Changes] = [
        cell.array.changes(cell.number)
        for cell in history
        if isinstance(cell.array, DeltaArray) and cell.array.row(cell.number).kind == RESIDUAL
    ]
    if _stored(first).row(first.number).kind == WHOLE:
        values = first.array.chunk_values(first.number)
        for each in changes:
            each.patch(values)
        _stored(last).check_digest(last.number, values)
        update.overwrite(last, values if last.is_whole else values[last.within].copy())
        return
    if last.is_whole and not update.on_device:
        values = update.live.values(last.region)
        values = values.copy() if changes else values  # The copy stays in the CPU's cache.
        for each in changes:
            each.patch(values)
        if not last.has_digest_of(values):
            raise not_as_left(update.fill.name)
    update.move(last, changes)
