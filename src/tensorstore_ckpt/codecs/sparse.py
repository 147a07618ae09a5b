"""The sparse residual: where a chunk changed, and by how much.

Finding the changes is one comparing pass, and all else costs in proportion to them. Unlike the grouped residual it
is decoded with no look at the base, so it serves one who holds only a part of the chunk, or holds it on a device.
"""

from __future__ import annotations

import struct
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..format.checksums import Bytes
from ..format.dtypes import DType, NDArray, as_bytes
from . import extension, sparse_numpy, zstd

implementation: ModuleType = extension.residuals or sparse_numpy

_HEADER = struct.Struct("<III")
_WIDEST_WORD = 8
# Shorter planes share a frame, since a table for each would cost more than it saves.
_SHORTEST_PLANE = 400


class Changes(NamedTuple):
    """The three parts of a residual's content, as bytes. The wide steps are whole words here, and not planes."""

    gaps: NDArray
    steps: NDArray
    wide: NDArray
    width: int

    @property
    def nbytes(self) -> int:
        return len(self.gaps) + len(self.steps) + len(self.wide)

    def patch(self, values: NDArray) -> None:
        """Move the contiguous base `values` to the new ones."""
        assert values.flags.c_contiguous
        implementation.patch(self.gaps, self.steps, self.wide, as_bytes(values), self.width)

    def expanded(self) -> tuple[NDArray, NDArray]:
        """The position of each changed word, and the word to add there."""
        return sparse_numpy.expand(*self)

    def encode(self) -> bytes:
        planes = self.wide.reshape(-1, self.width).T
        wide = [planes.shape[1]] * self.width if planes.shape[1] >= _SHORTEST_PLANE else [planes.size]
        content = b"".join([self.gaps.data, self.steps.data, planes.tobytes()])
        frames = zstd.compress_huffman(content, [size for size in (len(self.gaps), len(self.steps), *wide) if size])
        return b"".join([_HEADER.pack(len(self.gaps), len(self.steps), planes.shape[1]), frames])


def advance(base: NDArray, values: NDArray) -> Changes | None:
    """Make the contiguous `base` equal to `values`, and return what changed, if anything did."""
    assert base.flags.c_contiguous
    width = min(base.itemsize, _WIDEST_WORD)
    count = base.nbytes // width
    room = np.empty(2 * count + base.nbytes, np.uint8)
    parts = room[:count], room[count : 2 * count], room[2 * count :]
    gaps, steps, wide = implementation.advance(as_bytes(values), as_bytes(base), *parts, width)
    if not steps:
        return None
    # NumPy's own copy would hand the GIL over three times.
    content = np.frombuffer(
        b"".join([parts[0][:gaps].data, parts[1][:steps].data, parts[2][: wide * width].data]), "u1"
    )
    return Changes(content[:gaps], content[gaps : gaps + steps], content[gaps + steps :], width)


def changes_of(stored: Bytes, nbytes: int, dtype: DType) -> Changes:
    """Of a chunk of that size. It raises ValueError unless they can be applied to it."""
    width = min(dtype.itemsize, _WIDEST_WORD)
    gaps, steps, wide = _HEADER.unpack_from(stored) if len(stored) > _HEADER.size else (0, 0, 0)
    if not wide <= steps <= gaps <= nbytes // width or not steps:
        raise ValueError("the residual has an invalid header")
    content = np.empty(gaps + steps + wide * width, np.uint8)
    zstd.decompress_into(stored[_HEADER.size :], content)
    words = content[gaps + steps :].reshape(width, wide).T.ravel()
    changes = Changes(content[:gaps], content[gaps : gaps + steps], words, width)
    if not implementation.fits(*changes[:3], nbytes // width, width):
        raise ValueError("the parts of the residual do not fit")
    return changes


def decode(stored: Bytes, base: NDArray, dtype: DType, out: NDArray) -> bool:
    """As `residual.decode`. Only the chunk's digest can show that the base is the wrong one."""
    changes = changes_of(stored, out.nbytes, dtype)
    out[...] = base
    changes.patch(out)
    return True
