"""`trim_older_to`: older steps keep their weights alone, bit for bit, and are never resumed from."""

import collections
import errno
import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import tensorstore_ckpt as tc
from support import assert_same, chunk_place, damage_chunk, weights
from support.runs import state_at, visible_files
from support.writers import large_state
from tensorstore_ckpt.format.manifest import STEP_KEY
from tensorstore_ckpt.run import run as run_module
from tensorstore_ckpt.run import step_files, trimming
from tensorstore_ckpt.run.retention import Candidate, Policy, trimmable
from tensorstore_ckpt.run.subtrees import cut_to
from tensorstore_ckpt.writing import pipeline
from tools.trust.states import save_sharded

pytestmark = pytest.mark.filterwarnings("error::tensorstore_ckpt.CheckpointWarning")
KEEP = {"keep_last": 2, "keep_every": 1}


def training_state(step):
    return {"optimizer": {"moment": weights(4000, seed=step)}, "model": state_at(step), "step": step}


def filled(folder, steps=range(1, 6), state=training_state, **options):
    with tc.CheckpointManager(folder, **KEEP | options) as run:
        for step in steps:
            run.save(step, state(step), {"loss": step})
    return run


def trimmed(run):
    return [record.step for record in run.history if record.trimmed_to and record.step in run.steps]


def assert_trimmed(run, steps):
    assert trimmed(run) == steps
    for step in run.steps:
        assert_same(run.load(step), {"model": state_at(step)} if step in steps else training_state(step))
        assert tc.verify(run.path(step)).ok


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.tsckpt*") if path.is_file() and path.name[0] != "."}


def stored(path, name):
    file, offset, length = chunk_place(path, name)
    return Path(file).read_bytes()[offset : offset + length]


@pytest.mark.parametrize("background", [False, True])
def test_kept_steps_outside_keep_last_are_trimmed(tmp_path, tsckpt, background):
    keep = {"keep_last": 2, "keep_every": 4, "keep_best": tc.Best("loss"), "background": background}
    follower = tc.CheckpointManager(tmp_path, readonly=True)
    with tc.CheckpointManager(tmp_path, trim_older_to="model", metadata={"name": "m"}, **keep) as run:
        for step in range(1, 8):
            run.save(step, training_state(step), {"loss": 9})
            run.record(step, {"loss": abs(step - 2)})
            assert follower.latest_step in (step - 1 or None, step)
    for reader in (run, follower):
        assert (reader.steps, reader.best_step) == ([2, 4, 6, 7], 2)
        assert_trimmed(reader, [2, 4])
        assert reader.statistics.stored_bytes == sum(map(len, contents(tmp_path).values()))
    with tc.open(run.path(2)) as step:
        assert (step.metadata["name"], step.id) == ("m", run.history[1].id)
    with zarr.storage.ZipStore(run.path(2)) as store:
        assert_same(zarr.open_array(store, path="model/frozen", mode="r")[:], state_at(2)["frozen"])
    assert "best loss; trimmed to model" in tsckpt("log", tmp_path)
    assert_same(tc.load(tmp_path), training_state(7))


def test_chunks_are_copied_on_another_thread_and_room_is_needed_for_one_step(tmp_path, monkeypatch):
    filled(tmp_path, [1, 2, 3], codec="zstd", level=1)
    before, begun, go_on = (
        stored(tmp_path / "step-00000001.tsckpt", "model/frozen"),
        threading.Event(),
        threading.Event(),
    )
    add_stored, temporary = pipeline.Pipeline.add_stored, []

    def held(*arguments):
        begun.set()
        assert go_on.wait(20)
        temporary.append(len(list(tmp_path.glob(".*.tmp"))))
        add_stored(*arguments)

    monkeypatch.setattr(pipeline.Pipeline, "add_stored", held)
    with tc.CheckpointManager(tmp_path, trim_older_to="model") as run:
        run.save(4, training_state(4))
        monkeypatch.setattr(pipeline, "encode_stretch", None)
        assert begun.wait(20)
        run.record(5, {"loss": 1})
        assert (run.should_save(5), trimmed(run)) == (True, [])
        go_on.set()
    assert_trimmed(run, [1, 2])
    assert (stored(run.path(1), "model/frozen"), set(temporary)) == (before, {1})


def test_a_background_run_trims_in_its_writer_process(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "add_stored", None)
    model = large_state()
    run = filled(
        tmp_path, [1, 2], lambda n: {"model": model, "n": n}, keep_last=1, background=True, trim_older_to="model"
    )
    assert_same(run.load(1), {"model": model})


Pair = collections.namedtuple("Pair", "params moments")


@pytest.mark.parametrize(
    ("tree", "names", "expected"),
    [
        ({"model": 1, "model2": 2, "ema": 3}, ["ema", "model"], {"model": 1, "ema": 3}),
        ({"a": {"b": 1, "c": 2}, "b": 3}, ["a/b"], {"a": {"b": 1}}),
        ({"model.w": 1, "model/b": 2, "models.w": 3}, ["model"], {"model.w": 1, "model/b": 2}),
        ({"state": Pair({"w": 1}, 2)}, ["state/params"], {"state": Pair({"w": 1}, None)}),
        ([1, {0: 2, 1: 3}], ["1/0"], [None, {0: 2}]),
    ],
)
def test_what_a_name_keeps(tree, names, expected):
    assert cut_to(tree, names) == expected


def test_a_base_stays_whole_for_a_delta_that_does():
    steps = {1: Candidate({}), 2: Candidate({}, 1), 3: Candidate({}), 4: Candidate({}), 5: Candidate({}, 4)}
    assert trimmable(steps, Policy(1, trim_older_to=("model",)), {3: "base of damaged 6"}) == [2, 1]
    assert trimmable(steps, Policy(1), {}) == []


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_kind_of_tensor_and_value_survives(tmp_path):
    module = torch.nn.BatchNorm1d(300).bfloat16().state_dict()
    odd = {"empty": torch.ones(0, 2), "coo": torch.eye(9).to_sparse(), "csr": torch.eye(9).to_sparse_csr()}
    odd |= {"type": torch.float16, 7: (1, 2.5), "lossy": torch.randn(64, 64), "flat": torch.randn(64, 64)}
    state = {"optimizer": torch.ones(3), "model": module, "odd": odd}
    options = {"rules": [tc.Rule("odd/lossy", bits=8), tc.Rule("odd/flat", codec="none")], "chunk_size": 4096}
    run = filled(tmp_path / "run", [1, 2], lambda _: state, keep_last=1, trim_older_to=["model", "odd"], **options)
    ids = [tc.save(run.load(n, prefix="odd"), tmp_path / f"{n}.tsckpt").id for n in (1, 2)]
    assert ids[0] == ids[1]
    assert_same(run.load(1)["model"], module)
    assert (run.load(1)["model"]._metadata, run.load(1)["odd"]["type"]) == (module._metadata, torch.float16)
    assert (list(run.load(1)), tc.verify(run.path(1)).ok) == (["model", "odd"], True)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("name", "message"), [("modle", "no 'modle'.*Did you mean 'model'"), ("step", "no tensor")])
def test_a_wrong_name_is_refused_at_the_save(tmp_path, tsckpt, name, message, background):
    filled(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(tc.UsageError, match=message):
        filled(tmp_path, [6], keep_every=None, trim_older_to=name, background=background)
    assert "Nothing was changed" in tsckpt("gc", tmp_path, "--keep-every", 2, "--trim-older-to", name, status=2)
    assert contents(tmp_path) == before


def test_bad_options(tmp_path):
    for bad in ("", [], 3, True, ["model", 1]):
        with pytest.raises(tc.UsageError, match="trim_older_to must be"):
            tc.CheckpointManager(tmp_path, trim_older_to=bad)
    filled(tmp_path, keep_last=None)
    for options in ({}, {"keep_last": None}):
        with pytest.raises(tc.UsageError, match="keep_every=1"):
            tc.CheckpointManager(tmp_path, trim_older_to="model", **options)
    assert_trimmed(filled(tmp_path, [6], trim_older_to="model"), [1, 2, 3, 4])


def test_a_restart_trims_as_the_run_last_did(tmp_path):
    filled(tmp_path, [1, 2, 3], trim_older_to="model")
    assert_trimmed(filled(tmp_path, [4]), [1, 2])
    filled(tmp_path, [5], trim_older_to=None)
    (tmp_path / "step.history.jsonl").unlink()
    assert_trimmed(filled(tmp_path, [6]), [1, 2])


def test_deltas_and_their_base(tmp_path):
    run = filled(tmp_path, delta=True, trim_older_to="model")
    assert_trimmed(run, [2, 3])  # The others need all of step 1.
    run = filled(tmp_path, [6])
    assert_trimmed(run, [2, 3, 4])
    run = filled(tmp_path, [7, 8], delta=True)
    assert_trimmed(run, [1, 2, 3, 4, 5])
    assert [record.base for record in run.history] == [None, 1, 1, 1, 1, None, 6, 6]
    assert run.path(2).stat().st_size < run.path(1).stat().st_size / 10
    tc.save({"model": state_at(1) | {"frozen": weights(20_000, seed=5)}}, tmp_path / "other.tsckpt")
    with pytest.raises(tc.BaseMismatchError):
        tc.load(run.path(2), base=tmp_path / "other.tsckpt")


def test_deltas_of_a_base_outside_the_run(tmp_path):
    tc.save(training_state(0), tmp_path / "base.tsckpt")
    assert_trimmed(filled(tmp_path / "run", base=tmp_path / "base.tsckpt", trim_older_to="model"), [1, 2, 3])


def test_ties_across_the_cut(tmp_path):
    def state(step):
        model = state_at(step)
        return {"ema": model["frozen"], "model": model | {"again": model["frozen"]}}

    filled(tmp_path, [1, 2], state, delta=True)
    run = filled(tmp_path, [3, 4], state, trim_older_to="model")
    assert (trimmed(run), run.history[1].base) == ([1, 2], 1)
    for step in (1, 2):
        found = run.load(step)
        assert_same(found, {"model": state(step)["model"]})
        assert np.shares_memory(found["model"]["again"], found["model"]["frozen"])


def test_a_base_stays_whole_if_a_delta_needs_what_would_go(tmp_path):
    frozen = state_at(0)["frozen"]
    states = {1: {"ema": frozen, "model": frozen + 1}, 2: {"ema": frozen, "model": frozen}}
    filled(tmp_path, [1, 2], states.get, delta=True)
    with pytest.warns(tc.CheckpointWarning, match="Step 1 was not trimmed.*needs its 'ema'"):
        run = filled(tmp_path, [3, 4], trim_older_to="model")
    assert_same([run.load(1), run.load(2)], [states[1], {"model": frozen}])


def test_a_step_that_cannot_be_trimmed_is_left_and_named_once(tmp_path):
    filled(tmp_path, [1], lambda step: {"net": weights(9)})
    run = filled(tmp_path, [2, 3])
    filled(tmp_path, [4], lambda step: {"model": weights(9)})
    damage_chunk(run.path(2), "model/frozen")
    damage_chunk(run.path(3), "optimizer/moment")
    before = [run.path(step).read_bytes() for step in (1, 2, 4)]
    with pytest.warns(tc.CheckpointWarning) as caught:
        run = filled(tmp_path, [5, 6, 7], trim_older_to="model")
    assert ["checksum" in str(caught[0].message), "no 'model'" in str(caught[1].message), len(caught)] == [
        True,
        True,
        2,
    ]
    assert ([run.path(step).read_bytes() for step in (1, 2, 4)], trimmed(run)) == (before, [3, 5])
    assert_same(run.load(3), {"model": state_at(3)})
    assert not list(tmp_path.glob(".*.tmp"))


def test_a_full_disk_loses_nothing_and_trimming_is_tried_again(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with tc.CheckpointManager(tmp_path, keep_last=1, keep_every=1, trim_older_to="model") as run:
        with monkeypatch.context() as patch, pytest.warns(tc.CheckpointWarning, match="Trimming stopped"):  # noqa: PT031
            patch.setattr(pipeline.Pipeline, "add_stored", full)
            run.save(1, training_state(1))
            run.save(2, training_state(2))
            run.wait()
        assert_trimmed(run, [])
        run.save(3, training_state(3))
    assert_trimmed(run, [1, 2])


def test_a_link_to_another_run_is_not_trimmed(tmp_path):
    first = filled(tmp_path / "first", [1])
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / first.path(1).name).symlink_to(first.path(1))
    assert_trimmed(filled(tmp_path / "fork", [2, 3, 4], trim_older_to="model"), [2])


def test_a_run_never_resumes_from_a_trimmed_step(tmp_path, tsckpt):
    left = r"from step 3: it was trimmed, and only its 'model' is left. Nothing was changed.*\[1, 2, 3\]"
    filled(tmp_path, trim_older_to="model")
    with tc.CheckpointManager(tmp_path) as run:
        with pytest.raises(tc.UsageError, match=left + r".*\[4, 5\]"):
            run.rewind(3)
        for step in (4, 5):
            damage_chunk(run.path(step), "optimizer/moment")
        before = contents(tmp_path)
        with pytest.raises(tc.CorruptError, match=left):
            run.load()
    follower = tc.CheckpointManager(tmp_path, readonly=True)
    for resume in (follower.load, lambda: tc.CheckpointManager(tmp_path)):
        with pytest.raises(tc.CorruptError, match=left + ".*Step 5 does not load"):
            resume()
    assert contents(tmp_path) == before
    run.path(4).unlink(), run.path(5).unlink()
    with pytest.raises(tc.UsageError, match=left):
        tc.CheckpointManager(tmp_path)
    with pytest.warns(tc.CheckpointWarning, match=r"trimmed to \['model'\]"):
        assert_same(tc.load(tmp_path), follower.load(3))


def test_damage_falls_back_to_the_other_untrimmed_step(tmp_path):
    damage_chunk(filled(tmp_path, trim_older_to="model").path(5), "optimizer/moment")
    with pytest.warns(tc.CheckpointWarning, match="newest whole step is 4"):
        assert_trimmed(filled(tmp_path, [5]), [1, 2, 3])


def test_a_trimmed_step_needs_no_feature_but_stops_the_manager_of_release_1_0(tmp_path, tsckpt, monkeypatch):
    run = filled(tmp_path, trim_older_to="model")
    with zipfile.ZipFile(run.path(1)) as archive:
        manifest = json.loads(archive.read("__tsckpt__/manifest.json"))
    record = manifest["metadata"][STEP_KEY]
    assert (manifest["features"], record["version"], record["trimmed_to"]) == ([], 2, ["model"])
    assert Policy.from_plain(record["policy"]) == Policy(2, 1, None, ("model",))
    assert '"trimmed_to": ["model"]' in tsckpt("info", run.path(1))
    monkeypatch.setattr(step_files, "_TRIMMED_VERSION", step_files.RUN_VERSION)  # That release knows no other.
    with pytest.raises(tc.UnsupportedError, match="version 2"):
        tc.CheckpointManager(tmp_path)


def test_a_kill_before_the_history_hears_of_it_keeps_later_metrics(tmp_path, tsckpt):
    filled(tmp_path, [1, 2, 3])
    with tc.CheckpointManager(tmp_path) as run:
        run.record(1, {"loss": -1})
    history = (tmp_path / "step.history.jsonl").read_bytes()
    tsckpt("gc", tmp_path, "--trim-older-to", "model")
    (tmp_path / "step.history.jsonl").write_bytes(history)
    assert (trimmed(run), run.history[0].metrics) == ([1], {"loss": -1})


def test_gc(tmp_path, tsckpt):
    filled(tmp_path, [1, 2, 3], delta=True)
    run = filled(tmp_path, [4, 5, 6])
    before, command = contents(tmp_path), ["gc", tmp_path, "--keep-every", 2, "--trim-older-to", "model"]
    assert "would trim" in tsckpt(*command, "--dry-run")
    planned = json.loads(tsckpt(*command, "--dry-run", "--json"))
    assert contents(tmp_path) == before
    done = json.loads(tsckpt(*command, "--json"))
    assert (done["deleted"], done["trimmed"]) == (planned["deleted"], planned["trimmed"]) == ([3], [1, 2, 4])
    assert done["freed_bytes"] == sum(map(len, before.values())) - sum(map(len, contents(tmp_path).values()))
    assert planned["freed_bytes"] == pytest.approx(done["freed_bytes"], rel=0.2)
    assert_trimmed(run, [1, 2, 4])
    damage_chunk(run.path(6), "model/head")
    assert "does not load" in tsckpt("gc", tmp_path, "--keep-last", 1, "--trim-older-to", "model", status=1)
    assert trimmed(run) == [1, 2, 4]


def matrices(step):
    return {
        "optimizer": weights((30, 9), seed=step),
        "model": {"w": weights((90, 99)), "b": weights((9, 9), seed=step)},
    }


def sharded_run(folder, steps, state=matrices, save_first=save_sharded):
    """Two ranks' steps, of which all but the first and the last are deltas."""
    for step in steps:
        base = None if step in (steps[0], steps[-1]) else steps[0]
        record = step_files.step_record(
            {"step": step, "time": 1.0, "epoch": None, "metrics": {}}, base, Policy(1, 1), {}
        )
        path, base = (number and f"{folder}/step-{number:08}.tsckpt" for number in (step, base))
        save = save_first if step == steps[0] else save_sharded
        save(state(step), path, metadata={STEP_KEY: record}, base=base)
    return tc.CheckpointManager(folder, readonly=True)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_sharded_steps_under_the_hands_of_a_follower(tmp_path, tsckpt, monkeypatch, request, in_bucket):
    folder = f"{request.getfixturevalue('s3').url}/run" if in_bucket else str(tmp_path)
    follower, read_step_with, reads = sharded_run(folder, [1, 2, 3]), run_module.read_step_with, []

    def overtaken(read, *arguments):
        def opened_before_trimming(path, base):
            with tc.open(path) as step:
                tsckpt("gc", folder, "--trim-older-to", "model")
                step["model/w"][:]

        reads.append(read)
        return read_step_with(read if reads[1:] else opened_before_trimming, *arguments)

    monkeypatch.setattr(run_module, "read_step_with", overtaken)
    for step in (2, 1):
        assert_same(follower.load(step), {"model": matrices(step)["model"]})
        assert tc.verify(follower.path(step)).ok
    assert (len(reads), follower.history[1].base) == (3, 1)
    assert_same(follower.load(), matrices(3))
    assert in_bucket or len(visible_files(follower.path(1))) == 3


@pytest.mark.parametrize(("base_is_sharded", "features"), [(True, ["delta", "piecewise_base"]), (False, ["delta"])])
def test_a_trimmed_sharded_delta_has_no_stale_id_and_lists_its_feature(tmp_path, tsckpt, base_is_sharded, features):
    def state(step):  # The pieces of a delta can use a single file only for the tensors that they hold whole.
        return matrices(step) | {"model": matrices(step)["model"] | {"whole": weights(9000)}}

    run = sharded_run(tmp_path, [1, 2, 3], state, save_sharded if base_is_sharded else tc.save)
    tsckpt("gc", tmp_path, "--trim-older-to", "model")
    assert (trimmed(run), run.history[1].base) == ([1, 2], 1)
    with tc.open(run.path(2)) as step:
        source = step._source
        bases = [source.index.base, *(source.piece(rank).manifest.base for rank in source.piece_ids)]
        assert (source.index.features, {base.id for base in bases if base}) == (features, {None})
    assert_same(run.load(2), {"model": state(2)["model"]})


def test_a_bucket(s3, monkeypatch):
    url = f"{s3.url}/run"
    filled(url, [1, 2, 3], delta=True, trim_older_to="model")
    assert_trimmed(filled(url, [4, 5], background=True), [1, 2, 3])
    trim_step, successors = trimming.trim_step, []

    def taken_over(*arguments):
        successors.append(tc.CheckpointManager(url))
        return trim_step(*arguments)

    monkeypatch.setattr(trimming, "trim_step", taken_over)
    with pytest.warns(tc.CheckpointWarning, match="Trimming stopped"):
        filled(url, [6])
    successors[0].close()
    assert_trimmed(successors[0], [1, 2, 3])
