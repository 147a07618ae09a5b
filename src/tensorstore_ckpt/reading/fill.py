"""The one way to fill live tensors in place: a plan that changes nothing, and then the writes."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays.allocation import allocate
from ..arrays.tensor_data import TensorData, known_equal, same_values
from ..errors import CheckpointError, UnsupportedError, UsageError
from ..format.composites import Composite, composite_of
from ..format.dtypes import NDArray
from ..format.grid import Box, box_shape, whole_box
from ..frameworks.base import Framework
from ..frameworks.registry import framework_of
from ..lossy.source import NEGLIGIBLE_UNDERFLOW
from ..parallel import Workers
from ..state.live import describe_tensor, is_tensor
from ..state.reviving import misfit_of
from .engine import Reader, Reads, reading_ahead

UNCHANGED = "Nothing was changed."
PARTLY_OVERWRITTEN = "The tensors are partly overwritten. Load another checkpoint into them before you use them."
_AHEAD_BYTES = 64 << 20


@dataclass(eq=False)
class Fill:
    """A box of a saved tensor, and the live tensor that takes it."""

    # What messages call it.
    name: str
    saved: TensorData
    box: Box
    target: Any
    framework: Framework
    live: TensorData
    # False if the target has these values already, or gets them in another way.
    writes: bool = True

    @classmethod
    def of(cls, name: str, saved: TensorData, target: Any, box: Box | None = None, writes: bool = True) -> Fill:
        """An `UnsupportedError` says why the target cannot be written, and the caller adds which it is."""
        framework = framework_of(target)
        if framework is None:
            raise UnsupportedError("it is no live tensor. Load new ones instead.")
        if writes:
            framework.check_writable(target)
            framework.dtype(saved.dtype)
        box = whole_box(saved.shape) if box is None else box
        return cls(name, saved, box, target, framework, framework.capture(target), writes)

    def type_fits(self) -> bool:
        """torch casts, as its `load_state_dict` does, but must drop no fraction and no imaginary part."""
        saved, live = self.saved.dtype, self.live.dtype
        if saved is live or self.framework.name != "torch":
            return saved is live
        if saved.kind == "float" and live.kind not in ("float", "complex"):
            values = self.saved.dense().values(self.box).view(saved.numpy).astype(np.float64)
            return bool(np.all(values == np.trunc(values)))
        return saved.kind != "complex" or live.kind == "complex"

    def agrees_with(self, other: Fill) -> bool:
        first, second = self.saved, other.saved
        if self.box != other.box:
            return False
        if self.box == whole_box(first.shape) or known_equal(first, second):
            return same_values(first, second)
        values = (data.dense().values(self.box).tobytes() for data in (first, second))
        return first.dtype is second.dtype and next(values) == next(values)


def part_fills(name: str, saved: Composite, target: Any, writes: bool = True) -> list[Fill]:
    """One for each ordinary tensor inside `target`. It refuses a target that is not made as the saved tensor was."""

    def misfit(cause: str) -> UsageError:
        return UsageError(f"{name} {cause}. {UNCHANGED} Build or quantize it as it was when it was saved.")

    if cause := misfit_of(saved, target):
        raise misfit(cause)
    fills = []
    for key, live in getattr(composite_of(target), "parts", {}).items():
        if record := composite_of(part := saved.parts[key]):
            fills += part_fills(f"{name}.{key}", record, live, writes)
            continue
        if not is_tensor(part):
            raise misfit(f"has a tensor {key!r}, but a {type(part).__name__} was saved")
        try:
            fills.append(fill := Fill.of(f"{name}.{key}", describe_tensor(part), live, writes=writes))
        except UnsupportedError as error:
            raise UnsupportedError(f"Cannot load {name}.{key} in place: {error} {UNCHANGED}") from None
        ours, theirs = (f"{data.dtype.name} {data.shape}" for data in (fill.live, fill.saved))
        if ours != theirs:
            raise misfit(f"has its {key!r} as {ours}, but {theirs} was saved")
    return fills


class FillPlan:
    def __init__(self) -> None:
        self._by_memory: dict[Hashable, Fill] = {}
        self._staged: set[Fill] = set()
        self._written: set[Fill] = set()
        self.warnings: list[str] = []

    @property
    def fills(self) -> list[Fill]:
        """One for each distinct live tensor."""
        return list(self._by_memory.values())

    def add(self, fill: Fill) -> Fill | None:
        """Returns the earlier fill that gives a tied tensor other values, if there is one. The later then counts."""
        memory = fill.live.identity or len(self._by_memory)
        earlier = self._by_memory.setdefault(memory, fill)
        if earlier is fill or earlier.agrees_with(fill):
            earlier.writes |= fill.writes
            return None
        self._by_memory[memory] = fill
        return earlier

    def overlaps(self) -> Iterator[tuple[Fill, Fill]]:
        """Tensors with elements in the same memory, of which one is written. They may be one, if it is expanded."""
        footprints = {f: found for f in self.fills if (found := f.framework.footprint(f.target)) is not None}
        reaching: list[tuple[int, Fill]] = []
        for (start, stop), fill in sorted(((_bounds(at), fill) for fill, at in footprints.items()), key=lambda e: e[0]):
            if fill.writes and _overlaps_itself(footprints[fill]):
                yield fill, fill
            reaching = [(end, other) for end, other in reaching if end > start]
            for _, other in reaching:
                if (fill.writes or other.writes) and np.shares_memory(footprints[fill], footprints[other]):
                    yield other, fill
            reaching.append((stop, fill))

    def next_stage(self) -> list[Fill]:
        """The fills that were added since the last call."""
        stage = [fill for fill in self.fills if fill not in self._staged]
        self._staged.update(stage)
        return stage

    def run(self, threads: int | None = None, stage: list[Fill] | None = None) -> None:
        """Tensors that overlap are written last, one after another, and then compared with what was saved."""
        stage = self.fills if stage is None else stage
        self._written.update(due := set(stage))
        pairs = [pair for pair in self.overlaps() if due.intersection(pair) and self._written.issuperset(pair)]
        shared = {fill for pair in pairs for fill in pair}
        try:
            self.write([fill for fill in stage if fill not in shared], threads)
            wanted = {fill: self._write_twice(fill, threads) for fill in self.fills if fill in shared}
        except CheckpointError as error:
            error.add_note(PARTLY_OVERWRITTEN)
            raise
        # Captured anew, since a device's values are those that it had at the capture or later.
        lost = {f for f, copy in wanted.items() if not same_values(f.framework.capture(f.target), copy.live)}
        self.warnings += [conflict(first.name, second.name) for first, second in pairs if lost & {first, second}]

    def _write_twice(self, fill: Fill, threads: int | None) -> Fill:
        """Into its target, and into a tensor of its own, which it returns."""
        own = fill.framework.wrap(allocate(fill.live.shape, fill.live.dtype), fill.live.dtype)
        copy = Fill.of(fill.name, fill.saved, own, fill.box)
        self.write([fill], 1)
        FillPlan().write([copy], threads)
        return copy

    def write(self, fills: Iterable[Fill], threads: int | None) -> None:
        """Straight into each tensor's memory where it can. Otherwise through a copy, a few tensors at a time."""
        fills = [fill for fill in fills if fill.writes]
        # Each with its copy, if it needs one.
        running: deque[tuple[Fill, NDArray | None, Reads]] = deque()
        ahead = 0

        def finish_oldest() -> int:
            fill, copy, reads = running.popleft()
            for task, _ in reads:
                task.result()
            if copy is None:
                fill.framework.note_write(fill.target)
            else:
                fill.framework.assign(fill.target, copy, fill.saved.dtype)
                if fill.saved.dtype is not fill.live.dtype:
                    self.note_cast(fill.name, fill.framework.wrap(copy, fill.saved.dtype), fill.target)
            return sum([nbytes for _, nbytes in reads])

        fetching = reading_ahead((fill.saved.dense(), fill.box) for fill in fills)
        with fetching, Workers(threads, in_order=fetching.is_remote) as workers:
            reader = Reader(workers, sum([fill.live.nbytes for fill in fills]))
            for fill in fills:
                array, out, copy = fill.saved.dense().resident(), fill.framework.writable(fill.target), None
                while running and ahead + array.nbytes > _AHEAD_BYTES:
                    ahead -= finish_oldest()
                if out is None or fill.live.dtype is not array.dtype:
                    out = copy = allocate(box_shape(fill.box), array.dtype)
                running.append((fill, copy, reader.start(array, fill.box, out)))
                ahead += out.nbytes
            while running:
                finish_oldest()

    def note_cast(self, name: str, values: Any, target: Any) -> None:
        """Warn if the torch tensor `target` has too narrow a range for the `values` that it has taken."""
        from ..frameworks.torch_tensors import overflows, underflowed_fraction

        if overflows(values, target):
            self.warnings.append(f"Some values of {name} overflow the tensor's {target.dtype}. Give it a wider type.")
        if (fraction := underflowed_fraction(values, target)) > NEGLIGIBLE_UNDERFLOW:
            self.warnings.append(
                f"{fraction:.0%} of the nonzero values of {name} underflow the tensor's {target.dtype}, and became "
                "zero. Give it a type with a wider range."
            )


def conflict(first: str, second: str) -> str:
    if first == second:
        return f"Elements of {first} share their memory, but were saved with different values. Only the last is kept."
    return (
        f"{first} and {second} share their memory, but were saved with different values there. Only one has its saved "
        "values. Give each memory of its own."
    )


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
    below, above = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return footprint.ctypes.data + below, footprint.ctypes.data + above + footprint.itemsize
