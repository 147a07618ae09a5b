"""Codecs, grids, rules and threads."""

import os
import zipfile
from io import BytesIO

import blosc2
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import CODECS, assert_same, random_bits, run_python, weights
from tensorstore_ckpt.codecs import blosc, chunk


def _stored(array, **options):
    return tc.open(tc.dumps({"x": array}, **options))["x"].stored_bytes / array.nbytes


@given(
    itemsize=st.sampled_from([1, 2, 4, 8, 16]),
    count=st.integers(1, 300) | st.integers(300, 70_000) | st.sampled_from([131_071, 131_073, 262_147]),
    most=st.sampled_from([1, 2, 20, 256]),
    encode=st.sampled_from([blosc.encode_zstd, blosc.encode_lz4]),
    level=st.sampled_from([1, 3]),
)
def test_a_second_decoder_reads_our_frames(itemsize, count, most, encode, level):
    data = random_bits("u1", count * itemsize, most=most)
    data[::itemsize] = random_bits("u1", count)
    frame = encode(data, itemsize, level)
    assert len(frame) <= len(data) + 16
    assert blosc2.decompress2(frame) == data.tobytes()


@pytest.mark.parametrize("codec", ["auto", "lz4", "zstd", "gzip"])
def test_a_frame_of_the_wrong_length_is_refused_before_it_is_decoded(codec):
    values = weights(2000).view(np.uint32)
    frame = bytes(chunk.encode_chunk(codec, 1, values, (2000,)))
    for bad in (*(frame[:length] for length in (0, 7, 16, 100, len(frame) - 1)), frame + b"\0"):
        with pytest.raises(ValueError, match=r"size|cut"):
            chunk.decode_chunk(codec, bad, np.empty_like(values), (2000,))
    for length in (1999, 2001):
        with pytest.raises(ValueError, match="size"):
            chunk.decode_chunk(codec, frame, np.empty(length, np.uint32), (length,))


@pytest.mark.parametrize(
    ("array", "most"),
    [
        (weights(600_000, ml_dtypes.bfloat16), 0.675),
        (weights(600_000), 0.84),
        (weights(600_000, ml_dtypes.bfloat16).astype("f4"), 0.34),
        (weights(600_000, "f2").astype("f4"), 0.435),
        (np.zeros(600_000, "f4"), 0.001),
        (np.arange(600_000), 0.01),
        (np.tril(np.ones((800, 800), bool)), 0.02),
        (np.tile(weights(1500), (400, 1)), 0.05),
        (np.where(np.arange(600)[:, None] % 20 == 7, weights((600, 1000)), 0), 0.06),
    ],
    ids=["bf16", "fp32", "from bf16", "from fp16", "zeros", "counting", "mask", "repeated rows", "few rows in use"],
)
def test_auto_finds_what_there_is_to_gain(array, most):
    assert _stored(array) < most


@pytest.mark.parametrize("codec", CODECS)
def test_noise_and_tiny_tensors_are_left_uncompressed(codec):
    assert 1 <= _stored(random_bits("f4", 100_000), codec=codec) < 1.001
    assert _stored(np.zeros(64, "f4"), codec=codec) == 1


@pytest.mark.parametrize(("codec", "low", "high"), [("auto", 1, 15), ("zstd", 1, 15), ("lz4", 1, 9), ("gzip", 0, 9)])
def test_a_higher_level_is_smaller(codec, low, high):
    words = np.random.default_rng(0).integers(0, 256, (300, 9), np.uint8)
    text = words[np.random.default_rng(1).integers(0, 300, 20_000)]
    assert _stored(text, codec=codec, level=high) < _stored(text, codec=codec, level=low)


@pytest.mark.parametrize("codec", CODECS)
def test_the_bytes_do_not_depend_on_the_threads(codec):
    def entries(threads):
        data = tc.dumps({"a": weights((900, 700)), "b": np.arange(9000)}, codec=codec, threads=threads)
        with zipfile.ZipFile(BytesIO(data)) as archive:
            return [(name, archive.read(name)) for name in archive.namelist() if "manifest" not in name]

    assert entries(1) == entries(2) == entries(7)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_thread_count_follows_the_affinity():
    code = """
        import os, threading, numpy as np, tensorstore_ckpt as tc
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for threads in (None, 3):
            seen = set()
            tc.dumps(np.ones(2_000_000), threads=threads, progress=lambda *_: seen.add(threading.active_count()))
            print(max(seen))
    """
    assert run_python(code).split() == ["1", "4"]


@pytest.mark.slow
def test_a_save_works_while_the_interpreter_exits(path):
    code = """
        import atexit, sys, numpy as np, tensorstore_ckpt as tc
        import h5py  # It crashes the interpreter if an exit handler is the first to import it.
        atexit.register(tc.save, {"x": np.arange(1e6)}, sys.argv[1])
    """
    run_python(code, path)
    assert_same(tc.load(path), {"x": np.arange(1e6)})


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((49152, 576), (451, 576)), ((1025, 256), (513, 256)), ((3, 1_000_000), (1, 250_000)), ((5, 7), (5, 7))],
)
def test_default_chunks_are_balanced_rows(shape, chunks):
    assert tc.open(tc.dumps(np.broadcast_to(np.float32(0), shape)))[""].chunks == chunks


def test_the_first_matching_rule_wins():
    state = {name: weights((40, 50), seed=seed) for seed, name in enumerate(["a.w", "b.w", "c[0]", "d"])}
    rules = [tc.Rule("*.w", codec="none", exclude="b*"), tc.Rule("c[0]", chunks=(-1, 9)), tc.Rule("*", chunks=(7, 99))]
    checkpoint = tc.open(tc.dumps(state, rules=rules))
    assert [tensor.chunks for tensor in checkpoint.values()] == [(40, 50), (7, 50), (40, 9), (7, 50)]
    assert [tensor.stored_bytes == tensor.nbytes for tensor in checkpoint.values()] == [True, False, False, False]


def test_a_rule_that_matches_nothing_warns():
    with pytest.warns(tc.CheckpointWarning, match="'wieght'.*applies to no tensor"):
        tc.dumps({"weight": weights(3)}, rules=[tc.Rule("wieght", codec="none")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "zsdt"}, "Did you mean 'zstd'"),
        ({"codec": "gzip", "level": 10}, "from 0 to 9"),
        ({"codec": "none", "level": 1}, "left out"),
        ({"chunk_size": 0}, "positive number"),
        ({"chunk_size": 1.5}, "positive number"),
        ({"threads": 0}, "positive integer"),
        ({"rules": ["*.weight"]}, "list of tensorstore_ckpt.Rule"),
        ({"container": "tar"}, "must be one of"),
        ({"progress": "yes"}, "True or a function"),
        ({"metadata": [1]}, "must be a dict"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(tc.UsageError, match=message):
        tc.save({"x": np.ones(3)}, tmp_path / "x.tsckpt", **options)
    assert os.listdir(tmp_path) == []
