"""`Checkpoint.zarr_store()`."""

import asyncio
import pickle

import dask.array
import numpy as np
import pytest
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

import tensorstore_ckpt as tc
from support import as_stored, assert_same, damage_chunk, every_stock_type, weights


def test_every_tensor_of_a_delta_is_a_plain_array(path):
    state = every_stock_type()
    state["tied"] = state["columns"]
    base = tc.dumps(state, chunk_size=1000)
    tc.save(state, path, base=base)
    with tc.open(path, base=base) as checkpoint:
        for consolidated in (True, False):
            group = zarr.open_group(checkpoint.zarr_store(), mode="r", use_consolidated=consolidated)
            arrays = {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}
            assert arrays.keys() == state.keys()
        for name, array in state.items():
            assert_same(np.asarray(arrays[name][...]), as_stored(array))
        assert arrays["types/bfloat16"].attrs["tensorstore_ckpt"] == {"dtype": "bfloat16"}


def test_dask_computes_lazily(path, bytes_read):
    array = weights((1000, 400))
    tc.save({"model": {"w": array}}, path, chunk_size=160_000)
    store = pickle.loads(pickle.dumps(tc.open(path, prefix="model").zarr_store()))
    lazy = dask.array.from_zarr(zarr.open_array(store, path="w", mode="r"))
    bytes_read.clear()
    assert lazy[250].max().compute() == array[250].max()
    assert sum(bytes_read) < 160_000
    assert lazy.min().compute() == array.min()


def test_damage_is_an_error_and_writes_are_refused(path):
    tc.save({"w": weights(5000)}, path)
    damage_chunk(path, "w")
    array = zarr.open_array(tc.open(path).zarr_store(), path="w", mode="r")
    with pytest.raises(tc.CorruptError):
        array[0]
    with pytest.raises(ValueError, match="read-only"):
        array[...] = 1


def test_the_store_interface():
    store = tc.open(tc.dumps({"a": {"b": np.arange(5, dtype="u1")}}, chunk_size=3)).zarr_store()

    async def look():
        ranges = [None, RangeByteRequest(1, 2), OffsetByteRequest(1), SuffixByteRequest(1)]
        parts = await store.get_partial_values(default_buffer_prototype(), [("a/b/c.0", part) for part in ranges])
        found = [await store.exists(key) for key in ("a/b/c.1", "a/b/c.2", "a/b/c.01", "a/b/c", "a/c.0")]
        return [part.to_bytes() for part in parts], found, sorted([key async for key in store.list()])

    assert asyncio.run(look()) == (
        [b"\0\1\2", b"\1", b"\1\2", b"\2"],
        [True, False, False, False, False],
        ["a/b/c.0", "a/b/c.1", "a/b/zarr.json", "a/zarr.json", "zarr.json"],
    )
