"""The optional C code in native/. Of frames it takes those that need no more than Huffman coding."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ..format.checksums import Bytes
from ..format.dtypes import NDArray
from ..format.grid import DEFAULT_CHUNK_BYTES


def _built(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None


frames, residuals = _built("_frames"), _built("_residual")

# A smaller frame is copied, so that it does not keep a much larger buffer alive.
_SMALLEST_VIEW = 64 << 10
# A smaller copy does not pay for the wait until its stores have reached memory.
_SMALLEST_PAST_CACHE = 64 << 10
# Chunks of these sizes are coded into buffers that are used again. `malloc` would have each page faulted in anew.
_POOLED = range(DEFAULT_CHUNK_BYTES // 4, DEFAULT_CHUNK_BYTES + 1)


class _Pooled(np.ndarray[Any, Any]):
    """Marks a buffer as the pool's."""


_pool: list[_Pooled] = []


def encode(function: Callable[..., int], data: Bytes, option: int | bytes, count: int = 1) -> Bytes | None:
    """The `count` frames that one of the extension's encoders writes, or None if it declines."""
    assert frames
    if count > 1 or len(data) not in _POOLED:
        out = np.empty(frames.room(len(data)) + (count - 1) * frames.room(0), np.uint8).data
    else:
        try:
            out = _pool.pop().data
        except IndexError:
            out = _Pooled(frames.room(DEFAULT_CHUNK_BYTES), np.uint8).data
    size = function(data, out, option)
    return out[:size] if size >= _SMALLEST_VIEW else bytes(out[:size]) or None


def copy_past_cache(out: NDArray, values: NDArray) -> None:
    """`np.copyto` for a contiguous `out` that nothing reads soon. It takes a quarter less time."""
    alike = values.flags.c_contiguous and (values.dtype, values.shape) == (out.dtype, out.shape)
    if frames and alike and out.nbytes >= _SMALLEST_PAST_CACHE:
        frames.copy(values, out)
    else:
        np.copyto(out, values)


def recycle(stored: Iterable[Bytes]) -> None:
    """For chunks that nothing will read again."""
    for data in stored:
        if type(owner := getattr(data, "obj", None)) is _Pooled:
            _pool.append(owner)


def free_buffers() -> None:
    _pool.clear()
