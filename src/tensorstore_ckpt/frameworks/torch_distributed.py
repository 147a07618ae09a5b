"""The parts of a distributed torch tensor that this rank holds, and where they lie in the whole."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..errors import UnsupportedError
from ..format.grid import Box, Shape, box_shape, ceil_div
from ..format.tiling import box_name

# Positions along an axis, as ranges in the order in which a rank holds them.
_Runs: TypeAlias = list[range]


class Blocks(NamedTuple):
    """It may also stand in a state that is saved, with the arrays of any framework."""

    shape: Shape
    # Equal for tensors that are laid out alike on every rank.
    layout: Hashable
    # Views of this rank's memory, none of them empty, each with its box in the whole.
    views: list[tuple[Box, Any]]
    # A plain tensor of the same type.
    sample: Any
    # On a mesh that is a part of the job, this rank's first box and which copy of it that is. Meshes must agree there.
    mesh_position: Hashable = None


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_distributed(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor") or _is_instance(
        value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def blocks_of(tensor: Any) -> Blocks:
    shape = tuple(tensor.size())
    if hasattr(tensor, "local_shards"):
        views = [(_shard_box(shard.metadata), shard.tensor.detach()) for shard in tensor.local_shards()]
        layout = tuple([(*shard.shard_offsets, str(shard.placement)) for shard in tensor.metadata().shards_metadata])
        sample = sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu")
        return Blocks(shape, (shape, layout), [(box, view) for box, view in views if view.numel()], sample)
    mesh, placements, local = tensor.device_mesh, tuple(tensor.placements), tensor._local_tensor
    local = (local.wait() if hasattr(local, "trigger_wait") else local).detach()  # A collective may be filling it.
    views, mesh_position = [], None
    if (coordinate := mesh.get_coordinate()) is not None:
        local_shape, boxes = _boxes(shape, tuple(mesh.shape), tuple(coordinate), placements)
        if tuple(local.shape) != local_shape and (local.numel() or boxes):
            raise UnsupportedError(
                f"its placements give this rank the shape {local_shape}, but it holds {tuple(local.shape)}. "
                "Split it as torch.chunk does, and pass shape= and stride= to DTensor.from_local."
            )
        views = [(box, local if box_shape(box) == local_shape else local[within]) for box, within in boxes]
        if views and mesh.size() < sys.modules["torch.distributed"].get_world_size():
            replica = [at for at, placement in zip(coordinate, placements, strict=True) if placement.is_replicate()]
            mesh_position = box_name("", views[0][0]), tuple(replica) if any(replica) else ()
    return Blocks(shape, (shape, mesh, placements), views, local, mesh_position)


def _shard_box(metadata: Any) -> Box:
    return tuple([slice(at, at + n) for at, n in zip(metadata.shard_offsets, metadata.shard_sizes, strict=True)])


@lru_cache(maxsize=1024)
def _boxes(
    shape: Shape, mesh: Shape, coordinate: Shape, placements: tuple[Any, ...]
) -> tuple[Shape, list[tuple[Box, Box]]]:
    """The shape of the local tensor, and each of its blocks as a box in the whole and a box in it.

    torch's own helper gives one offset, which is wrong for a strided shard whose rows are not adjacent.
    """
    axes = [[range(length)] for length in shape]
    for placement, ranks, position in zip(placements, mesh, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            strides = int(getattr(placement, "split_factor", 1))
            parts = [_chunk(axes[placement.dim], strides, stride) for stride in range(strides)]
            axes[placement.dim] = _merged([run for runs in parts for run in _chunk(runs, ranks, position)])
        elif not placement.is_replicate():
            raise UnsupportedError(
                f"its placement {placement!r} does not say which values a rank holds. "
                "Redistribute it to Shard or Replicate."
            )
    spans = []
    for runs in axes:
        starts = itertools.accumulate(map(len, runs), initial=0)
        spans.append([(slice(r.start, r.stop), slice(s, s + len(r))) for r, s in zip(runs, starts, strict=False) if r])
    boxes = [(tuple([s[0] for s in each]), tuple([s[1] for s in each])) for each in itertools.product(*spans)]
    return tuple([sum(map(len, runs)) for runs in axes]), boxes


def _chunk(runs: _Runs, count: int, number: int) -> _Runs:
    """One of `count` parts, as `torch.chunk` cuts them."""
    size = ceil_div(sum(map(len, runs)), count)
    start, taken = number * size, []
    for run in runs:
        taken.append(run[max(0, start) : max(0, start + size)])
        start -= len(run)
    return list(filter(None, taken))


def _merged(runs: _Runs) -> _Runs:
    merged: _Runs = []
    for run in runs:
        if merged and merged[-1].stop == run.start:
            run = range(merged.pop().start, run.stop)
        merged.append(run)
    return merged
