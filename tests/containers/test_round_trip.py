"""What goes in comes out, from every container."""

import io
import os
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import ALL_TYPES, CODECS, STANDARD_TYPES, SUFFIXES, assert_same, random_bits, strategies, weights


@given(array=strategies.arrays(), options=strategies.save_options)
@pytest.mark.slow
def test_any_type_shape_and_strides(path, array, options):
    tc.save({"x": array}, path, **options)
    assert_same(tc.load(path), {"x": array})
    assert tc.verify(path).problems == ()


@given(tree=strategies.trees(strategies.plain_values | strategies.arrays()))
@pytest.mark.slow
def test_any_tree(path, tree):
    try:
        tc.save(tree, path)
    except tc.UsageError as error:
        assume("would both be named" not in str(error))
        raise
    assert_same(tc.load(path), tree)


@given(names=st.lists(strategies.names, unique=True, max_size=12))
@pytest.mark.slow
def test_any_names(path, names):
    state = {name: np.full(70, place, np.int32) for place, name in enumerate(names)}
    tc.save(state, path)
    with tc.open(path) as checkpoint:
        assert_same({name: tensor[...] for name, tensor in checkpoint.items()}, state)
    assert tc.verify(path).problems == ()
    assert os.listdir(path.parent) == [path.name]


@given(metadata=st.dictionaries(strategies.names, strategies.trees(strategies.plain_values), max_size=3))
@pytest.mark.slow
def test_any_metadata(path, metadata):
    tc.save({}, path, metadata)
    with tc.open(path) as checkpoint:
        assert_same(checkpoint.metadata, metadata)


def test_large_metadata(path):
    metadata = {"history": list(range(200_000))}
    tc.save({"x": np.ones(3)}, path, metadata)
    assert tc.open(path).metadata == metadata


@pytest.mark.parametrize("codec", CODECS)
def test_every_type_with_every_codec(path, codec):
    state = {f"{dtype} {most}": random_bits(dtype, (61, 43), most=most) for dtype in ALL_TYPES for most in (3, 256)}
    state["every 16-bit pattern"] = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    tc.save(state, path, codec=codec, chunk_size=5000)
    assert_same(tc.load(path), state)
    assert_same(dict(tc.open(path).stream()), state)


def test_big_endian_arrays_return_with_the_same_values(path):
    state = {dtype.name: random_bits(dtype, (9, 40))[:, ::2] for dtype in STANDARD_TYPES}
    tc.save({name: array.byteswap().view(array.dtype.newbyteorder(">")) for name, array in state.items()}, path)
    assert_same(tc.load(path), state)


@pytest.mark.parametrize("chunk_size", [1, 3, 9, 2**40])
def test_any_positive_chunk_size(path, chunk_size):
    state = {"x": weights((9, 11))}
    tc.save(state, path, chunk_size=chunk_size)
    assert_same(tc.load(path), state)
    assert np.prod(tc.open(path)["x"].chunks) * 4 <= max(4, chunk_size)


def test_tied_arrays_are_stored_once_and_return_tied(path):
    array = weights((300, 300))
    state = {"a": array, "b": array[...], "transposed": array.T, "retyped": array.view(np.int32), "copy": array.copy()}
    assert tc.save(state, path).raw_bytes == 4 * array.nbytes
    tc.convert(path, path)
    loaded = tc.load(path)
    assert_same(loaded, state)
    assert [np.shares_memory(loaded["a"], other) for other in loaded.values()] == [True, True, False, False, False]


def test_arrays_that_a_mapping_makes_on_demand_are_not_tied(tmp_path):
    state = {f"x{number}": np.full(100, number) for number in range(20)}
    np.savez(tmp_path / "x.npz", **state)
    with np.load(tmp_path / "x.npz") as lazy:
        assert_same(tc.loads(tc.dumps(lazy)), state)


def test_loaded_arrays_are_writable_and_independent(path):
    state = {str(number): weights(250_001, seed=number) for number in range(24)}
    tc.save(state, path)
    loaded = tc.load(path)
    assert_same(loaded, state)
    for number, array in enumerate(loaded.values()):
        array[...] = number
    assert [(array.min(), array.max()) for array in loaded.values()] == [(n, n) for n in range(24)]


def test_id_follows_the_tensors_and_nothing_else(tmp_path):
    state = {"a": weights((40, 50)), "b": np.arange(5)}
    ids = {
        tc.save(state | {"step": step}, tmp_path / f"x{suffix}", {"step": step}, codec=codec).id
        for step, codec in enumerate(CODECS)
        for suffix in SUFFIXES.values()
    }
    assert ids == {tc.open(tc.dumps(dict(reversed(state.items())))).id}
    others = [
        state | {"b": np.arange(1, 6)},
        state | {"b": np.arange(5).view(np.uint64)},
        state | {"b": np.arange(5)[None]},
        {"a": state["a"], "c": state["b"]},
    ]
    assert len(ids | {tc.open(tc.dumps(other)).id for other in others}) == 5


def test_the_report_and_the_progress_add_up(path):
    calls = []
    state = {"a": weights((700, 900)), "b": np.arange(3)}
    report = tc.save(state, path, progress=lambda *call: calls.append(call))
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    assert (report.raw_bytes, report.tensors, report.id) == (2_520_024, 2, tc.open(path).id)
    assert report.stored_bytes == sum(file.stat().st_size for file in files) < 0.9 * report.raw_bytes
    assert calls == [(840_000 + 2400, 2_520_024), (1_684_800, 2_520_024), (2_520_000, 2_520_024), (2_520_024,) * 2]
    calls.clear()
    tc.load(path, progress=lambda *call: calls.append(call))
    assert calls[-1] == (2_520_024, 2_520_024)


def test_progress_true_draws_on_standard_error(capsys):
    tc.dumps({"a": np.ones(1000)}, progress=True)
    printed = capsys.readouterr()
    assert ("Saving" in printed.err, printed.out) == (True, "")


def test_bytes_and_file_objects_hold_the_single_file(tmp_path):
    state = {"w": weights((500, 700)), "step": 3}
    data = tc.dumps(state, {"k": 1})
    (tmp_path / "any name").write_bytes(data)
    for source in (data, bytearray(data), memoryview(data), io.BytesIO(data), tmp_path / "any name"):
        assert_same(tc.load(source), state)
    assert_same(tc.loads(data, select="w"), state)
    tc.save(state, stream := io.BytesIO())
    with pytest.raises(tc.UsageError, match=r"seek\(0\)"):
        tc.load(stream)


def test_a_pipe_receives_a_whole_checkpoint():
    state, received = {"w": weights((900, 700))}, []
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        thread = threading.Thread(target=lambda: received.append(reader.read()))
        thread.start()
        with open(write_end, "wb", buffering=0) as pipe, tc.Writer(pipe, codec="none") as writer:
            writer.add("w", state["w"])
        thread.join()
    assert_same(tc.loads(received[0]), state)


def test_the_suffix_or_the_argument_picks_the_container(tmp_path):
    (tmp_path / "existing").mkdir()
    for name in ("a.zarr", "slash/", "existing", "deep/er/b.tsckpt", "bare"):
        tc.save({"x": 1}, f"{tmp_path}/{name}")
    tc.save({"x": 1}, tmp_path / "c.zarr", container="file")
    tc.save({"x": 1}, tmp_path / "last.ckpt", container="file")
    tc.save({"x": 1}, tmp_path / "d.tsckpt", container="directory")
    found = {entry.name: entry.is_dir() for entry in tmp_path.iterdir() if entry.name != "deep"}
    assert {name for name in found if found[name]} == {"a.zarr", "slash", "existing", "d.tsckpt"}
    assert all(tc.load(tmp_path / name) == {"x": 1} for name in (*found, "deep/er/b.tsckpt"))
