"""Whether live tensors can be overwritten without changing each other."""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..format.dtypes import NDArray


def _overlaps_itself(footprint: NDArray) -> bool:
    extent = footprint.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(footprint.strides, footprint.shape, strict=True) if n > 1):
        if stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def find_overlap(footprints: Mapping[str, NDArray], changing: Set[str]) -> tuple[str, str] | None:
    """Two tensors with elements in the same memory, of which one is `changing`. They may be one, if it is expanded."""
    reaching: list[tuple[int, str]] = []
    for (start, stop), name in sorted((byte_bounds(footprint), name) for name, footprint in footprints.items()):
        if name in changing and _overlaps_itself(footprints[name]):
            return name, name
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if changing & {name, other} and np.shares_memory(footprints[name], footprints[other]):
                return other, name
        reaching.append((stop, name))
    return None
