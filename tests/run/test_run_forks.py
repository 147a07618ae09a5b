"""Runs that share files through links, and steps that are rewritten from outside."""

import os
import shutil

import pytest

import tensorstore_ckpt as tc
from support.runs import assert_all_load, save_steps, state_at


def test_a_fork_outlives_the_step_that_it_links_to(tmp_path):
    with tc.CheckpointManager(tmp_path / "first") as first:
        save_steps(first, [1])
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / first.path(1).name).symlink_to(first.path(1))
    with tc.CheckpointManager(tmp_path / "fork", delta=True, keep_last=2) as fork:
        save_steps(fork, [2, 3])
    shutil.rmtree(tmp_path / "first")
    assert_all_load(fork, [2, 3])
    assert fork.history[-1].base == 2


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_copy_made_of_links_writes_a_history_of_its_own(tmp_path, link):
    with tc.CheckpointManager(tmp_path / "first") as first:
        save_steps(first, [1, 2])
        first.record(2, {"loss": 1})
    before = first.history
    shutil.copytree(tmp_path / "first", tmp_path / "fork", copy_function=link)
    with tc.CheckpointManager(tmp_path / "fork") as fork:
        fork.record(2, {"loss": 9, "other": 3})
    assert tc.CheckpointManager(tmp_path / "first", readonly=True).history == before
    assert tc.CheckpointManager(tmp_path / "fork", readonly=True).history[-1].metrics == {"loss": 9, "other": 3}


def test_a_step_that_is_rewritten_stays_in_its_run_or_is_told_of(tmp_path):
    with tc.CheckpointManager(tmp_path) as run:
        save_steps(run, [1, 2])
    tc.convert(run.path(2), run.path(2), metadata={"note": "good"})
    assert_all_load(run, [1, 2])
    tc.save(state_at(2), run.path(2))
    with pytest.warns(tc.CheckpointWarning, match="Step 2 is no longer part of the run"):
        tc.CheckpointManager(tmp_path).close()
