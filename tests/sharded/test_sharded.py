"""Sharded checkpoints, written by simulated ranks and read in one process."""

import dataclasses
import json
import os
import pickle
import random
import shutil
import time
import tracemalloc
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, random_bits, run_python, sealed, weights
from tensorstore_ckpt.arrays.stored import StoredArray
from tensorstore_ckpt.frameworks.torch_distributed import Blocks
from tensorstore_ckpt.sharded import folder as folders
from tensorstore_ckpt.sharded.collective import SaveSteps, load_sharded
from tensorstore_ckpt.sharded.group import Group
from tensorstore_ckpt.storage import addresses
from tensorstore_ckpt.storage.local import files as piece_files
from tensorstore_ckpt.writing.options import SaveOptions
from tools.simulated_ranks import boxes_between, held, save, written

INDEX = "tsckpt-index.json"
ROWS = boxes_between([0, 101, 202, 250], [0, 40])
COLUMNS = boxes_between([0, 30], [0, 9, 9, 20])


def whole(seed=0):
    rows = weights((250, 40), seed=seed)
    model = {"rows": rows, "tied": rows, "columns": weights((30, 20), ml_dtypes.bfloat16, seed)}
    others = {0: {"step": np.array(3.0)}, "empty": np.ones((0, 4)), "betas": (0.9, float("inf")), "big": 2**70}
    return {"model": model, "optimizer": others, "replica": weights(30_000, seed=seed)}


def shares(state, ranks=3):
    boxes = {"rows": ROWS, "tied": ROWS, "columns": COLUMNS}
    return [state | {"model": {k: held(v, boxes[k], n) for k, v in state["model"].items()}} for n in range(ranks)]


def pieces(path):
    return sorted(path.glob("piece-*"))


@pytest.fixture
def sharded(tmp_path):
    save(shares(whole()), tmp_path / "a", {"step": 7}, chunk_size=4000)
    return tmp_path / "a"


@pytest.fixture
def decoded(monkeypatch):
    """How often each stored chunk is decoded."""
    counts, read = Counter(), StoredArray._read_stored

    def counting(array, index, *rest):
        counts[array._name, index] += 1
        return read(array, index, *rest)

    monkeypatch.setattr(StoredArray, "_read_stored", counting)
    return counts


def test_it_loads_as_the_whole_state_and_decodes_each_chunk_once(sharded, decoded):
    state = tc.load(sharded)
    assert_same(state, whole())
    assert state["model"]["tied"] is state["model"]["rows"]
    assert len(decoded) > 40
    assert set(decoded.values()) == {1}


def test_a_region_opens_and_reads_only_what_it_touches(sharded, decoded):
    with tc.open(sharded) as checkpoint:
        assert (checkpoint.metadata, checkpoint["model/rows"].shape) == ({"step": 7}, (250, 40))
        assert not checkpoint._source._pieces
        assert_same(checkpoint["model/rows"][150], whole()["model"]["rows"][150])
        assert (list(checkpoint._source._pieces), decoded.total()) == ([1], 1)
        assert_same(
            pickle.loads(pickle.dumps(checkpoint))["model/columns"][:, 5:15], whole()["model"]["columns"][:, 5:15]
        )
    with pytest.raises(tc.UsageError, match="closed"):
        checkpoint["model/rows"][0]


def test_it_is_read_with_no_torch(sharded):
    code = "import sys, tensorstore_ckpt as tc; print(tc.verify(sys.argv[1]).ok, 'torch' in sys.modules)"
    assert run_python(code, sharded) == "True False\n"


@given(st.data())
def test_any_split_reads_as_numpy_does(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=3))
    boxes = boxes_between(*[sorted([0, n, *data.draw(st.lists(st.integers(0, n), max_size=2))]) for n in shape])
    array, path = random_bits("u2", shape), tmp_path_factory.mktemp("split")
    ranks = min(3, len(boxes))
    states = [
        Blocks(array.shape, 0, [(box, array[box]) for box in boxes[rank::ranks] if array[box].size], array)
        for rank in range(ranks)
    ]
    save(states, path, chunk_size=data.draw(st.integers(8, 200)), codec=data.draw(st.sampled_from(["none", "auto"])))
    index = tuple(data.draw(st.slices(n) | st.integers(0, n - 1)) for n in shape)
    with tc.open(path) as checkpoint:
        assert_same(checkpoint[""][index], array[index])
        assert_same(checkpoint[""][...], array)


def test_replicas_are_written_once_and_spread_over_the_ranks(tmp_path):
    state = {f"w{n}": random_bits("u1", 100_000, n) for n in range(4)}
    array, halves = random_bits("u1", 100_000), boxes_between([0, 50_000, 100_000])
    states = [state | {name: held(array.copy(), halves, rank) for name in "ab"} for rank in range(4)]
    report = save(states, tmp_path)
    assert report.raw_bytes == 600_000
    assert report.stored_bytes == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert [file.stat().st_size // 10_000 for file in pieces(tmp_path)] == [15] * 4


def test_the_ranks_mappings_are_joined_and_their_differences_are_told(tmp_path):
    def state(rank):
        rng = random_bits("u1", 50, rank)
        return {"layers": {rank: weights(5, seed=rank)}, "rng": {rank: rng}, "lost": rng, "seed": rank, "same": 1.5}

    with pytest.warns(tc.CheckpointWarning, match=r"at state\['lost'\], state\['seed'\]\. Only the lowest"):
        save([state(0), state(1)], tmp_path)
    joined = {key: state(0)[key] | state(1)[key] for key in ("layers", "rng")}
    assert_same(tc.load(tmp_path), state(0) | joined)
    large = [{name: weights(10**5, seed=rank) for name in "ab"} for rank in range(2)]
    with pytest.warns(tc.CheckpointWarning, match=r"at state\['a'\], state\['b'\]\."):
        save(large, tmp_path)
    assert_same(tc.load(tmp_path), large[0])


@pytest.mark.parametrize(
    ("spans", "message"),
    [([(0, 4), (5, 9)], r"No rank holds 'w\[4:5\]'"), ([(0, 5), (4, 9)], "overlaps"), ([(0, 5), (5, 10)], "past")],
)
def test_boxes_that_do_not_tile_are_refused(tmp_path, spans, message):
    array = weights(10)
    states = [{"w": Blocks((9,), 0, [((slice(*span),), array[slice(*span)])], array)} for span in spans]
    with pytest.raises(tc.UsageError, match=message):
        save(states, tmp_path / "a")
    with pytest.raises(tc.UsageError, match=r"state\['w'\] is a numpy tensor of float32 \(3,\) on rank 1"):
        save([{"w": weights(2)}, {"w": weights(3)}], tmp_path / "a")
    assert not os.listdir(tmp_path)


def test_rules_go_by_the_names_of_whole_tensors(tmp_path):
    rules = [tc.Rule("*/tied", dtype="float16", chunks=(7, -1)), tc.Rule("*/columns", bits=8), tc.Rule("nothing")]
    with pytest.warns(tc.CheckpointWarning, match="'nothing'.* applies to no tensor"):
        report = save(shares(whole()), tmp_path, rules=rules)
    with tc.open(tmp_path) as checkpoint:
        assert_same(checkpoint["model/rows"][...], whole()["model"]["rows"].astype(np.float16))
        assert checkpoint["model/rows"].chunks == (7, 40)
        error = np.abs(checkpoint["model/columns"][...] - whole()["model"]["columns"]).max()
    assert 0 < error < 1e-3
    assert "model/columns[0:30,0:9]" in report.losses
    assert tc.verify(tmp_path).ok
    with pytest.raises(tc.UnsupportedError, match="prune"):
        save(shares(whole()), tmp_path, rules=tc.Rule("*", prune=0.5))


def test_the_commands(sharded, tmp_path, tsckpt, decoded):
    info = json.loads(tsckpt("info", sharded, "--json"))
    assert (info["format"], info["pieces"], info["tied"], info["tensors_by_codec"]["auto"]) == ("sharded", 3, 1, 3)
    assert "[250, 40]" in tsckpt("ls", sharded)
    assert "Equal" in tsckpt("diff", sharded, sharded)
    assert all("model/rows" in name or "model/columns" in name for name, _ in decoded)  # Those that span two boxes.
    assert "checksums" not in tsckpt("verify", sharded)
    tsckpt("convert", sharded, tmp_path / "joined.tsckpt")
    assert_same(tc.load(tmp_path / "joined.tsckpt"), whole())
    assert json.loads(tsckpt("info", tmp_path / "joined.tsckpt", "--json"))["id"] != info["id"]
    assert {change.name for change in tc.diff(sharded, whole(1)).changed} == {
        *("model/rows", "model/tied", "model/columns", "replica")
    }


@pytest.mark.parametrize("target", ["", INDEX, "piece"])
def test_a_copy_cannot_replace_its_sharded_source(sharded, target):
    with pytest.raises(tc.CheckpointError):
        tc.convert(sharded, pieces(sharded)[0] if target == "piece" else sharded / target)
    assert tc.verify(sharded).ok


def test_verify_names_each_damaged_tensor_and_a_missing_piece(sharded, tmp_path):
    damage_chunk(pieces(sharded)[0], "model/columns[0:30,0:9]")
    assert [problem.tensor for problem in tc.verify(sharded).problems] == ["model/columns"]
    lost = pieces(sharded)[1]
    lost.unlink()
    problems = {problem.tensor: problem.message for problem in tc.verify(sharded).problems}
    assert set(problems) == {"model/rows", "model/tied", "model/columns"}
    assert f"{lost.name!r} is missing" in problems["model/rows"]
    save(shares(whole(1)), tmp_path / "other", chunk_size=4000)
    shutil.copy(pieces(tmp_path / "other")[1], lost)
    with pytest.raises(tc.CorruptError, match="is not the piece that its index names"):
        tc.load(sharded, select="model/rows")


def test_verify_checks_the_id(sharded):
    (sharded / INDEX).write_bytes(sealed(json.loads((sharded / INDEX).read_bytes()) | {"id": "0" * 32}))
    assert "its id is not" in tc.verify(sharded).problems[0].message


def test_replacing_is_atomic_and_never_mixes(sharded):
    (sharded / "notes.txt").write_text("mine")
    with tc.open(sharded) as old:
        first = old["model/rows"][:5]
        coordinator, reports = written(shares(whole(1)), sharded)
        assert_same(tc.load(sharded), whole())
        coordinator.commit(reports)
        assert_same(old["model/rows"][:5], first)
        with pytest.raises(tc.ReplacedError):
            old["model/rows"][200:]
        with pytest.raises(tc.ReplacedError):
            pickle.loads(pickle.dumps(old))
    assert_same(tc.load(sharded), whole(1))
    assert (len(pieces(sharded)), (sharded / "notes.txt").read_text()) == (3, "mine")


def test_two_attempts_at_once_each_commit_a_whole_checkpoint(sharded):
    attempts = {seed: written(shares(whole(seed)), sharded) for seed in (1, 2)}
    for seed, (coordinator, reports) in attempts.items():
        coordinator.commit(reports)
        assert_same(tc.load(sharded), whole(seed))
    assert len(pieces(sharded)) == 3


def test_what_is_not_ours_is_never_replaced(tmp_path):
    tc.save(whole(), tmp_path / "a.zarr")
    tc.save(whole(), tmp_path / "a.tsckpt")
    for name, message in (("a.zarr", "holds other things"), ("a.tsckpt", "it is a file")):
        with pytest.raises(tc.UsageError, match=message):
            save(shares(whole(1)), tmp_path / name)
        assert_same(tc.load(tmp_path / name), whole())


def test_ranks_that_do_not_share_their_storage_commit_nothing(tmp_path):
    coordinator, reports = written(shares(whole()), tmp_path / "a")
    pieces(tmp_path / "a")[2].unlink()
    with pytest.raises(tc.StorageError, match="rank 2 .* same path"):
        coordinator.commit(reports)
    assert not os.listdir(tmp_path)


def test_failed_attempts_are_cleared_but_not_running_ones(sharded, tmp_path, monkeypatch):
    kept, long_ago = pieces(sharded), time.time() - 2 * folders.ABANDONED_SECONDS
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: long_ago)
        written(shares(whole(1)), sharded)
    failed = sorted(map(str, set(pieces(sharded)) - set(kept)))
    coordinator, reports = written(shares(whole(2)), sharded)
    assert folders.clear_failed_attempts(str(sharded), dry_run=True) == failed
    assert folders.clear_failed_attempts(str(sharded)) == failed
    assert len(pieces(sharded)) == 6
    coordinator.commit(reports)
    assert folders.clear_failed_attempts(str(sharded), older_than=0) == []
    assert_same(tc.load(sharded), whole(2))
    (sharded / INDEX).write_bytes(b"{")
    with pytest.raises(tc.CorruptError):
        folders.clear_failed_attempts(str(sharded), older_than=0)
    folders.delete_sharded(str(sharded))
    written(shares(whole()), tmp_path / "b")
    with pytest.raises(tc.NotFoundError, match="has not finished"):
        tc.open(tmp_path / "b")
    assert len(folders.clear_failed_attempts(str(tmp_path / "b"), older_than=0)) == 3
    assert not os.listdir(tmp_path)


def nudged(seed):
    state = whole()
    state["model"]["rows"][seed::50] *= 1.001
    return state


def test_deltas_work_per_piece_and_follow_a_moved_base(sharded, tmp_path, tsckpt):
    report = save(shares(nudged(1)), tmp_path / "b", base=sharded, chunk_size=4000)
    save(shares(nudged(2)), tmp_path / "c", base=tmp_path / "b", chunk_size=4000)
    assert report.residual_bytes
    assert report.same_bytes + report.residual_bytes > 0.99 * report.raw_bytes
    assert_same(tc.load(tmp_path / "c"), nudged(2))
    assert tc.verify(pieces(tmp_path / "c")[1]).ok
    assert len(json.loads(tsckpt("info", tmp_path / "c", "--json"))["chain"]) == 2
    for base in (tmp_path / "b", tmp_path / "c"):
        with pytest.raises(tc.UsageError, match="delta over"):
            save(shares(nudged(3)), tmp_path / "b", base=base)
    sharded.rename(tmp_path / "moved")
    with pytest.raises(tc.NotFoundError, match="base="):
        tc.load(tmp_path / "b")
    for name, seed in (("b", 1), ("c", 2)):
        with tc.open(tmp_path / name, base=tmp_path / "moved") as checkpoint:
            assert_same(tc.load(pickle.loads(pickle.dumps(checkpoint))), nudged(seed))
    assert tc.verify(tmp_path / "c", base=tmp_path / "moved").ok
    save(shares(whole(5)), tmp_path / "wrong", chunk_size=4000)
    with pytest.raises(tc.BaseMismatchError):
        tc.load(tmp_path / "b", base=tmp_path / "wrong")


@pytest.mark.parametrize("first", ["a", None])
def test_a_rank_with_another_base_fails(tmp_path, first):
    for seed, name in enumerate("ab"):
        tc.save({"x": weights(50_000, seed=seed)}, tmp_path / name)
    bases = [first and tmp_path / first, tmp_path / "b"]
    ranks = [SaveSteps({n: weights(9)}, tmp_path / "c", None, SaveOptions(base=base)) for n, base in enumerate(bases)]
    write_plans = ranks[0].plan([rank.summary() for rank in ranks])
    with pytest.raises(tc.UsageError, match="The base of rank 1"):
        ranks[1].write(write_plans[1])


def test_a_plain_save_does_not_replace_it(sharded):
    with pytest.raises(tc.UsageError, match="it is a sharded checkpoint"):
        tc.save({}, sharded)


def test_only_the_identical_box_is_a_base(tmp_path):
    array = weights(10_000)
    save([{"w": held(array, boxes_between([0, 5000, 10_000]), n)} for n in range(2)], tmp_path / "a")
    with pytest.warns(tc.CheckpointWarning, match="identical box"):
        save(
            [{"w": held(array, boxes_between([0, 4000, 10_000]), n)} for n in range(2)],
            tmp_path / "b",
            base=tmp_path / "a",
        )
    shutil.rmtree(tmp_path / "a")
    assert_same(tc.load(tmp_path / "b"), {"w": array})


def test_sharded_and_single_files_are_bases_of_each_other(sharded, tmp_path):
    report = tc.save(nudged(1), tmp_path / "b.tsckpt", base=sharded)
    assert report.same_bytes + report.residual_bytes > 0.99 * report.raw_bytes
    assert save(shares(nudged(2)), tmp_path / "c", base=tmp_path / "b.tsckpt").same_bytes >= 120_000
    assert_same(tc.load(tmp_path / "b.tsckpt"), nudged(1))
    assert_same(tc.load(tmp_path / "c"), nudged(2))


def test_open_descriptors_are_bounded_and_the_index_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_files, "MOST_OPEN", 5)
    state, boxes = {f"w{n}": weights(80, seed=n) for n in range(3)}, boxes_between(range(0, 81, 2))
    save([{name: held(array, boxes, rank) for name, array in state.items()} for rank in range(40)], tmp_path)
    assert json.loads((tmp_path / INDEX).read_bytes())["tilings"] == [
        {"shape": [80], "spans": [[[2, 40]]], "ranks": [[0, 1, 40]]}
    ]
    before = len(os.listdir("/dev/fd"))
    with tc.open(tmp_path) as checkpoint:
        assert_same(tc.load(checkpoint), state)
        assert len(os.listdir("/dev/fd")) <= before + 5


def test_in_an_object_store(s3):
    save(shares(whole(3)), f"{s3.url}/a")
    with tc.open(f"{s3.url}/a") as old:
        save(shares(whole()), f"{s3.url}/a", storage_options=s3.options)
        with pytest.raises(tc.ReplacedError):
            old["model/rows"][0]
    assert save(shares(nudged(1)), f"{s3.url}/b", base=f"{s3.url}/a").residual_bytes
    written(shares(whole(2)), f"{s3.url}/b")
    assert len(folders.clear_failed_attempts(addresses.resolve(f"{s3.url}/b"), older_than=0)) == 3
    assert len(s3.keys()) == 8
    assert_same(tc.load(f"{s3.url}/b"), nudged(1))
    assert tc.verify(f"{s3.url}/b").ok
    with pytest.raises(tc.UsageError, match="delta over"):
        save(shares(whole()), f"{s3.url}/a", base=f"{s3.url}/b")


def test_on_a_web_server_a_whole_load_takes_few_requests(web):
    array, boxes = weights((2000, 500)), boxes_between([0, 1000, 2000], [0, 500])
    save([{"w": held(array, boxes, rank)} for rank in range(2)], web.folder / "a", chunk_size=50_000)
    assert_same(tc.load(f"{web.url}/a/"), {"w": array})
    assert len([seen for seen in web.seen if "piece" in seen.path]) == 4


def test_the_other_readers_see_whole_tensors(sharded, tmp_path):
    rows = whole()["model"]["rows"]
    with tc.open(sharded, cache_bytes=1 << 20) as checkpoint:
        assert_same(checkpoint["model/rows"][[249, 100, 101]], rows[[249, 100, 101]])
        assert_same(checkpoint["model/rows"].read(np.s_[90:110], dtype="float16"), rows[90:110].astype("float16"))
        assert_same(zarr.open_array(checkpoint.zarr_store(), path="model/rows", mode="r")[95:205], rows[95:205])
    tc.convert(sharded, tmp_path / "a.safetensors", prefix="model", select="[rc]*")
    assert_same(tc.load(tmp_path / "a.safetensors")["columns"], whole()["model"]["columns"])
    save(shares(nudged(1)), tmp_path / "b", base=sharded, chunk_size=4000)
    live = tc.load(sharded)
    with pytest.raises(tc.BaseMismatchError):  # Its base is the pieces, not their values.
        tc.apply(tmp_path / "b", into=live)
    assert_same(live, whole())
    pieces(sharded)[2].unlink()
    with pytest.warns(tc.CheckpointWarning, match=r"\['model/rows', 'model/tied', 'model/columns'\]"):
        tc.convert(sharded, tmp_path / "rescued.tsckpt", skip_damaged=True)


def test_joining_holds_no_whole_tensor(tmp_path):
    array, boxes = np.zeros((8000, 2000), np.float32), boxes_between([0, 8000], [0, 700, 2000])
    save([{"w": held(array, boxes, rank)} for rank in range(2)], tmp_path / "a")
    for name in ("a.tsckpt", "a.safetensors"):
        tracemalloc.start()
        try:
            tc.convert(tmp_path / "a", tmp_path / name, threads=1)
            assert tracemalloc.get_traced_memory()[1] < array.nbytes / 3
        finally:
            tracemalloc.stop()


@dataclasses.dataclass
class Settings:
    rate: float
    weight: object = None


def test_loading_in_place_keeps_the_templates_objects(tmp_path):
    packed = random_bits(ml_dtypes.int4, 9)
    saved = {"plain": Settings(0.5), "mixed": Settings(0.5, weights(3)), "list": [weights(2), 7], "packed": packed}
    save([saved | {"new": {"a": 1, "b": 2}}] * 2, tmp_path)
    inner, weight = {"a": 0, "own": 0}, np.zeros(3, "f4")
    template = {"plain": Settings(0), "mixed": Settings(0, weight), "list": [np.zeros(2, "f4"), 0]}
    template |= {"packed": np.zeros_like(packed), "new": inner}
    with pytest.raises(tc.NotFoundError, match=r"no state\['new'\]\['own'\]"):
        load_sharded(template, tmp_path, Group())
    with pytest.raises(tc.UsageError, match="is int8, but float32 was saved"):
        load_sharded({"list": [np.zeros(2, "i1"), 0]}, tmp_path, Group())
    save([{"a": weights(3), "b": weights(3, seed=1)}], tmp_path / "two")
    with pytest.raises(tc.UsageError, match="shares its memory"):
        load_sharded({"a": weight, "b": weight}, tmp_path / "two", Group())
    assert not weight.any()
    before = dict(template)
    assert load_sharded(template, tmp_path, Group(), strict=False) is template
    assert [key for key in template if template[key] is not before[key]] == ["packed"]
    for misfit, message in (({}, "is empty"), ({"packed": np.zeros(8, packed.dtype)}, r"is int4 \(8,\)")):
        with pytest.raises(tc.UsageError, match=message):
            load_sharded(misfit, tmp_path, Group())
    assert (template["plain"], template["mixed"].rate, inner) == (Settings(0.5), 0.5, {"a": 1, "own": 0, "b": 2})
    assert_same([weight, template["list"], template["packed"]], [weights(3), saved["list"], packed])


@pytest.mark.parametrize(
    "stateful",
    [torch.nn.Linear(2, 2), torch.Generator(), random.Random(), np.random.default_rng()],
    ids=lambda value: type(value).__name__,
)
def test_an_object_is_not_taken_for_its_state(tmp_path, stateful):
    saved = {"weight": weights((2, 2))}
    save([saved | {"a": saved, "b": [saved]}], tmp_path)
    for template in (stateful, {"a": stateful}, {"b": [stateful]}):
        with pytest.raises(tc.UsageError, match="cannot be filled in place"):
            load_sharded(template, tmp_path, Group())


def test_a_branch_that_stands_in_two_places_takes_both_values(tmp_path):
    saved = {"a": [1], "b": [2], "c": {"n": 3}, "d": {"n": 4}}
    save([saved], tmp_path)
    template = dict.fromkeys("ab", [0]) | dict.fromkeys("cd", {"n": 0})  # noqa: RUF024
    assert load_sharded(template, tmp_path, Group()) == saved
