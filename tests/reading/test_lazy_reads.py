"""Indexing, streaming and mapping, from every container."""

import copy
import gc
import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, random_bits, run_python, strategies, weights


@given(data=st.data(), shape=hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7))
@pytest.mark.slow
def test_an_index_answers_as_numpy_does(path, data, shape):
    array = random_bits(data.draw(st.sampled_from([np.float64, ml_dtypes.bfloat16, ml_dtypes.float6_e2m3fn])), shape)
    chunks = [data.draw(st.integers(2, 4)) for _ in shape]
    rules = [] if array.itemsize == 1 else [tc.Rule("x", chunks=chunks)]
    tc.save({"x": array}, path, rules=rules, codec=data.draw(st.sampled_from(["auto", "none"])))
    with tc.open(path) as checkpoint:
        for index in data.draw(st.lists(strategies.indexes(shape), min_size=12, max_size=12)):
            try:
                expected = array[index]
            except (IndexError, DeprecationWarning) as error:
                with pytest.raises(type(error)):
                    checkpoint["x"][index]
            else:
                assert_same(checkpoint["x"][index], expected)


def test_indexes_that_the_generator_seldom_makes():
    array = weights((6, 7, 8, 5))
    tensor = tc.open(tc.dumps({"x": array}, rules=[tc.Rule("x", chunks=(4, 3, 5, 2))]))["x"]
    rows = np.array([5, 0, 5])
    for index in (
        np.s_[1, :, rows],
        np.s_[:, rows, ..., rows, :],
        np.s_[:, rows, None, rows],
        np.s_[..., rows, 2],
        np.s_[None, ::-1, rows[:, None], rows],
        np.s_[:, True, 2],
        np.s_[:, array[0, :, :, 0] > 0],
        np.s_[np.int8(-1), rows.astype(np.uint8)],
        np.s_[np.array(2), range(3)],
        array > 0,
    ):
        assert_same(tensor[index], array[index])
    for index in (1.5, "a", [0.5], np.s_[..., ...]):
        with pytest.raises(IndexError):
            tensor[index]


def test_opening_reads_no_data_and_an_index_only_its_chunks(path, bytes_read):
    tc.save({"other": weights((512, 512)), "x": weights((1000, 1000))}, path, chunk_size=40_000)
    bytes_read.clear()
    with tc.open(path) as checkpoint:
        tensor = checkpoint["x"]
        assert (tensor.shape, tensor.dtype, tensor.chunks, tensor.nbytes) == ((1000, 1000), "f4", (10, 1000), 4e6)
        assert sum(bytes_read) < 2000
        for index, chunks in ((5, 1), (np.s_[9:11], 2), (np.s_[::-250], 4), ([0, 999, 3], 2), (np.s_[4:4], 0)):
            bytes_read.clear()
            tensor[index]
            assert len([size for size in bytes_read if size > 20_000]) == chunks


def test_chunks_of_columns_make_a_column_cheap(path, bytes_read):
    array = weights((1000, 1000))
    tc.save({"x": array, "bias": array[0]}, path, rules=[tc.Rule("*", chunks=(None, 10))])
    bytes_read.clear()
    assert_same(tc.open(path)["x"][:, 15], array[:, 15])
    assert sum(bytes_read) < 50_000


def test_read_casts_and_fills_out(path):
    array = weights((300, 40))
    tc.save({"x": array}, path, chunk_size=4000)
    tensor = tc.open(path)["x"]
    assert_same(tensor.read(np.s_[5:], dtype="bf16"), array[5:].astype(ml_dtypes.bfloat16))
    for out in (np.zeros((100, 40), "f4"), np.zeros((40, 100), "f4").T, np.zeros((100, 40), ">f4")):
        assert tensor.read(np.s_[::3], out=out) is out
        assert np.array_equal(out, array[::3])
    with pytest.raises(tc.UsageError, match=r"gives float32 \(300, 40\), but out is float16 \(300, 40\)"):
        tensor.read(out=np.zeros((300, 40), "f2"))


def test_a_tensor_acts_like_an_array(path):
    array = weights((30, 40))
    tc.save({"x": array}, path, chunk_size=1000)
    tensor = tc.open(path)["x"]
    assert (len(tensor), tensor.ndim, tensor.size, repr(tensor)) == (30, 2, 1200, "<Tensor 'x' float32 (30, 40)>")
    assert_same(np.asarray(tensor), array)
    assert_same(list(tensor), list(array))


def test_stream_selects_and_lets_go_of_what_it_yielded(path):
    tc.save({name: weights(50_000) for name in ("a.w", "a.b", "b.w")}, path)
    stream = tc.open(path).stream(select="*.w")
    name, array = next(stream)
    memory = weakref.ref(array.base)
    del array
    assert (name, memory()) == ("a.w", None)
    assert [name for name, _ in stream] == ["b.w"]


@pytest.mark.slow
def test_many_threads_share_one_checkpoint(path):
    state = {str(number): weights((200, 300), seed=number) for number in range(40)}
    tc.save(state, path, chunk_size=50_000)
    with tc.open(path) as checkpoint, ThreadPoolExecutor(8) as pool:
        names = list(state) * 5
        for name, found in zip(names, pool.map(lambda name: checkpoint[name][7:150], names), strict=True):
            assert_same(found, state[name][7:150])


@pytest.mark.slow
def test_a_checkpoint_survives_fork(path):
    tc.save({"x": np.arange(1_000_000.0)}, path)
    code = """
        import os, sys, tensorstore_ckpt as tc
        checkpoint = tc.open(sys.argv[1])
        checkpoint["x"][5], checkpoint["x"][...]
        child = os.fork()
        assert all(checkpoint["x"][...].sum() == 499_999_500_000 and checkpoint["x"][5] == 5 for _ in range(5))
        sys.exit(bool(child and os.waitpid(child, 0)[1]))
    """
    run_python(code, path)


def test_a_checkpoint_pickles_to_a_new_process(path):
    array = weights((50, 60))
    tc.save({"model": {"x": array}}, path)
    checkpoint = tc.open(path, prefix="model")
    assert len(pickle.dumps(checkpoint)) < 1000
    assert_same(pickle.loads(pickle.dumps(checkpoint))["x"][...], array)
    assert_same(pickle.loads(pickle.dumps(tc.open(tc.dumps(array))))[""][...], array)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply(np.asarray, [checkpoint["x"]]), array)


def test_a_pickle_never_opens_another_version(path):
    tc.save({"x": np.zeros(3)}, path)
    data = pickle.dumps(tc.open(path))
    tc.save({"x": np.ones(3)}, path)
    with pytest.raises(tc.ReplacedError, match="Open it again"):
        pickle.loads(data)


@pytest.mark.slow
def test_closing_releases_every_descriptor(path):
    tc.save({"x": weights(1000)}, path, codec="none")
    gc.collect()
    before = set(os.listdir("/dev/fd"))
    with tc.open(path) as checkpoint:
        tensor, mapped = checkpoint["x"], checkpoint["x"].mmap()
        copy.copy(checkpoint).close()
        assert_same(tensor[...], mapped)
    assert set(os.listdir("/dev/fd")) <= before  # Connections of earlier tests may close meanwhile.
    with pytest.raises(tc.UsageError, match="is closed"):
        tensor[0]


def _is_mapped(array):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "checkpoint" in line]
    return any(int(start, 16) <= array.ctypes.data < int(stop, 16) for start, stop in spans)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.slow
def test_maps_are_aligned_private_and_outlive_the_file(container, path):
    state = {"odd": np.arange(301, dtype="u1"), "small": weights(99), "large": weights((600, 600)), "none": np.ones(0)}
    tc.save(state, path, codec="none")
    with tc.open(path) as checkpoint:
        first, second = checkpoint["large"].mmap(), checkpoint["large"].mmap(verify=True)
    loaded = tc.load(path, mmap=True)
    assert [_is_mapped(array) for array in (first, *loaded.values())] == [True, True, True, True, False]
    assert (first.ctypes.data % (64 if container == "hdf5" else 4096), loaded["small"].ctypes.data % 64) == (0, 0)
    first[...] = 1
    assert_same(tc.load(path), state)
    tc.save({"other": np.zeros(5)}, path)
    gc.collect()
    assert_same(second, state["large"])
    assert_same(loaded, state)


def test_a_compressed_tensor_is_decoded_or_says_how_to_map(path):
    state = {"x": weights((60, 60)), "columns": weights((60, 60), seed=1)}
    tc.save(state, path, rules=[tc.Rule("columns", codec="none", chunks=(None, 7))])
    assert_same(tc.load(path, mmap=True), state)
    with pytest.raises(tc.UnsupportedError, match="'x'.*compressed.*codec='none'"):
        tc.open(path)["x"].mmap()
    with pytest.raises(tc.UnsupportedError, match="cut across rows"):
        tc.open(path)["columns"].mmap()


def test_a_map_checks_the_data_on_request(path):
    tc.save({"x": weights(5000)}, path, codec="none", chunk_size=4000)
    damage_chunk(path, "x", 3)
    with pytest.raises(tc.CorruptError, match="'x'.*chunk 3"):
        tc.open(path)["x"].mmap(verify=True)


@pytest.mark.slow
def test_more_maps_than_descriptors(path):
    tc.save({str(number): np.full(9, number) for number in range(200)}, path, codec="none")
    code = """
        import resource, sys, tensorstore_ckpt as tc
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(array[0] for array in tc.load(sys.argv[1], mmap=True).values()))
    """
    assert run_python(code, path) == "19900\n"


def test_an_open_checkpoint_never_mixes_two_versions(container, path):
    old = {"a": weights(9000), "b": weights(9000, seed=1)}
    tc.save(old, path)
    checkpoint = tc.open(path)
    assert_same(checkpoint["a"][...], old["a"])
    tc.save({"a": old["b"], "b": old["a"]}, path)
    if container == "directory":
        with pytest.raises(tc.ReplacedError, match="'b'.*Open it again"):
            checkpoint["b"][...]
    else:
        assert_same(checkpoint["b"][...], old["b"])
