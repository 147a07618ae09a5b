"""What to keep and when to save, with no files."""

import cProfile
import math
import pstats
import random
import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from tensorstore_ckpt.run.folder import RunFolder
from tensorstore_ckpt.run.retention import Candidate, Policy, survivors
from tensorstore_ckpt.run.schedule import Schedule
from tensorstore_ckpt.run.step_files import StepFile


def test_each_survivor_has_its_reasons():
    losses = {1: 0.9, 2: 0.1, 3: math.nan, 10: 0.5, 11: 0.4, 99: 0.3, 100: 0.8, 101: 0.7}
    steps = {step: Candidate({"loss": loss}, {101: 11, 11: 1}.get(step)) for step, loss in losses.items()}
    assert survivors(steps, Policy(2, 10, tc.Best("loss"))) == {
        1: ["base of 11"],
        2: ["best loss"],
        10: ["every 10"],
        11: ["base of 101"],
        100: ["last 2", "every 10"],
        101: ["last 2"],
    }


@given(st.data(), st.sampled_from(["min", "max"]), st.integers(1, 3), st.integers(1, 3))
def test_survivors_are_the_wanted_steps_and_their_bases(data, mode, count, last):
    numbers = data.draw(st.lists(st.integers(0, 200), unique=True, max_size=12))
    steps = {
        step: Candidate(
            data.draw(st.dictionaries(st.just("score"), st.floats())),
            data.draw(st.sampled_from([None, *(earlier for earlier in numbers if earlier < step)])),
        )
        for step in numbers
    }
    scored = [step for step in sorted(steps) if not math.isnan(steps[step].metrics.get("score", math.nan))]
    best = sorted(scored, key=lambda step: steps[step].metrics["score"], reverse=mode == "max")[:count]
    wanted = {*sorted(steps)[-last:], *best, *(step for step in steps if step % 7 == 0)}
    while bases := {steps[step].base for step in wanted} - wanted - {None}:
        wanted |= bases
    assert list(survivors(steps, Policy(last, 7, tc.Best("score", mode, count)))) == sorted(wanted)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its steps and its history are only in memory."""
    monkeypatch.setattr("tensorstore_ckpt.run.history.History._write", lambda *arguments: None)
    monkeypatch.setattr(RunFolder, "_still_ours", lambda *arguments: None)
    return RunFolder(str(tmp_path), "step")


def _add(folder, policy, step, loss, base=None):
    folder.add(StepFile({"step": step, "time": 0.0, "metrics": {"loss": loss}, "base": base}, policy, {}), {})


@pytest.mark.parametrize("seed", range(60))
def test_the_surplus_is_what_a_look_at_every_step_gives(folder, seed):
    rng, step = random.Random(seed), 0
    best = rng.choice([None, tc.Best("loss"), tc.Best("loss", "max", 3)])
    policy = Policy(rng.choice([None, 1, 2, 5, 20]), rng.choice([None, 4, 11]), best)
    for _ in range(80):
        step += rng.choice([0, 1, 1, 1, 1, 1, 2, 3])
        bases = [earlier for earlier in folder.files if earlier < step]
        _add(folder, policy, step, rng.choice([math.nan, *range(20)]), rng.choice([None, *bases[-3:], *bases[:1]]))
        if rng.random() < 0.1:
            folder.record({"step": rng.choice(list(folder.files)), "time": 0.0, "metrics": {"loss": rng.randrange(20)}})
        surplus = folder.surplus(policy)
        assert surplus == sorted(folder.files.keys() - folder.reasons(policy).keys())
        folder.delete(surplus)


def test_the_last_steps_take_no_call_each(folder):
    policy, counts = Policy(500, 7, tc.Best("loss")), []
    for step in range(500):
        _add(folder, policy, step, -step)
        if step in (10, 499):
            with cProfile.Profile() as profile:
                folder.best_metrics(policy.keep_best)
                folder.surplus(policy)
            counts.append(pstats.Stats(profile).total_calls)
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("every", [3, "3 steps"])
def test_every_so_many_steps(every):
    schedule = Schedule(every)
    schedule.restart(3, None)
    assert [step for step in range(3, 11) if schedule.is_due(step, None)] == [6, 9]
    assert schedule.upcoming() == (6, None, None)


def test_every_so_many_epochs(tmp_path):
    with tc.CheckpointManager(tmp_path, every="2 epochs") as run:
        for step in range(15):
            if run.should_save(step, epoch=step // 3):
                run.save(step, {})
        assert [(record.step, record.epoch) for record in run.history] == [(0, 0), (6, 2), (12, 4)]
        with pytest.raises(tc.UsageError, match="epoch="):
            run.should_save(15)
    with tc.CheckpointManager(tmp_path, every="2 epochs") as run:
        assert not run.should_save(13, epoch=4)
        assert run.statistics.next_epoch == 6


@pytest.mark.parametrize("every", ["90 s", "90seconds", "1.5 min", "1.5 minutes", "0.025 hours", timedelta(seconds=90)])
def test_every_so_much_time(every, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    schedule = Schedule(every)
    now[0] += 89
    assert not schedule.is_due(1, None)
    now[0] += 1
    assert schedule.is_due(2, None)
    schedule.restart(2, None)
    assert not schedule.is_due(3, None)


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "soon", "5", "5 ms", "0 epochs", "1.5 steps", timedelta()])
def test_a_bad_interval(every):
    with pytest.raises(tc.UsageError, match="every must be"):
        Schedule(every)


@pytest.mark.parametrize("arguments", [(3,), ("loss", "lowest"), ("loss", "min", 0)])
def test_a_bad_best(arguments):
    with pytest.raises(tc.UsageError, match="must be"):
        tc.Best(*arguments)
