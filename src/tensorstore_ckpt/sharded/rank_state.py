"""One rank's part of a state, and what it tells the coordinator about it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import msgspec

from ..arrays.allocation import SharedMemory, allocate
from ..arrays.source import lazy_tree
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError
from ..format.checksums import digest
from ..format.encodings import Kind, RandomKey
from ..format.grid import Box, Shape, row_grid, whole_box
from ..format.tree import Keys, location
from ..format.tree_json import TreeEncoder
from ..frameworks.registry import framework_named, framework_of
from ..frameworks.torch_distributed import Blocks, blocks_of, is_distributed
from ..state.live import LiveSource, check_limits, describe_tensor, is_tensor

# This much of each plain tensor is compared between ranks. A generator's state has 5 KB.
COMPARED_BYTES = 16 << 10


class Described(NamedTuple):
    """A tensor, as every rank that has it must describe it."""

    kind: Kind
    # The type and shape of each of its arrays, as if it were whole.
    arrays: tuple[tuple[str, Shape], ...]
    shape: Shape
    distributed: bool


class Outline(NamedTuple):
    """Most ranks have the same one, so the coordinator works through each only once."""

    tree: bytes
    # The distinct descriptions, and then columns with an entry for each tensor of the tree.
    descriptions: tuple[Described, ...]
    description: tuple[int, ...]
    layout: tuple[int, ...]
    # The first tensor with the same memory. None if the rank holds nothing of it, and so cannot tell.
    tied_to: tuple[int | None, ...]


class RankSummary(NamedTuple):
    outline: Outline
    # For each layout, the boxes that this rank holds.
    boxes: list[list[Box]]
    # For each plain tensor in turn, the digest of its first bytes.
    fingerprints: bytes
    # By the index of each tensor with a `Blocks.mesh_position`: that, and the digest of this rank's first bytes.
    mesh_positions: dict[int, tuple[Hashable, bytes]]


class RankState:
    """Refuses what cannot be saved when it is made. It refers to the state's memory until `stage` copies that."""

    def __init__(self, state: Any) -> None:
        self._descriptions: dict[Described, int] = {}
        self._layouts: dict[Hashable, int] = {}
        self._firsts: dict[Hashable, int] = {}
        self._rows: list[tuple[int, int, int | None]] = []
        self._boxes: list[list[Box]] = []
        self._fingerprints = bytearray()
        self._mesh_positions: dict[int, tuple[Hashable, bytes]] = {}
        # For each tensor, the value of each of its boxes.
        self._values: list[list[Any]] = []
        self.shared_memory: SharedMemory | None = None
        tree = msgspec.json.encode(TreeEncoder("state", self._add).encode(state))
        columns = zip(*self._rows, strict=True) if self._rows else ((), (), ())
        outline = Outline(tree, tuple(self._descriptions), *columns)
        self.summary = RankSummary(outline, self._boxes, bytes(self._fingerprints), self._mesh_positions)

    def _add(self, keys: Keys, value: Any) -> int | None:
        if not (isinstance(value, Blocks) or is_tensor(value)):
            return None
        try:
            value = _blocks(value) or value
            described, layout, views = _distributed(value) if isinstance(value, Blocks) else _plain(value)
            check_limits(described.shape)
            identities = tuple([describe_tensor(view).identity for _, view in views])
        except UnsupportedError as error:
            raise UnsupportedError(f"Cannot store {location('state', keys)}: {error}") from None
        index = len(self._rows)
        if self._layouts.setdefault(layout, len(self._boxes)) == len(self._boxes):
            self._boxes.append([box for box, _ in views])
        row = (self._descriptions.setdefault(described, len(self._descriptions)), self._layouts[layout])
        first = index if None in identities else self._firsts.setdefault((row, identities), index)
        self._rows.append((*row, first if views else None))
        self._values.append([view for _, view in views])
        if not described.distributed:
            self._fingerprints += _fingerprint(views[0][1])
        elif views and value.mesh_position is not None:
            self._mesh_positions[index] = value.mesh_position, _fingerprint(views[0][1])
        return index

    def stage(self, copy: Callable[[Any], LiveSource]) -> None:
        """Take a copy that later changes cannot reach."""
        snapshot = copy(self._values)
        self._values, self.shared_memory = lazy_tree(snapshot), snapshot.shared_memory

    def blocks(self, index: int) -> list[tuple[Box, TensorData]]:
        boxes = self._boxes[self.summary.outline.layout[index]]
        return [(box, describe_tensor(value)) for box, value in zip(boxes, self._values[index], strict=True)]


def _blocks(value: Any) -> Blocks | None:
    if (framework := framework_of(value)) and framework.name == "jax":
        from ..frameworks import jax_shards

        return jax_shards.blocks_of(value)
    return blocks_of(value) if is_distributed(value) else None


def _plain(value: Any) -> tuple[Described, Hashable, list[tuple[Box, Any]]]:
    data = describe_tensor(value)
    arrays = tuple([(array.dtype.name, array.shape) for array in data.arrays])
    return Described(data.kind, arrays, data.shape, False), data.shape, [(whole_box(data.shape), value)]


def _distributed(blocks: Blocks) -> tuple[Described, Hashable, list[tuple[Box, Any]]]:
    data = describe_tensor(blocks.sample)
    if not isinstance(data.kind.encoding, RandomKey | None):
        raise UnsupportedError("it is both distributed and sparse or packed. Make it dense, or view it as uint8.")
    if 0 in blocks.shape:
        return _plain(framework_named(data.kind.framework).wrap(allocate(blocks.shape, data.dtype), data.dtype))
    return Described(data.kind, ((data.dtype.name, blocks.shape),), blocks.shape, True), blocks.layout, blocks.views


def _fingerprint(value: Any) -> bytes:
    data = describe_tensor(value)
    array = data.arrays[-1]
    if not array.nbytes:
        return digest(b"")
    first = row_grid(array.shape, array.dtype.itemsize, COMPARED_BYTES).box(0)
    if (
        array.nbytes > COMPARED_BYTES
        and data.kind.encoding is None
        and data.kind.framework == "torch"
        and array.mutable
    ):
        return _fingerprint(value[first])  # Cut where it lies, so that only this much leaves a GPU.
    return digest(array.values(first).tobytes())
