"""What `tsckpt show` and `stats` report of the values of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..arrays.array import Array
from ..arrays.cast import convert
from ..format.dtypes import NDArray

_BINS = 12


@dataclass
class Statistics:
    """All but the counts describe the finite values. Complex values count by their magnitude."""

    count: int = 0
    nan: int = 0
    infinite: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    bin_edges: list[float] = field(default_factory=list)
    bin_counts: list[int] = field(default_factory=list)


def statistics(array: Array) -> Statistics:
    """Two passes, a chunk at a time: one for the range, and one for the spread within it."""

    def pieces() -> Iterator[NDArray]:
        for index in range(array.grid.count):
            values = array.chunk_values(index).ravel().view(array.dtype.numpy)
            if array.dtype.kind == "complex":
                yield np.abs(convert(values, np.dtype(np.complex128)))
            else:
                yield convert(values, np.dtype(np.float64))

    result, low, high = Statistics(), math.inf, -math.inf
    for values in pieces():
        result.count += values.size
        result.nan += int(np.isnan(values).sum())
        result.infinite += int(np.isinf(values).sum())
        result.zero += int((values == 0).sum())
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
    if low <= high:
        result.min, result.max = low, high
        _add_spread(result, pieces, low, high)
    return result


def _add_spread(result: Statistics, pieces: Callable[[], Iterator[NDArray]], low: float, high: float) -> None:
    # Working on values scaled into [0, 1] avoids both overflow and cancellation.
    scale = max(abs(low), abs(high)) or 1.0
    start, width = low / scale, high / scale - low / scale
    bins = _BINS if width else 1
    counts, total, squares = np.zeros(bins, np.int64), 0.0, 0.0
    for values in pieces():
        unit = (values[np.isfinite(values)] / scale - start) / (width or 1.0)
        counts += np.bincount(np.minimum((unit * bins).astype(np.intp), bins - 1), minlength=bins)
        total, squares = total + float(unit.sum()), squares + float(np.square(unit).sum())
    mean, mean_square = total / int(counts.sum()), squares / int(counts.sum())
    result.mean = (start + mean * width) * scale
    result.std = math.sqrt(max(0.0, mean_square - mean**2)) * width * scale
    result.bin_edges = [low, *((start + width * edge / bins) * scale for edge in range(1, bins)), high]
    result.bin_counts = counts.tolist()
