"""Reads thousands of small tensors in one loop. The usual path spends ten times as long on describing each."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.allocation import CACHE_LINE, aligned_bytes
from ..arrays.source import Source
from ..codecs.chunk import decode_chunk
from ..containers.locator import LocatedReader
from ..errors import CheckpointError
from ..format.checksums import crc32c
from ..format.dtypes import DTYPES, DType, NDArray
from ..format.layout import Layout
from ..format.paths import are_safe_paths
from ..format.table import WHOLE
from ..frameworks.base import Framework
from ..storage.addresses import is_remote
from .stored_source import StoredSource

# With fewer, the reads are scattered among those of large tensors, and are better left to the threads.
LEAST_TENSORS = 1000
# On the usual path, a larger part than one in this many would take longer than the whole file does here.
_LEAST_SHARE = 32
_GAP_BYTES = 16 << 10
_RUN_BYTES = 1 << 20


class _Maker(NamedTuple):
    """What the tensors of one kind and layout share."""

    layout: Layout
    dtype: DType
    nbytes: int
    wrap: Callable[[NDArray, DType, Any], Any]
    device: Any


def read_small(
    source: Source, indexes: Sequence[int], target: Callable[[str], tuple[Framework, Any]], dtype: DType | None
) -> dict[int, Any]:
    """Some of these tensors, by index. It raises nothing: the usual path meets each flaw again, and names it.

    `target` gives the framework and the device for the name of the framework that a tensor was saved from.
    Tensors that have to be cast to `dtype` are left out.
    """
    stored, least = source.whole, LEAST_TENSORS
    if not isinstance(stored, StoredSource):
        return {}
    if stored is not source and len(stored.names) >= least and not is_remote(stored.path):
        least = min(least, len(stored.names) // _LEAST_SHARE + 1)
    if len(indexes) < least:
        return {}
    values: dict[int, Any] = {}
    in_whole = indexes if stored is source else list(map(source.index_in_whole, indexes))
    if isinstance(stored.container, LocatedReader) and are_safe_paths(stored.manifest.arrays.path):
        with contextlib.suppress(CheckpointError, ValueError):
            _read(stored, stored.container, np.array(in_whole, np.int64), least, target, dtype, values)
    return values if stored is source else {i: values[j] for i, j in zip(indexes, in_whole, strict=True) if j in values}


def _read(
    source: StoredSource,
    container: LocatedReader,
    indexes: NDArray,
    least: int,
    target: Callable[[str], tuple[Framework, Any]],
    cast_to: DType | None,
    values: dict[int, Any],
) -> None:
    manifest = source.manifest
    kinds, arrays = np.array(manifest.tensors.kind)[indexes], np.array(manifest.tensors.array)[indexes]
    layouts, numbers = np.array(manifest.arrays.layout)[arrays], np.array(manifest.arrays.row)[arrays]
    small = np.array([_suits(layout, cast_to) for layout in manifest.layouts])[layouts]
    small &= np.array([kind.encoding is None for kind in manifest.kinds])[kinds] & (numbers < manifest.table.rows)
    if cast_to:  # Bytes with a lossy step are quantized blocks, which a cast turns into floats.
        is_bytes = np.array([layout.dtype == "uint8" for layout in manifest.layouts])[layouts]
        small &= ~(is_bytes & np.array([bool(kind.lossy) for kind in manifest.kinds])[kinds])
    # Tied tensors must come back as one object, which the usual path sees to.
    small &= np.bincount(arrays)[arrays] == 1
    if np.count_nonzero(small) < least:
        return
    pairs, maker_numbers = np.unique((layouts * len(manifest.kinds) + kinds)[small], return_inverse=True)
    makers = []
    for layout, kind in (divmod(pair, len(manifest.kinds)) for pair in pairs.tolist()):
        framework, device = target(manifest.kinds[kind].framework)
        if framework.is_staged(device):  # There the usual path sends them together.
            return
        found = manifest.layouts[layout]
        makers.append(_Maker(found, DTYPES[found.dtype], found.nbytes, framework.wrap, device))

    rows = source.table.rows(numbers[small])
    sizes = np.array([maker.nbytes for maker in makers])[maker_numbers]
    limit = container.file.size
    sound = (rows["kind"] == WHOLE) & (rows["length"] <= 2 * sizes + 1024) & (rows["start"] < limit)
    sound &= rows["offset"] < limit
    starts = (rows["start"] + rows["offset"])[sound].astype(np.int64)
    stops = starts + rows["length"][sound].astype(np.int64)
    columns = (indexes[small][sound], maker_numbers[sound], rows["crc32c"][sound])
    rooms = -(-sizes[sound] // CACHE_LINE) * CACHE_LINE
    for run in _runs(starts, stops, rooms):
        first = int(starts[run.start])
        data = container.file.view(first, int(stops[run].max()) - first).data
        memory, position = aligned_bytes(int(rooms[run].sum()), CACHE_LINE), 0
        writable = memory.data
        entries = [part.tolist() for part in (starts[run] - first, stops[run] - first, rooms[run])]
        for start, stop, room, index, maker, crc in zip(*entries, *(c[run].tolist() for c in columns), strict=True):
            layout_of, dtype, nbytes, wrap, device = makers[maker]
            stored = data[start:stop]
            if crc32c(stored) != crc:
                return
            out = np.ndarray(layout_of.shape, dtype.carrier, memory, position)
            if layout_of.codec == "none":
                writable[position : position + nbytes] = stored
            else:
                decode_chunk(layout_of.codec, stored, out, layout_of.chunks)
            values[index] = wrap(out, dtype, device)
            position += room


def _suits(layout: Layout, cast_to: DType | None) -> bool:
    dtype = DTYPES[layout.dtype]
    is_cast = cast_to not in (None, dtype) and dtype.kind == "float" and layout.shape
    return layout.is_small and layout.placement != "blob" and not is_cast


def _runs(starts: NDArray, stops: NDArray, rooms: NDArray) -> Iterator[slice]:
    """Stretches of chunks that follow each other in the file. Each is one read, and one block of memory."""
    gaps = starts[1:] - stops[:-1]
    breaks = (gaps < 0) | (gaps > _GAP_BYTES)
    for position in (starts, np.cumsum(rooms)):
        breaks |= np.diff(position // _RUN_BYTES) != 0
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(starts)]
    return (slice(*pair) for pair in itertools.pairwise(edges) if len(starts))
