"""A run's folder is a source, and stands for its latest step."""

import os
import pickle
import shutil

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk
from support.runs import save_steps, state_at
from tensorstore_ckpt.foreign.model_files import FILES_KEY
from tensorstore_ckpt.reading import detection
from tools.gloo_ranks import on_ranks


def saved(folder, steps=(9, 10), **options):
    with tc.CheckpointManager(folder, **options) as run:
        save_steps(run, steps)
    return folder


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue("s3").url


def test_every_reader_takes_the_latest_step(root, tsckpt):
    run = saved(f"{root}/run", (9, 10, 100_000_000), delta=True)
    latest = f"{run}/step-100000000.tsckpt"
    for folder in (run, f"{run}/"):
        assert_same(tc.load(folder), state_at(100_000_000))
    assert tc.verify(run).ok
    assert tc.diff(run, latest).equal
    assert not tc.diff(run, f"{run}/step-00000010.tsckpt").equal
    assert tsckpt("ls", run) == tsckpt("ls", latest)
    assert latest in tsckpt("info", run)
    tc.convert(run, f"{run}/final.tsckpt")
    assert_same(tc.load(f"{run}/final.tsckpt"), tc.load(run))
    for options in ({}, {"rules": [tc.Rule("*", dtype="float16")]}):
        with pytest.raises(tc.UsageError, match="folder of the run"):
            tc.convert(run, run, **options)


def test_a_link_and_a_pickle_name_the_step_and_not_the_folder(root):
    run = saved(f"{root}/run")
    tc.save(state_at(50), f"{root}/delta.tsckpt", base=run)
    with tc.open(run) as checkpoint:
        sent = pickle.dumps(checkpoint)
    saved(run, [11])
    assert_same(tc.load(f"{root}/delta.tsckpt"), state_at(50))
    with pickle.loads(sent) as checkpoint:
        assert_same(tc.load(checkpoint), state_at(10))
    with pytest.raises(tc.BaseMismatchError):
        tc.load(f"{root}/delta.tsckpt", base=run)


def test_a_damaged_latest_step_is_an_error(tmp_path):
    latest = saved(tmp_path) / "step-00000010.tsckpt"
    whole = latest.read_bytes()
    damage_chunk(latest, "head")
    assert [problem.tensor for problem in tc.verify(tmp_path).problems] == ["head"]
    for content in (latest.read_bytes(), whole[:999], bytes(len(whole)), b""):
        latest.write_bytes(content)
        with pytest.raises(tc.CheckpointError, match="step-00000010"):
            tc.load(tmp_path)
    latest.unlink()
    latest.symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="step-00000010"):
        tc.load(tmp_path)


def test_an_unfinished_sharded_step_is_passed_over_with_a_warning(tmp_path):
    (tmp_path / "step-00000011.tsckpt").mkdir()
    with pytest.raises(FileNotFoundError, match="no step whose save has finished"):
        tc.load(tmp_path)
    shutil.move(saved(tmp_path / "other") / "step-00000010.tsckpt", tmp_path)
    with pytest.warns(tc.CheckpointWarning, match="step-00000011.tsckpt' is unfinished"):
        assert_same(tc.load(tmp_path), state_at(10))


def test_a_step_that_the_writer_deletes_after_the_listing(tmp_path, monkeypatch):
    listed = detection._names_in(str(saved(tmp_path)))
    saved(tmp_path, [11], keep_last=1)
    monkeypatch.setattr(detection, "_names_in", lambda folder: listed)
    assert_same(tc.load(tmp_path), state_at(11))


def test_a_folder_with_no_sure_latest_step_is_refused(tmp_path):
    for name, prefixes in (("two", ("step", "ema")), ("unpublished", ("full", "delta"))):
        for prefix in prefixes:
            saved(tmp_path / name, prefix=prefix)
        with pytest.raises(tc.UsageError, match=f"several prefixes.*{prefix}-00000010.tsckpt"):
            tc.load(tmp_path / name)
    run = saved(tmp_path / "copied")
    shutil.copy(run / "step-00000009.tsckpt", run / "step-00000099.tsckpt")
    with pytest.raises(tc.UsageError, match="no manager saved 'step-00000099.tsckpt'"):
        tc.load(run)


def test_the_folder_of_a_trainer(tmp_path):
    saved(tmp_path)
    for step in (8, 10, 12):
        assert_same(tc.load(tmp_path), state_at(10))
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text("{}")
    with pytest.raises(tc.UsageError, match="'checkpoint-12' is later"):
        tc.load(tmp_path)
    final = {"weight": np.ones(3, np.float32)}
    tc.convert(tc.dumps(final), tmp_path / "model.safetensors")
    assert_same(tc.load(tmp_path), final)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.warns(tc.CheckpointWarning, match="'step-00000010.tsckpt' was written later"):
        assert_same(tc.load(tmp_path), final)


def test_a_published_folder_stands_for_its_newest_version_with_its_files(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with tc.Publisher(tmp_path / "live", model_files=tmp_path) as publisher:
        for step in range(4):
            state = {name: state_at(step)[name] for name in ("frozen", "head")}
            publisher.publish(state)
            assert_same(tc.load(tmp_path / "live"), state)
    with tc.open(tmp_path / "live") as newest:
        assert FILES_KEY not in newest.metadata
    tc.convert(tmp_path / "live", tmp_path / "model", format="safetensors")
    assert (tmp_path / "model/config.json").read_text() == "{}"


def _save_on_ranks(rank, folder):
    import torch.distributed as dist

    saved(folder, process_group=dist.group.WORLD)


@pytest.mark.campaign
def test_the_steps_of_several_ranks(root):
    on_ranks(2, _save_on_ranks, run := f"{root}/run", start_method="spawn")
    with tc.open(run) as checkpoint:
        assert "step-00000010.tsckpt': 2 tensors, sharded" in repr(checkpoint)
    tc.save(state_at(50), f"{root}/delta.tsckpt", base=run)
    saved(run, [11])
    assert_same([tc.load(run), tc.load(f"{root}/delta.tsckpt")], [state_at(11), state_at(50)])
