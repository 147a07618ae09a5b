"""Any sequence of saves, crashes, restarts, rewinds, moves and collections leaves every kept step loadable."""

import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tensorstore_ckpt as tc
from support import assert_same, weights
from support.runs import state_at
from tensorstore_ckpt.cli.main import main

OPTIONS = st.fixed_dictionaries(
    {
        "keep_last": st.integers(1, 3),
        "keep_every": st.sampled_from([None, 4]),
        "keep_best": st.sampled_from([None, tc.Best("loss", "min"), tc.Best("loss", "max", 2)]),
        "delta": st.sampled_from([True, True, False]),
        "background": st.booleans(),
    }
)
# The change to the disk just before which the process dies, if it does.
CRASHES = st.none() | st.integers(0, 6)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folders = (self.root / str(number) for number in range(10_000))
        self.folder, self.run = next(self.folders), None
        # For each step, the states that its file may hold. After a crash in an overwrite there are two.
        self.states = {}
        self.attempts = self.era = 0

    def teardown(self):
        if self.run:
            self.run.close()
        shutil.rmtree(self.root)

    def reopen(self):
        if self.run:
            self.run.close()
        self.run = tc.CheckpointManager(self.folder, **self.options)

    @contextlib.contextmanager
    def crashing(self, moment):
        """Go on with the folder as it was at that moment, which is what a kill would have left."""
        image, changes = next(self.folders), iter(range(10_000))

        def before(call):
            def changing(*arguments):
                if next(changes) == moment:
                    shutil.copytree(self.folder, image)
                return call(*arguments)

            return changing

        names = ("write", "writev", "fsync", "replace", "unlink")
        with mock.patch.multiple(os, **{name: before(getattr(os, name)) for name in names}):
            yield
        if image.exists():
            self.folder = image
            self.reopen()

    @initialize(options=OPTIONS)
    def start(self, options):
        self.options = options
        self.reopen()
        self.save([(1, 1.0, False)], None)

    @rule(options=OPTIONS)
    def restart(self, options):
        before, self.options = self.run.steps, options
        self.reopen()
        assert self.run.steps == before

    @rule(
        saves=st.lists(
            st.tuples(st.integers(0, 3), st.floats(), st.sampled_from([False] * 4 + [True])), min_size=1, max_size=3
        ),
        crash=CRASHES,
    )
    def save(self, saves, crash):
        for number, (stride, loss, thaw) in enumerate(saves, 1):
            before = self.run.steps
            step, self.attempts, self.era = max(before, default=0) + stride, self.attempts + 1, self.era + thaw
            state = state_at(step, self.attempts) | {"frozen": weights(5000, seed=self.era), "fixed": weights(100)}
            self.states[step] = [*(self.states[step] if step in before else []), state]
            with self.crashing(crash if number == len(saves) else None):
                self.run.save(step, state, {"loss": loss})
                self.run.wait()
                assert_same(self.run.load(), state)
                self.check_exactly_the_wanted_are_kept({*before, step})
            assert self.run.latest_step in (step, *before[-1:])

    def check_exactly_the_wanted_are_kept(self, candidates):
        records = {record.step: record for record in self.run.history}
        wanted = set(sorted(candidates)[-self.options["keep_last"] :])
        wanted |= {step for step in candidates if self.options["keep_every"] and step % 4 == 0}
        if best := self.options["keep_best"]:
            losses = {step: records[step].metrics["loss"] for step in sorted(candidates)}
            numbers = [step for step, loss in losses.items() if loss == loss]
            wanted |= set(sorted(numbers, key=losses.get, reverse=best.mode == "max")[: best.count])
        wanted |= {records[step].base for step in wanted} - {None}
        assert set(self.run.steps) == wanted

    @rule(data=st.data(), loss=st.floats())
    def record(self, data, loss):
        self.run.record(data.draw(st.sampled_from(self.run.steps)), {"loss": loss})

    @precondition(lambda self: len(self.run.steps) > 1)
    @rule(place=st.integers(0, 8), crash=CRASHES)
    def rewind(self, place, crash):
        before = self.run.steps
        step = before[place % len(before)]
        with self.crashing(crash):
            self.run.rewind(step)
            assert self.run.latest_step == self.run.history[-1].step == step
        after = self.run.steps
        assert after == before[: len(after)]
        assert step in after

    @rule(lose_history=st.booleans())
    def move(self, lose_history):
        before = self.run.steps
        self.run.close()
        self.folder = self.folder.rename(next(self.folders))
        if lose_history:
            (self.folder / "step.history.jsonl").unlink()
        self.reopen()
        assert self.run.steps == before

    @rule(keep_last=st.integers(1, 2), crash=CRASHES)
    def collect_garbage(self, keep_last, crash):
        before = self.run.steps
        self.run.close()
        with self.crashing(crash), contextlib.redirect_stdout(io.StringIO()), pytest.raises(SystemExit, match="0"):
            main(["gc", str(self.folder), "--keep-last", str(keep_last)])
        self.reopen()
        assert self.run.steps[-keep_last:] == before[-keep_last:]

    @invariant()
    def every_file_is_a_step_that_loads(self):
        steps = self.run.steps
        names = {self.run.path(step).name for step in steps}
        assert {file.name for file in self.folder.iterdir()} == {".tsckpt.lock", "step.history.jsonl", *names}
        assert tc.CheckpointManager(self.folder, readonly=True).steps == steps
        for step in steps:
            found = self.run.load(step)
            self.states[step] = [state for state in self.states[step] if (state["head"] == found["head"]).all()]
            assert_same([found], self.states[step])


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=20)


@pytest.mark.parametrize("moment", range(14))
@pytest.mark.parametrize(
    "operation",
    [
        lambda machine, moment: machine.rewind(0, moment),
        lambda machine, moment: machine.collect_garbage(1, moment),
        lambda machine, moment: machine.save([(1, 0.0, False)], moment),
    ],
    ids=["rewind", "gc", "save"],
)
def test_a_crash_at_each_moment_of_deleting_a_delta_and_its_base(operation, moment):
    machine = Machine()
    try:
        machine.start({"keep_last": 7, "keep_every": None, "keep_best": None, "delta": True, "background": False})
        machine.save([(1, 0.0, thaw) for thaw in (False, True, False, False, True, False)], None)
        assert [record.base for record in machine.run.history] == [None, 1, 1, None, 4, 4, None]
        machine.restart(machine.options | {"keep_last": 1})
        operation(machine, moment)
        machine.every_file_is_a_step_that_loads()
    finally:
        machine.teardown()
