"""What native/sparse.h does, in NumPy: for machines with no compiler, and as the oracle of the C code's tests."""

from __future__ import annotations

import numpy as np

from ..format.dtypes import NDArray

# As a gap it skips that many words and changes none. As a step it stands for the next wide one.
ESCAPE = 255


def advance(
    values: NDArray, base: NDArray, gaps: NDArray, steps: NDArray, wide: NDArray, width: int
) -> tuple[int, int, int]:
    """Note how `values` differ from `base`, and make it equal to them. Returns how many entries each part got.

    All are bytes, and each part has room for an entry for every word.
    """
    new, old = values.view(f"<u{width}"), base.view(f"<u{width}")
    positions = np.flatnonzero(new != old)
    moves = (new[positions] - old[positions]).view(f"<i{width}")
    old[positions] = new[positions]
    skips, rests = np.divmod(np.diff(positions, prepend=-1) - 1, ESCAPE)
    gap_count = int(skips.sum()) + len(positions)
    gaps[:gap_count] = ESCAPE
    gaps[np.cumsum(skips + 1) - 1] = rests
    zigzag = ((moves << 1) ^ (moves >> (8 * width - 1))).view(new.dtype)
    steps[: len(zigzag)] = np.minimum(zigzag - 1, ESCAPE)
    large = zigzag[zigzag > ESCAPE]
    wide[: large.nbytes] = large.view(np.uint8)
    return gap_count, len(positions), len(large)


def fits(gaps: NDArray, steps: NDArray, wide: NDArray, count: int, width: int) -> bool:
    """Whether the three parts agree with each other, and stay within `count` words."""
    changed, escaped = np.count_nonzero(gaps != ESCAPE), np.count_nonzero(steps == ESCAPE)
    return bool(changed == len(steps) and escaped * width == len(wide) and int(gaps.sum()) + changed <= count)


def expand(gaps: NDArray, steps: NDArray, wide: NDArray, width: int) -> tuple[NDArray, NDArray]:
    """The position of each change, and the word to add there."""
    changes = gaps != ESCAPE
    positions = np.cumsum(gaps.astype(np.int64) + changes)[changes] - 1
    zigzag = steps.astype(f"<u{width}") + 1
    zigzag[steps == ESCAPE] = wide.view(zigzag.dtype)
    return positions, (zigzag >> 1) ^ (0 - (zigzag & 1))


def patch(gaps: NDArray, steps: NDArray, wide: NDArray, values: NDArray, width: int) -> None:
    if not fits(gaps, steps, wide, len(values) // width, width):
        raise ValueError("the changes do not fit")
    positions, moves = expand(gaps, steps, wide, width)
    values.view(moves.dtype)[positions] += moves
