"""The parts of a JAX array that this process holds: which they are in a save, and how a load reads only them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ..arrays.array import Array, part
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import DType, NDArray
from ..format.grid import Box, Grid, Shape, box_shape, clipped_grid, intersect, relative, whole_box
from ..format.tiling import box_name
from ..storage.files import Extent
from .base import Recipe
from .numpy_arrays import checked_dtype
from .torch_distributed import Blocks


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def check_has_values(value: Any) -> None:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array):
        raise UnsupportedError("it is abstract and has no values. Save real arrays, outside of jit.")
    if value.is_deleted():
        raise UnsupportedError("it was deleted or donated. Save it before the call that donates it.")


def stored_form(value: Any) -> tuple[DType, Shape]:
    """The type and shape that it is saved with. It need have no values, nor lie in this process."""
    if is_key(value):
        value = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype))
    return checked_dtype(value.dtype), tuple(value.shape)


def is_whole_here(value: Any) -> bool:
    return bool(value.is_fully_addressable or (value.is_fully_replicated and value.addressable_shards))


def blocks_of(value: Any) -> Blocks | None:
    """None for an array of this process alone. One on a mesh counts as the job's, even if this process has it all."""
    check_has_values(value)
    sharding = value.sharding
    if value.is_fully_addressable and not isinstance(sharding, jax.sharding.NamedSharding):
        return None
    if is_whole_here(value) and not is_key(value) and checked_dtype(value.dtype).bits < 8:
        return None  # Packed elements cannot be cut into boxes.
    shape = tuple(jax.random.key_data(value).shape if is_key(value) else value.shape)
    views = _distinct([(_box(shard.index, shape), shard.data) for shard in value.addressable_shards])
    # Other processes may then have another array under the same key.
    is_part = views and (value.is_fully_addressable or len(sharding.device_set) < jax.device_count())
    sample = views[0][1] if views else _sample(value)
    return Blocks(shape, (shape, sharding), views, sample, box_name("", views[0][0]) if is_part else None)


def _sample(value: Any) -> Any:
    if is_key(value):
        words = np.zeros(jax.random.key_data(value).shape[-1:], np.uint32)
        return jax.random.wrap_key_data(jax.device_put(words), impl=jax.random.key_impl(value))
    return jax.device_put(np.zeros((), value.dtype))


def _box(index: Sequence[slice], shape: Shape) -> Box:
    """The index of a key lacks the axis of its words."""
    spans = [slice(*span.indices(length)[:2]) for span, length in zip(index, shape, strict=False)]
    return (*spans, *whole_box(shape)[len(spans) :])


def _distinct(pairs: list[tuple[Box, Any]]) -> list[tuple[Box, Any]]:
    """One of each set of replicas, in the order of the boxes."""
    by_start = {tuple([span.start for span in box]): (box, item) for box, item in reversed(pairs)}
    return [by_start[start] for start in sorted(by_start)]


def _mesh_in_force() -> Any:
    return jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None


def sharding_of(template: Any) -> Any:
    if not getattr(template, "committed", True):  # It must stay free to follow the others.
        return None
    try:
        sharding = template.sharding
    except TypeError as error:  # A bare PartitionSpec.
        raise UsageError(f"like= has a sharding with no mesh. {error}") from None
    # Under an explicit mesh `eval_shape` gives None for some of the arrays that `jit` replicates.
    if sharding is None and getattr(mesh := _mesh_in_force(), "explicit_axes", None):
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return sharding


def _concrete(sharding: Any) -> Any:
    """`eval_shape` gives shardings whose mesh has axes and no devices. The mesh in force has the devices."""
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    current = _mesh_in_force()
    if current is None or current.shape_tuple != mesh.shape_tuple:
        raise UnsupportedError(
            f"its sharding is on an abstract mesh {dict(mesh.shape)}, which has no devices. "
            "Load within `with jax.set_mesh(mesh)`, for a mesh with those axes."
        )
    return jax.sharding.NamedSharding(current, sharding.spec, memory_kind=sharding.memory_kind)


def sharded_recipe(array: Array, sharding: Any) -> Recipe:
    """Reads what this process's devices hold, and talks to no other process."""
    sharding, shape, dtype = _concrete(sharding), array.shape, array.dtype.numpy
    try:
        sharding.shard_shape(shape)
        indexes = sharding.addressable_devices_indices_map(shape).values()
    except (ValueError, IndexError, AssertionError) as error:
        raise UnsupportedError(
            f"its shape {shape} cannot be sharded as {sharding} ({error}). Choose a sharding that divides it."
        ) from None
    boxes = _joined([box for box, _ in _distinct([(_box(index, shape), None) for index in indexes])])
    regions = [_from_chunk_start(box, array.grid) for box in boxes]

    def build(values: Sequence[NDArray]) -> Any:
        def shard(index: Sequence[slice]) -> NDArray:
            box = _box(index, shape)
            at = 0 if len(boxes) == 1 else next(n for n, held in enumerate(boxes) if intersect(held, box) == box)
            return part(values[at], relative(box, regions[at])).view(dtype)

        if not boxes:
            return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)
        return jax.make_array_from_callback(shape, sharding, shard)

    return Recipe([array if region == whole_box(shape) else _Region(array, region) for region in regions], build)


def _joined(boxes: list[Box]) -> list[Box]:
    """Boxes that make up one box are read as one, so that a chunk which several of them share is decoded once."""
    if len(boxes) < 2:
        return boxes
    around = tuple([slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes, strict=True)])
    return [around] if math.prod(box_shape(around)) == sum(math.prod(box_shape(box)) for box in boxes) else boxes


def _from_chunk_start(box: Box, grid: Grid) -> Box:
    """On each axis where the box has several chunks, it is widened to the start of the first."""
    starts = [span.start - span.start % step for span, step in zip(box, grid.chunks, strict=True)]
    spans = zip(box, starts, grid.chunks, strict=True)
    return tuple([slice(start, span.stop) if span.stop > start + step else span for span, start, step in spans])


class _Region(Array):
    """A box of an array. Each of its chunks lies within one chunk of that array."""

    def __init__(self, whole: Array, box: Box) -> None:
        self.dtype, self.grid, self.remote = whole.dtype, clipped_grid(box_shape(box), whole.grid.chunks), whole.remote
        self._whole, self._box = whole, box

    def _in_whole(self, box: Box) -> Box:
        return tuple([slice(at.start + s.start, at.start + s.stop) for at, s in zip(self._box, box, strict=True)])

    def read_box(self, box: Box, out: NDArray) -> None:
        self._whole.read_box(self._in_whole(box), out)

    def extents(self, box: Box) -> Iterable[Extent]:
        return self._whole.extents(self._in_whole(box))

    def prepared(self, grid: Grid) -> Array:
        return _Region(self._whole.prepared(self._whole.grid), self._box)
