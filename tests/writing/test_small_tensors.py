"""The loops for many small tensors, against the usual path as the oracle."""

import zipfile
from collections import OrderedDict

import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import ALL_TYPES, CODECS, assert_same, damage_chunk, random_bits, weights
from tensorstore_ckpt.arrays.stored import StoredArray
from tensorstore_ckpt.format.paths import PathAllocator, are_safe_paths, is_safe_path
from tensorstore_ckpt.reading import small_tensors as reading
from tensorstore_ckpt.writing import pipeline
from tensorstore_ckpt.writing import small_tensors as writing

SHAPES = [(), (3,), (8, 8), (0, 2), (40, 30), (2, 1, 5)]
NAMES = st.lists(
    st.sampled_from(["a", "A", "b", "/", "/", ".", "_", "é", "\n", "zarr.json", "__lock", "x" * 130]), max_size=5
).map("".join)


def _state():
    flat = {f"t{n}": random_bits(ALL_TYPES[n % len(ALL_TYPES)], SHAPES[n % 6], n, most=3) for n in range(210)}
    tied, nested = (
        weights(9),
        OrderedDict((f"layer {n}", [weights((4, 6), seed=n).T, torch.ones(n)]) for n in range(40)),
    )
    return {"flat": flat, "tied": tied, "large": weights((200, 200)), "nested": nested, "again": tied, "step": 1}


def _contents(path):
    if path.is_dir():
        return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    return path.read_bytes()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.slow
def test_a_run_writes_the_same_bytes(path, codec, monkeypatch):
    if codec == "none":
        monkeypatch.setattr("tensorstore_ckpt.containers.zip_records.ZIP64_SIZE", 20_000)
    monkeypatch.setattr("os.urandom", bytes)
    monkeypatch.setattr("time.strftime", lambda *arguments: "2026-01-01T00:00:00Z")
    runs, write_run = [], pipeline.write_run
    monkeypatch.setattr(pipeline, "write_run", lambda *arguments: runs.append(write_run(*arguments)))
    written = []
    for least in (10**9, 1):
        monkeypatch.setattr(writing, "LEAST_TENSORS", least)
        report = tc.save(_state(), path, codec=codec)
        written.append((_contents(path), report.raw_bytes, report.stored_bytes, report.tensors))
    assert len(runs) > 10
    assert written[0] == written[1]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("options", [{}, {"prefix": "nested", "framework": "numpy"}, {"select": "flat/t1*"}])
def test_the_loop_reads_the_same_values(codec, options, monkeypatch):
    data = tc.dumps(_state(), codec=codec)
    chunks, decode = [], StoredArray._decode_chunk
    monkeypatch.setattr(StoredArray, "_decode_chunk", lambda *arguments: chunks.append(decode(*arguments)))
    expected, usual = tc.load(data, **options), len(chunks)
    monkeypatch.setattr(reading, "LEAST_TENSORS", 1)
    found = tc.load(data, **options)
    assert_same(found, expected)
    assert len(chunks) - usual < usual / 2
    assert options or found["tied"] is found["again"]


@pytest.fixture
def many(tmp_path):
    state = {f"g{n // 100}/t{n}": weights(64, seed=n) for n in range(1200)}
    tc.save(state, tmp_path / "x")
    return tmp_path / "x", state


def test_many_tensors_take_few_reads_and_little_room(many, bytes_read):
    path, state = many
    loaded = tc.load(path)
    assert_same(loaded, state)
    assert len(bytes_read) < 10
    assert all(array.flags.writeable and array.ctypes.data % 64 == 0 for array in loaded.values())
    assert path.stat().st_size / len(state) - 256 < 1500
    assert tc.verify(path).ok
    assert zipfile.ZipFile(path).testzip() is None
    with zarr.storage.ZipStore(path) as store:
        assert_same(zarr.open_array(store, path="g7/t777", mode="r")[...], state["g7/t777"])


@pytest.mark.parametrize("options", [{"mmap": True}, {"dtype": "float32"}, {"progress": True}, {"select": "g7/*"}])
def test_options_keep_the_reads_few(many, options, bytes_read):
    path, state = many
    wanted = {name: value for name, value in state.items() if "select" not in options or name.startswith("g7/")}
    assert_same(tc.load(path, **options), wanted)
    assert len(bytes_read) < 10


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": "bfloat16"}, {"dtype": "float32"}])
def test_the_loop_casts_and_counts_as_the_usual_path(options, tmp_path, monkeypatch):
    tc.save(_state(), tmp_path / "x", codec="none")
    usual, calls = [], []
    expected = tc.load(tmp_path / "x", progress=lambda *call: usual.append(call), **options)
    monkeypatch.setattr(reading, "LEAST_TENSORS", 1)
    assert_same(tc.load(tmp_path / "x", progress=lambda *call: calls.append(call), **options), expected)
    assert len(calls) < len(usual)
    assert calls == sorted(calls)
    assert calls[-1] == usual[-1] == (calls[0][1],) * 2


def test_damage_among_many_is_named(many):
    damage_chunk(many[0], "g7/t777")
    with pytest.raises(tc.CorruptError, match="'g7/t777'.*fails its checksum"):
        tc.load(many[0])


@given(st.lists(st.lists(NAMES, max_size=4), max_size=4))
def test_paths_in_batches(batches):
    one, many = PathAllocator(), PathAllocator()
    for names in batches:
        assert many.allocate_many(names) == [one.allocate(name) for name in names]
        assert not are_safe_paths(names) or all(map(is_safe_path, names))
