"""Several chunks in one job, against one chunk in each as the oracle; and the buffers that coded chunks share."""

import io
import itertools
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import CODECS, assert_same, damage_chunk, random_bits, weights
from support.extensions import load_extension
from tensorstore_ckpt.arrays import stored
from tensorstore_ckpt.codecs import extension
from tensorstore_ckpt.containers import chunk_table
from tensorstore_ckpt.format.grid import Grid
from tensorstore_ckpt.format.table import PAGE_ROWS, Row
from tensorstore_ckpt.reading import engine
from tensorstore_ckpt.reading.checkpoint import opened
from tensorstore_ckpt.writing import pipeline

STATE = {
    "edge": weights((45, 50)),
    "inner": weights((2, 3, 1301), np.float16),
    "middle": weights((2, 23, 40), np.complex128),
    "strided": weights((50, 90)).T[::-2],
    "bytes": random_bits("u1", 4001, most=3),
    "tiles": weights((20, 30)),
    "scalar": np.array(1.5),
    "empty": np.ones((3, 0)),
}
OPTIONS = {"chunk_size": 1000, "rules": [tc.Rule("tiles", chunks=(7, 8))]}


@pytest.fixture
def stretch(monkeypatch):
    """Sets the chunks in a job, which for so few bytes would be one."""

    def choose(most):
        for module in (pipeline, engine):
            monkeypatch.setattr(module, "stretch_length", lambda *_: most)

    choose(4)
    return choose


@pytest.fixture
def decoded(monkeypatch):
    """The number of chunks in each stretch that was decoded as one."""
    counts, decode = [], stored.decode_stretch

    def counting(codec, chunks, *rest):
        decode(codec, chunks := list(chunks), *rest)
        counts.append(len(chunks))

    monkeypatch.setattr(stored, "decode_stretch", counting)
    return counts


@pytest.mark.parametrize("most", [1, 2, 4])
def test_the_box_of_a_stretch_is_its_chunks_end_to_end(most):
    for shape in [(), (0, 3), (7,), (5, 1), (1, 5), (3, 5, 2), (2, 1, 7)]:
        values = np.arange(np.prod(shape)).reshape(shape)
        for chunks in itertools.product(*[range(1, max(1, length) + 1) for length in shape]):
            grid = Grid(shape, chunks)
            stretches = list(grid.stretches(most))
            assert [index for indexes, _ in stretches for index in indexes] == list(range(grid.count))
            for indexes, box in stretches:
                parts = [values[grid.box(index)].ravel() for index in indexes]
                assert len(parts) <= most
                assert {len(part) for part in parts[:-1]} <= {np.prod(chunks)}
                assert_same(values[box].ravel(), np.concatenate(parts))


@pytest.mark.parametrize("codec", CODECS)
def test_stretches_write_the_same_bytes_and_read_the_same_values(path, codec, stretch, decoded, monkeypatch):
    monkeypatch.setattr("os.urandom", bytes)
    monkeypatch.setattr("time.strftime", lambda *arguments: "2026-01-01T00:00:00Z")
    written = []
    for most in (1, 4):
        stretch(most)
        tc.save(STATE, path, codec=codec, **OPTIONS)
        written.append({file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()})
    assert written[0] == written[1]
    assert_same(tc.load(path), STATE)
    assert codec == "none" or {3, 4} <= set(decoded)


@pytest.mark.parametrize("chunk", [0, 2, 3, 4, 7, 8])
def test_damage_within_a_stretch_names_its_chunk(path, chunk, stretch):
    tc.save(STATE, path, **OPTIONS)
    damage_chunk(path, "edge", chunk)
    with pytest.raises(tc.CorruptError, match=f"'edge': .* chunk {chunk} of this tensor fails its checksum"):
        tc.load(path)


def test_a_sound_chunk_that_does_not_decode_is_named(path, stretch, monkeypatch):
    encode = pipeline.encode_stretch

    def cutting(*arguments):
        return [(raw, data[:-1] if number == 2 else data) for number, (raw, data) in enumerate(encode(*arguments))]

    monkeypatch.setattr(pipeline, "encode_stretch", cutting)
    tc.save({"edge": STATE["edge"]}, path, chunk_size=1000)
    with pytest.raises(tc.CorruptError, match=r"'edge': .* chunk 2 of this tensor does not decode"):
        tc.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"kind": 9}, "unknown kind"), ({"length": 1 << 30}, "impossible length"), ({"start": 0}, "fails its checksum")],
)
@pytest.mark.parametrize("chunk", [0, 1, 3])
def test_a_wrong_row_within_a_stretch_names_its_chunk(change, cause, chunk, stretch, monkeypatch):
    data = tc.dumps({"edge": STATE["edge"]}, chunk_size=1000)
    with opened(data) as source:
        victim = source.named("edge").arrays[0].row(chunk)
    monkeypatch.setattr(chunk_table, "_as_row", lambda row: victim._replace(**change) if row == victim else Row(*row))
    with pytest.raises(tc.CorruptError, match=f"'edge': .* chunk {chunk} of this tensor .*{cause}"):
        tc.load(data)


def test_a_stretch_may_cross_pages_of_the_table(stretch, decoded):
    state = {"first": np.arange(3), "long": np.arange(2 * PAGE_ROWS)}
    assert_same(tc.loads(tc.dumps(state, chunk_size=8)), state)
    assert decoded == [4] * (PAGE_ROWS // 2)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("order", [1, -1])
def test_chunks_that_another_tool_has_moved(method, order, stretch):
    ours = zipfile.ZipFile(io.BytesIO(tc.dumps(STATE, **OPTIONS)))
    with zipfile.ZipFile(theirs := io.BytesIO(), "w", method) as archive:
        for name in ours.namelist()[::order]:
            archive.writestr(name, ours.read(name))
    assert_same(tc.loads(theirs.getvalue()), STATE)


def test_a_deflated_shard_is_inflated_once_and_can_be_read_in_any_order(tmp_path, bytes_read):
    state = {"noise": weights((1500, 1000)), "runs": np.arange(1_500_000, dtype="i4") // 1000}
    tc.save(state, tmp_path / "x.zarr", chunk_size=64 << 10)
    path = Path(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x.zarr"))
    bytes_read.clear()
    assert_same(tc.load(path, threads=1), state)
    assert 0.9 < sum(bytes_read) / path.stat().st_size < 1.5
    assert_same(tc.load(path, threads=4), state)
    with tc.open(path) as checkpoint:
        for row in np.random.default_rng(0).integers(1500, size=20):
            assert_same(checkpoint["noise"][row : row + 40], state["noise"][row : row + 40])


def test_a_stretch_that_crosses_shards_reads_nothing_twice(tmp_path, stretch, bytes_read, monkeypatch):
    monkeypatch.setattr("tensorstore_ckpt.format.layout._SHARD_CHUNKS", 3)
    tc.save(STATE, path := tmp_path / "x.zarr", **OPTIONS)
    assert_same(tc.load(path), STATE)
    in_stretches = sum(bytes_read)
    stretch(1)
    tc.load(path)
    assert in_stretches < 1.01 * (sum(bytes_read) - in_stretches)


def test_a_stretch_may_cross_the_zip64_limit(stretch, monkeypatch):
    monkeypatch.setattr("tensorstore_ckpt.containers.zip_records.ZIP64_SIZE", 6000)
    data = tc.dumps(STATE, **OPTIONS)
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    assert_same(tc.loads(data), STATE)


def test_saves_at_once_share_the_buffers_but_not_their_bytes(path):
    def round_trip(seed):
        state, own = {"w": weights(1_500_000, seed=seed)}, path.with_stem(str(seed))
        tc.save(state, own, chunk_size=300_000, threads=1 + seed % 2)
        assert_same(tc.load(own), state)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(round_trip, range(4)))
    assert not extension._pool


def test_a_stream_may_keep_what_it_is_given():
    class Keeper(list):
        write = list.append

    state = {"w": weights(3_000_000)}
    tc.save(state, parts := Keeper(), threads=1)
    assert_same(tc.loads(b"".join(parts)), state)


def test_the_buffers_are_few_and_a_failed_save_frees_them(monkeypatch):
    load_extension("_frames")
    buffers, recycle = [], pipeline.recycle

    def noting(chunks):
        buffers.extend(chunk.obj for chunk in chunks)
        recycle(chunks)
        if len(buffers) >= 40:
            raise ZeroDivisionError

    monkeypatch.setattr(pipeline, "recycle", noting)
    with pytest.raises(ZeroDivisionError):
        tc.dumps({"w": np.broadcast_to(weights(1 << 18), (64, 1 << 18))}, threads=1)
    assert len(set(map(id, buffers))) <= 16
    assert not extension._pool
