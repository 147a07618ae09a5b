"""Whether live tensors can be overwritten without changing each other."""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np

from ..format.dtypes import NDArray


def _overlaps_itself(footprint: NDArray) -> bool:
    extent = footprint.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(footprint.strides, footprint.shape, strict=True) if n > 1):
        if stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def _bounds(footprint: NDArray) -> tuple[int, int]:
    """NumPy's `byte_bounds`, which has another home in each major release."""
    reaches = [stride * (length - 1) for stride, length in zip(footprint.strides, footprint.shape, strict=True)]
    first = footprint.ctypes.data
    if not footprint.size:
        return first, first
    return first + sum(min(0, reach) for reach in reaches), first + sum(
        max(0, reach) for reach in reaches
    ) + footprint.itemsize


def find_overlap(footprints: Mapping[str, NDArray], changing: Set[str]) -> tuple[str, str] | None:
    """Two tensors with elements in the same memory, of which one is `changing`. They may be one, if it is expanded."""
    reaching: list[tuple[int, str]] = []
    for (start, stop), name in sorted((_bounds(footprint), name) for name, footprint in footprints.items()):
        if name in changing and _overlaps_itself(footprints[name]):
            return name, name
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if changing & {name, other} and np.shares_memory(footprints[name], footprints[other]):
                return other, name
        reaching.append((stop, name))
    return None
