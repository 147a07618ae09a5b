"""The manager in a process group of real processes on gloo, and its runs in one process afterwards."""

import json
import re
import shutil
import signal

import pytest

import tensorstore_ckpt as tc
from support import assert_same, run_rank_jobs, weights
from support.run_rank_jobs import whole_at
from support.runs import visible_files
from tensorstore_ckpt.format.index import INDEX_NAME
from tools import simulated_ranks
from tools.gloo_ranks import on_ranks


def test_a_rank_is_killed_in_mid_save_and_the_restart_ends_with_the_same_bits(tmp_path):
    unbroken, killed = on_ranks(2, run_rank_jobs.train_whole_and_then_killed, tmp_path)
    assert killed == -signal.SIGKILL
    follower = tc.CheckpointManager(tmp_path / "killed", readonly=True)
    assert (follower.steps, follower.history[-1].step) == ([2, 4], 6)
    for first, state in on_ranks(2, run_rank_jobs.restart, tmp_path):
        assert first == 4
        assert_same(state, unbroken)
    assert [record.step for record in follower.history] == list(range(1, 9))
    assert [len(visible_files(follower.path(step))) for step in follower.steps] == [3, 3]
    for steps, state in on_ranks(3, run_rank_jobs.follow, tmp_path / "killed"):
        assert steps == [6, 8]
        assert_same(state, unbroken)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder / "run", on_ranks(2, run_rank_jobs.all_checks, folder)


@pytest.fixture
def folder(checked, tmp_path):
    """The sharded steps 1 and 5, of which the second is a delta."""
    return shutil.copytree(checked[0], tmp_path / "run")


def test_the_ranks_agree_through_damage_mistakes_and_failures(checked):
    assert checked[1] == [[1, 5]] * 2


def test_one_process_goes_on_with_a_sharded_run(folder):
    before = tc.CheckpointManager(folder, readonly=True).history
    (folder / "step.history.jsonl").unlink()
    with tc.CheckpointManager(folder, delta=True) as run:
        for name in ("id", "base", "raw_bytes", "stored_bytes", "metrics"):
            assert getattr(run.history[-1], name) == getattr(before[-1], name)
        assert_same(run.load(), whole_at(5))
        state = whole_at(9)
        head = state["head"]
        assert run.load(into=state)["head"] is head
        assert_same(state, whole_at(5))
        with pytest.raises(tc.UsageError, match="it was saved with a process group"):
            run.save(5, state)
        assert run.save(6, whole_at(6), {"loss": -6}).same_bytes == 160_000
        assert run.steps == [1, 6]
        assert_same(run.load(), whole_at(6))
    assert visible_files(folder) == ["step-00000001.tsckpt", "step-00000006.tsckpt", "step.history.jsonl"]


def test_a_damaged_index_keeps_its_pieces(folder):
    index = folder / "step-00000005.tsckpt" / INDEX_NAME
    index.write_bytes(bytes(index.stat().st_size))
    with pytest.warns(tc.CheckpointWarning, match="Step 5 .* set aside"), tc.CheckpointManager(folder) as run:
        assert run.steps == [1]
    assert len(visible_files(folder / "step-00000005.tsckpt.damaged")) == 3


@pytest.mark.parametrize("step", [1, 5])
def test_a_lost_index_of_a_step_that_is_needed_keeps_its_pieces(folder, tsckpt, step):
    path = folder / f"step-{step:08d}.tsckpt"
    (path / INDEX_NAME).unlink()
    tsckpt("gc", folder)
    with pytest.warns(tc.CheckpointWarning) as caught:
        tc.CheckpointManager(folder).close()
    assert f"Step {step} has lost its index" in str(caught[0].message)
    assert len(visible_files(path)) == 2


def test_a_lost_index_of_a_step_that_the_policy_keeps_spares_its_pieces(folder):
    with tc.CheckpointManager(folder, keep_last=1, keep_every=5) as run:
        run.save(6, {})
    (run.path(5) / INDEX_NAME).unlink()
    with pytest.warns(tc.CheckpointWarning, match="Step 5 has lost its index"):
        tc.CheckpointManager(folder).close()
    assert len(visible_files(run.path(5))) == 2


def test_a_fork_by_a_link_leaves_the_first_run_alone(folder, tmp_path):
    failed_attempt(folder / "step-00000001.tsckpt")
    before, fork = sorted(folder.rglob("*")), tmp_path / "fork"
    fork.mkdir()
    (fork / "step-00000001.tsckpt").symlink_to(folder / "step-00000001.tsckpt")
    with tc.CheckpointManager(fork, keep_last=1, keep_best=None) as run:
        assert_same(run.load(), whole_at(1))
        with pytest.raises(tc.UsageError, match="is a link"):
            run.save(1, {})
        run.save(2, {}, {"loss": -9})
        assert run.steps == [2]
    assert visible_files(fork) == ["step-00000002.tsckpt", "step.history.jsonl"]
    assert sorted(folder.rglob("*")) == before


def test_an_index_that_is_listed_but_cannot_be_found_keeps_its_pieces(tmp_path, tsckpt):
    simulated_ranks.save([{"w": weights(99)}], tmp_path)
    (tmp_path / INDEX_NAME).unlink()
    (tmp_path / INDEX_NAME).symlink_to("on/a/disk/that/is/away")
    assert "0 files" in tsckpt("gc", tmp_path, "--force")


def failed_attempt(path):
    simulated_ranks.written([{rank: weights(99)} for rank in range(2)], path)


def test_log_and_gc(folder, tsckpt):
    assert "base of 5" in tsckpt("log", folder)
    before = sorted(folder.rglob("*"))
    for step in (5, 6):
        failed_attempt(folder / f"step-{step:08d}.tsckpt")
    planned = json.loads(tsckpt("gc", folder, "--dry-run", "--json"))["temporary_files"]
    assert [(folder / name).is_file() for name in planned] == [True] * 4
    assert "4 files of failed saves" in tsckpt("gc", folder)
    assert sorted(folder.rglob("*")) == before


def test_gc_of_one_sharded_checkpoint(tmp_path, tsckpt, monkeypatch):
    simulated_ranks.save([{"w": weights(99)}] * 2, tmp_path)
    committed = visible_files(tmp_path)
    failed_attempt(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 1e9)
        failed_attempt(tmp_path)
    assert "Would delete 0 steps, 0 B, and 2 files" in tsckpt("gc", tmp_path, "--dry-run")
    for flags, left in (((), 2), (("--force",), 0)):
        assert "2 files of failed saves" in tsckpt("gc", tmp_path, *flags)
        assert len(visible_files(tmp_path)) == len(committed) + left
    assert_same(tc.load(tmp_path), {"w": weights(99)})


def test_ranks_and_a_bucket(s3, tsckpt):
    url = f"{s3.url}/run"
    assert on_ranks(2, run_rank_jobs.in_a_bucket, url, s3.options) == [[1, 5]] * 2
    assert {key.split("/")[1] for key in sorted(s3.keys()) if "step-" in key} == {
        f"step-0000000{n}.tsckpt" for n in (1, 5)
    }
    assert "base of 5" in tsckpt("log", url)
    (piece,) = [key for key in sorted(s3.keys()) if re.search(r"05\.tsckpt/piece-.*1\.tsckpt", key)]
    s3.client().put_object(Bucket=s3.name, Key=piece, Body=b"cut")
    failed_attempt(f"{url}/step-00000007.tsckpt")
    with pytest.warns(tc.CheckpointWarning, match="Step 5 .* set aside"), tc.CheckpointManager(url) as run:
        assert_same(run.load(), whole_at(1))
    names = [key.split("/")[1] for key in sorted(s3.keys()) if "step-" in key]
    assert names == ["step-00000001.tsckpt"] * 3 + ["step-00000005.tsckpt.damaged"] * 3
