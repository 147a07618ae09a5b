"""The checkpoint manager when nothing goes wrong: keeping, history, deltas and followers."""

import cProfile
import math
import pstats
import shutil

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, run_python, weights
from support.runs import assert_all_load, save_steps, state_at, visible_files

both_modes = pytest.mark.parametrize("background", [False, True])


@both_modes
def test_it_keeps_the_last_the_best_and_every_nth(tmp_path, background):
    best = tc.Best("loss", "min")
    with tc.CheckpointManager(tmp_path, keep_last=2, keep_every=5, keep_best=best, background=background) as run:
        assert (run.steps, run.latest_step, run.best_step) == ([], None, None)
        for step in range(1, 13):
            run.save(step, state_at(step), {"loss": math.nan if step == 1 else abs(step - 3)})
        assert_all_load(run, [3, 5, 10, 11, 12])
        assert (run.latest_step, run.best_step) == (12, 3)
        assert_same(run.load(), state_at(12))
        assert_same(tc.load(run.path(3)), state_at(3))
    assert visible_files(tmp_path) == [*(run.path(step).name for step in run.steps), "step.history.jsonl"]


def test_order_is_by_number(tmp_path):
    with tc.CheckpointManager(tmp_path, keep_last=2, prefix="gpt-2") as run:
        save_steps(run, [0, 99_999_999, 100_000_000])
    assert_all_load(tc.CheckpointManager(tmp_path, readonly=True, prefix="gpt-2"), [99_999_999, 100_000_000])


@both_modes
def test_the_history_outlives_steps_and_the_process(tmp_path, background):
    options = {"keep_last": 1, "every": 10, "metadata": {"model": "tiny"}, "background": background}
    with tc.CheckpointManager(tmp_path, **options) as run:
        run.record(5, {"loss": np.float32(2.5)})
        notes = {"version": [1]}
        run.save(10, state_at(10), {"loss": 2, "lr": 0.1}, epoch=1, metadata=notes)
        notes["version"].append(2)
        run.record(10, {"loss": 1.5, "norm": math.inf})
        run.save(20, state_at(20))
    with tc.CheckpointManager(tmp_path, **options) as run:
        recorded, deleted, kept = run.history
        totals = run.statistics
    assert (recorded.step, recorded.metrics, recorded.id) == (5, {"loss": 2.5}, None)
    assert (deleted.epoch, deleted.metrics, deleted.kept) == (1, {"loss": 1.5, "lr": 0.1, "norm": math.inf}, ())
    assert deleted.metadata == {"model": "tiny", "version": [1]}
    with tc.open(run.path(20)) as checkpoint:
        assert (kept.id, kept.kept, checkpoint.metadata["model"]) == (checkpoint.id, ("last 1",), "tiny")
    assert (totals.saves, totals.steps, totals.last_step, totals.next_step) == (2, 1, 20, 30)
    assert (totals.stored_bytes, totals.raw_bytes) == (run.path(20).stat().st_size, 80_800)
    assert (totals.ratio, totals.last_time) == (totals.stored_bytes / 80_800, kept.time)
    assert 0 < totals.stalled_seconds <= totals.seconds
    assert (totals.stalled_seconds < totals.seconds) == background


@pytest.mark.parametrize("resume", [lambda run: run.load(), lambda run: run.record(11, {"other": 0})])
def test_a_resume_drops_the_history_after_its_step(tmp_path, resume):
    with tc.CheckpointManager(tmp_path) as run:
        save_steps(run, [10])
        run.record(12, {"loss": 1})
        run.load()  # In the midst of training, this is no resume.
    with tc.CheckpointManager(tmp_path) as run:
        assert [record.step for record in run.history] == [10, 12]
        resume(run)
    assert 12 not in [record.step for record in tc.CheckpointManager(tmp_path, readonly=True).history]


def test_a_moved_run_without_its_history_still_knows_its_best_step(tmp_path):
    options = {"keep_last": 1, "keep_best": tc.Best("accuracy", "max"), "delta": True}
    with tc.CheckpointManager(tmp_path / "old", **options) as run:
        for step, accuracy in enumerate([0.1, 0.9, 0.5, 0.6]):
            run.save(step, state_at(step), epoch=7)
            run.record(step, {"accuracy": accuracy})
    (tmp_path / "old/step.history.jsonl").unlink()
    shutil.move(tmp_path / "old", tmp_path / "new")
    with tc.CheckpointManager(tmp_path / "new", **options) as run:
        assert [(record.step, record.epoch, record.base) for record in run.history] == [
            (0, 7, None),
            (1, 7, 0),
            (3, 7, 0),
        ]
        save_steps(run, [4])
        assert run.best_step == 1
        assert_all_load(run, [0, 1, 4])


def test_a_torn_or_damaged_line_of_the_history_is_skipped(tmp_path):
    with tc.CheckpointManager(tmp_path) as run:
        for step in range(3):
            run.record(step, {"loss": 0.125})
    file = tmp_path / "step.history.jsonl"
    file.write_bytes(file.read_bytes().replace(b"0.125", b"0.725", 1)[:-9])
    with tc.CheckpointManager(tmp_path) as run:
        run.record(3, {"loss": 0.5})
    assert [(record.step, record.metrics["loss"]) for record in run.history] == [(1, 0.125), (3, 0.5)]


@pytest.mark.parametrize("delta", [False, True])
def test_going_back_needs_a_rewind(tmp_path, delta):
    with tc.CheckpointManager(tmp_path, delta=delta) as run:
        for step in (1, 1, 2, 3, 3):  # The latest step may be saved again.
            run.save(step, state_at(step))
        with pytest.raises(tc.UsageError, match="reached step 3.*rewind"):
            run.save(2, state_at(2))
        with pytest.raises(tc.NotFoundError, match=r"no step 0.*\[1, 2, 3\]"):
            run.rewind(0)
        assert_all_load(run, [1, 2, 3])
        run.rewind(1)
        run.save(2, state_at(2, attempt=1))
        assert [record.step for record in run.history] == run.steps == [1, 2]
        assert_same(run.load(), state_at(2, attempt=1))


def test_ten_steps_of_a_mostly_frozen_model_take_little_more_than_one(tmp_path):
    frozen = weights((1000, 1000))
    with tc.CheckpointManager(tmp_path, keep_last=10, delta=True) as run:
        for step in range(45):
            run.save(step, {"frozen": frozen, "head": weights((10, 1000), seed=step)})
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1.2 * run.path(0).stat().st_size
        assert run.steps == [0, *range(35, 45)]
        assert_same(run.load(35), {"frozen": frozen, "head": weights((10, 1000), seed=35)})


def test_deltas_start_afresh_when_they_stop_paying(tmp_path):
    with tc.CheckpointManager(tmp_path, keep_last=2, delta=True) as run:
        for step in range(6):
            run.save(step, state_at(step) | {"frozen": weights(20_000, seed=step >= 2), "fixed": weights(500)})
        assert [record.base for record in run.history] == [None, 0, 0, None, 3, 3]
        assert run.steps == [3, 4, 5]


def test_deltas_that_never_pay_are_seldom_tried(tmp_path):
    with tc.CheckpointManager(tmp_path, delta=True) as run:
        for step in range(12):
            run.save(step, {"moments": weights(20_000, seed=step), "fixed": weights(500)})
        assert [record.step for record in run.history if record.base is not None] == [1, 10]


def test_a_base_outside_the_run(tmp_path):
    tc.save(state_at(0), tmp_path / "pretrained.tsckpt")
    with tc.CheckpointManager(tmp_path / "run", keep_last=1, base=tmp_path / "pretrained.tsckpt") as run:
        save_steps(run, [1, 2])
        assert run.statistics.ratio < 0.1
    shutil.move(tmp_path / "pretrained.tsckpt", tmp_path / "moved.tsckpt")
    with pytest.raises(tc.NotFoundError, match="base="):
        tc.CheckpointManager(tmp_path / "run")
    with tc.CheckpointManager(tmp_path / "run", base=tmp_path / "moved.tsckpt") as run:
        assert_all_load(run, [2])


def test_the_options_of_save_reach_the_files(tmp_path):
    rules = iter([tc.Rule("frozen", codec="none")])
    with tc.CheckpointManager(tmp_path, rules=rules, chunk_size=4000, background=True) as run:
        save_steps(run, [0, 1])
    with tc.open(run.path(1)) as checkpoint:
        assert checkpoint["frozen"].chunks == (1000,)
        assert_same(checkpoint["frozen"].mmap(), state_at(1)["frozen"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_last": 0}, "keep_last must be"),
        ({"keep_best": "loss"}, r"Best\("),
        ({"codex": "none"}, "Did you mean 'codec'"),
        ({"codec": "zip"}, "Unknown codec"),
        ({"container": "directory"}, "one file"),
        ({"prefix": "../up"}, "prefix must be"),
        ({"delta": True, "base": "other"}, "either delta=True"),
        ({"metadata": {"tensorstore_ckpt.step": 1}}, "reserved key"),
    ],
)
def test_bad_options_are_refused_before_the_folder_is_made(tmp_path, options, message):
    with pytest.raises(tc.UsageError, match=message):
        tc.CheckpointManager(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@both_modes
def test_bad_arguments_are_refused_at_once(tmp_path, background):
    with tc.CheckpointManager(tmp_path, background=background) as run:
        for arguments in [(-1, {}), (1.5, {}), ({}, 1), (1, {}, {"loss": "low"}), (1, {}, {"loss": np.ones(2)})]:
            with pytest.raises(tc.UsageError):
                run.save(*arguments)
        with pytest.raises(tc.UnsupportedError, match=r"state\['f'\]"):
            run.save(1, {"f": print})
        with pytest.raises(tc.NotFoundError, match="check latest_step"):
            run.load()
        assert run.history == []
    with pytest.raises(tc.UsageError, match="is closed"):
        run.save(1, {})


def test_a_misspelt_metric_is_pointed_out(tmp_path):
    with tc.CheckpointManager(tmp_path, keep_last=1, keep_best=tc.Best("val_loss")) as run:
        run.save(1, {}, {"loss": 1})
        with pytest.warns(tc.CheckpointWarning, match=r"'val_loss'.*\['loss'\]") as caught:
            run.save(2, {}, {"loss": 2})
    assert caught[0].filename == __file__


def test_files_that_are_not_ours_are_never_touched(tmp_path):
    tc.save({"mine": 1}, tmp_path / "step-00000002.tsckpt")
    for name in ("step-00000009.tsckpt", "step-1.tsckpt", "notes.txt", f".notes.txt.{'0' * 32}.tmp"):
        (tmp_path / name).write_text("my own words")
    (tmp_path / "step-00000004.tsckpt").mkdir()
    before = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
    with tc.CheckpointManager(tmp_path, keep_last=1) as run:
        save_steps(run, [1])
        with pytest.raises(tc.UsageError, match="no step of this run"):
            save_steps(run, [2])
        shutil.copy(run.path(1), run.path(7))
        save_steps(run, [3, 10])
    with tc.CheckpointManager(tmp_path, keep_last=1) as run:
        save_steps(run, [11])
        assert run.steps == [11]
    assert run.path(7).exists()
    assert {file: file.stat().st_mtime_ns for file in before} == before


def test_a_step_that_the_user_overwrote_is_not_deleted(tmp_path):
    with tc.CheckpointManager(tmp_path, keep_last=1) as run:
        save_steps(run, [1])
        tc.save({"mine": 1}, run.path(1))
        save_steps(run, [2])
        assert (run.steps, tc.load(run.path(1))) == ([2], {"mine": 1})
    with pytest.raises(tc.UsageError, match="is a step of this run"):
        tc.CheckpointManager(tmp_path, base=run.path(2))


def test_a_follower_sees_what_the_writer_does_and_writes_nothing(tmp_path):
    follower = tc.CheckpointManager(tmp_path / "run", readonly=True)
    assert follower.steps == []
    assert not (tmp_path / "run").exists()
    with tc.CheckpointManager(tmp_path / "run", keep_last=2, keep_best=tc.Best("loss")) as run:
        for step in range(4):
            run.save(step, state_at(step), {"loss": step})
            assert (follower.steps, follower.best_step, follower.history) == (run.steps, 0, run.history)
        run.rewind(2)
        assert follower.history == run.history
    for write in (lambda: follower.save(9, {}), lambda: follower.record(9, {}), lambda: follower.rewind(0)):
        with pytest.raises(tc.UsageError, match="is readonly"):
            write()


def test_a_follower_always_loads_while_another_process_deletes(tmp_path):
    script = """
        import multiprocessing, sys, warnings
        import numpy as np, tensorstore_ckpt as tc
        warnings.simplefilter("error")

        def write(steps):
            with tc.CheckpointManager(sys.argv[1], keep_last=1, delta=True) as run:
                for step in steps:
                    frozen = np.random.default_rng(step // 3).random(5000)
                    run.save(step, {"frozen": frozen, "head": np.full(100, step), "step": step})

        write([0])
        writer = multiprocessing.get_context("fork").Process(target=write, args=(range(1, 150),))
        writer.start()
        follower, seen = tc.CheckpointManager(sys.argv[1], readonly=True), [0]
        while seen[-1] < 149 and writer.exitcode in (None, 0):
            state = follower.load()
            assert state["head"][0] == state["step"] >= seen[-1]
            seen.append(state["step"])
        print(seen[-1])
    """
    assert run_python(script, tmp_path) == "149\n"


def test_a_save_makes_no_more_calls_late_in_a_run(tmp_path):
    def calls(step):
        with cProfile.Profile() as profile:
            run.save(step, {}, {"loss": 1 / step})
        return pstats.Stats(profile).total_calls

    with tc.CheckpointManager(tmp_path, keep_every=2, keep_best=tc.Best("loss")) as run:
        counts = [calls(step) for step in range(1, 201)]
    assert counts[199] <= counts[19] * 1.02


def test_importing_the_package_imports_no_framework():
    script = "import sys, tensorstore_ckpt; print({'torch', 'jax', 'lightning', 'matplotlib'} & set(sys.modules))"
    assert run_python(script) == "set()\n"


def test_a_runs_folder_is_no_base_of_a_run(tmp_path):
    with tc.CheckpointManager(tmp_path / "first") as run:
        run.save(1, {"w": np.ones(3)})
    for folder in ("first", "second"):
        with pytest.raises(tc.UsageError, match="run's folder"):
            tc.CheckpointManager(tmp_path / folder, base=tmp_path / "first")
