"""JAX arrays and typed random keys."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from ..arrays.array import DeferredArray, MemoryArray
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import DType, NDArray
from ..format.encodings import Kind, RandomKey
from .base import Framework, Recipe
from .jax_shards import check_has_values, is_key, is_whole_here, sharded_recipe, sharding_of
from .numpy_arrays import checked_dtype, dense_tensor


class JaxFramework(Framework):
    name = "jax"

    def capture(self, value: Any) -> TensorData:
        check_has_values(value)
        if not is_whole_here(value):
            raise UnsupportedError(
                "parts of it lie in other processes. In every process, save it with "
                "CheckpointManager(folder, process_group='jax'), and load it with like=."
            )
        identity = ("jax", id(value)) if value.size else None
        if is_key(value):
            impl = jax.random.key_impl(value)
            if not isinstance(impl, str):
                raise UnsupportedError("its random generator has no name. Save its jax.random.key_data().")
            return TensorData(Kind("jax", RandomKey(impl)), self.capture(jax.random.key_data(value)).arrays, identity)
        dtype = checked_dtype(value.dtype)
        elements = DeferredArray(lambda: _fetch(value).view(dtype.carrier), tuple(value.shape), dtype)
        return dense_tensor("jax", elements, identity)

    def dtype(self, dtype: DType) -> np.dtype[Any]:
        if not hasattr(jax.numpy, dtype.name) or dtype.bits == 6:
            raise UnsupportedError(f"JAX has no type {dtype.name}. Pass framework='numpy', or a dtype= to cast to.")
        if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
            raise UnsupportedError(
                f"JAX would narrow its {dtype.name} values. Set jax_enable_x64, or pass framework='numpy'."
            )
        return dtype.numpy

    def device(self, argument: Any) -> Any:
        if argument is None or isinstance(argument, jax.Device | jax.sharding.Sharding):
            return argument
        platform, _, number = str(argument).partition(":")
        try:
            return jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UsageError(f"JAX cannot use the device {argument!r} ({error}). Choose another.") from None

    def device_of(self, template: Any) -> Any:
        return sharding_of(template)

    def wrap(self, carrier: NDArray, dtype: DType, device: Any = None) -> Any:
        values = carrier.view(self.dtype(dtype))
        if not isinstance(device, jax.sharding.Sharding):
            return jax.device_put(values, device)
        recipe = sharded_recipe(MemoryArray(carrier, dtype), device)
        return recipe.build([array.values() for array in recipe.arrays])

    def recipe(self, data: TensorData, dtype: DType | None, device: Any) -> Recipe:
        words, encoding = super().recipe(data, dtype, device), data.kind.encoding
        if isinstance(device, jax.sharding.Sharding):
            words = sharded_recipe(words.arrays[0], device)
        if not isinstance(encoding, RandomKey):
            return words
        return Recipe(words.arrays, lambda values: _random_key(words.build(values), encoding.impl))

    def check_writable(self, tensor: Any) -> None:
        raise UnsupportedError("JAX arrays cannot be changed in place. Load new ones instead.")

    def assign(self, tensor: Any, carrier: NDArray, dtype: DType) -> None:
        self.check_writable(tensor)


def _fetch(value: Any) -> NDArray:
    """`np.asarray` would leave its copy on the array, so it is given a short-lived alias of each shard."""

    def on_host(data: Any) -> NDArray:
        return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))

    shards = {str(shard.index): shard for shard in value.addressable_shards}  # One of each set of replicas.
    if len(shards) == 1:
        return on_host(shards.popitem()[1].data)
    values = np.empty(value.shape, value.dtype)
    for shard in shards.values():
        values[shard.index] = on_host(shard.data)
    return values


def _random_key(words: Any, impl: str) -> Any:
    try:
        return jax.random.wrap_key_data(words, impl=impl)
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"JAX rejects this {impl} key ({error}). Pass framework='numpy'.") from None
