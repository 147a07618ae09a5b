"""`estimate`, and `open(cache_bytes=)`."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import CODECS, DISTILBERT, SMOLLM, assert_same, hub_weights, weights


@pytest.mark.parametrize("repo", [SMOLLM, DISTILBERT])
def test_the_estimate_of_a_real_model(repo, bytes_read):
    found = tc.estimate(hub_weights(repo))
    assert sum(bytes_read) < 0.02 * found.raw_bytes
    for codec in ("auto", "none"):
        report = tc.convert(hub_weights(repo), io.BytesIO(), codec=codec)
        assert found.codecs[codec].stored_bytes == pytest.approx(report.stored_bytes, rel=0.03)
    assert (found.raw_bytes, found.recommended["size"]) == (report.raw_bytes, "auto")


@pytest.mark.parametrize("codec", CODECS)
def test_the_estimate_follows_the_mix_of_data(codec):
    tied = weights(900_000)
    state = {"a": tied, "tied": tied, "zeros": np.zeros(450_000, "f4"), "tiny": [np.ones(3) + n for n in range(200)]}
    found = tc.estimate(state)
    assert (found.tensors, found.parameters) == (203, 1_350_600)
    assert found.codecs[codec].stored_bytes == pytest.approx(len(tc.dumps(state, codec=codec)), rel=0.05)


def test_the_estimate_of_nothing_and_the_command(tsckpt, tmp_path):
    assert tc.estimate({"step": 1}).raw_bytes == 0
    tc.save({"w": weights(99_000)}, tmp_path / "x")
    assert "99,000 parameters" in tsckpt("estimate", tmp_path / "x")
    assert list(json.loads(tsckpt("estimate", tmp_path / "x", "--json"))["codecs"]) == list(CODECS)


def test_the_cache_is_bounded_and_counts(path, bytes_read):
    array = weights((100, 1000))
    tc.save({"x": array, "tied": array}, path, chunk_size=40_000)
    with tc.open(path, cache_bytes=100_000) as checkpoint:
        for row in (0, 10, 5, 20):
            checkpoint["x"][row][...] = 0
        bytes_read.clear()
        assert_same((checkpoint["tied"][9], checkpoint["x"][20:30]), (array[9], array[20:30]))
        assert bytes_read == []
        checkpoint["x"][15]
        stats = checkpoint.cache_stats()
        assert (stats.hits, stats.misses, stats.cached_bytes, stats.decode_seconds > 0) == (3, 4, 80_000, True)
        assert 3 * 40_000 < stats.bytes_read < 4 * 36_000
        assert pickle.loads(pickle.dumps(checkpoint)).cache_stats().misses == 0
    assert checkpoint.cache_stats().cached_bytes == 0


def test_threads_share_the_cache():
    array = weights((200, 500))
    checkpoint = tc.open(tc.dumps(array, chunk_size=20_000), cache_bytes=150_000)
    rows = np.random.default_rng(0).integers(0, 200, 500).tolist()
    with ThreadPoolExecutor(6) as pool:
        assert_same(np.stack(list(pool.map(lambda row: checkpoint[""][row], rows))), array[rows])
    stats = checkpoint.cache_stats()
    assert (stats.hits + stats.misses, stats.cached_bytes) == (500, 140_000)


def test_the_estimate_is_not_fooled_by_repeating_layers():
    state = [[weights((200, 200), seed=layer), np.tril(np.ones((200, 200), "f4"))] for layer in range(24)]
    assert tc.estimate(state).codecs["auto"].stored_bytes == pytest.approx(len(tc.dumps(state)), rel=0.1)


def test_the_disks_rate_may_be_a_numpy_number():
    found = tc.estimate({}, disk_bytes_per_second=np.int64(100)).codecs["none"]
    assert found.save_seconds == found.stored_bytes / 100
