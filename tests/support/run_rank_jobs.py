"""What the ranks of test_manager_ranks.py run."""

import contextlib
import errno
import gc
import io
import os
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, weights
from support.rank_jobs import Trainer, die_at_next_write, disk_full, gathered
from support.writers import children, forbid_the_thread, large_state
from tensorstore_ckpt.run import trimming as trimming_module
from tensorstore_ckpt.storage.local.writeback import FileOutput


def manager(folder, **options):
    warnings.simplefilter("error", tc.CheckpointWarning)
    return tc.CheckpointManager(folder, process_group=dist.group.WORLD, **options)


def train(rank, folder, seed, die_at=None, **options):
    """The step that it resumed from, and the whole state at step 8."""
    trainer = Trainer(seed)
    with manager(folder, every=2, keep_last=2, **options) as run:
        first = run.latest_step
        if first is not None:
            trainer.adopt(run.load(into=trainer.with_rng()))
        for step in range((first or 0) + 1, 9):
            trainer.train(1)
            if (step, rank) == (die_at, 1):
                die_at_next_write()
            run.record(step, {"step": step})
            if run.should_save(step):
                run.save(step, trainer.with_rng())
    assert run.steps == [6, 8]
    return first, gathered(trainer.state())


def train_whole_and_then_killed(rank, folder):
    unbroken = train(rank, folder / "unbroken", 0)[1]
    with pytest.raises(tc.CheckpointError, match="Lost contact"):
        train(rank, folder / "killed", 0, die_at=6)
    return unbroken


def restart(rank, folder):
    return train(rank, folder / "killed", 1, background=True)


def follow(rank, folder):
    run = manager(folder, readonly=True)
    return run.steps, gathered(run.load(into=Trainer(1).state()))


def whole_at(step):
    """Mostly frozen, so that a delta pays."""
    frozen, head = map(torch.from_numpy, (weights(40_000), weights(200, seed=step + 1)))
    return {"frozen": frozen, "head": head, "step": step}


def sharded_at(step):
    mesh, state = init_device_mesh("cpu", (dist.get_world_size(),)), whole_at(step)
    return state | {
        name: distribute_tensor(state[name], mesh, [Shard(0)], src_data_rank=None) for name in state if name != "step"
    }


def assert_loads(run, step, expected=None):
    assert_same(gathered(run.load(step, into=sharded_at(99))), whole_at(step if expected is None else expected))


@contextlib.contextmanager
def only_on(rank):
    """The other ranks wait before and after."""
    dist.barrier()
    yield dist.get_rank() == rank
    dist.barrier()


def damage_own_piece(run, step, rank, tensor, unnoticed=False):
    with only_on(rank) as mine:
        if mine:
            (piece,) = run.path(step).glob(f"piece-*-{rank:05d}.tsckpt")
            with tc.open(piece, base={}) as opened:
                (name,) = [name for name in opened if name.startswith(tensor)]
            status = piece.stat()
            damage_chunk(piece, name)
            if unnoticed:
                os.utime(piece, ns=(status.st_atime_ns, status.st_mtime_ns))


def trimming(rank, folder, **options):
    """Each rank has a key of its own, and "alias" is the name under which the pieces hold the frozen weights."""

    def state(step):
        model = sharded_at(step)
        return {"alias": model["frozen"], "model": model, f"stage{rank}": torch.full((3,), step)}

    keep = {"keep_last": 1, "keep_every": 1, "delta": True}
    with manager(folder, trim_older_to="stage9", **keep) as run, pytest.raises(tc.UsageError, match="no 'stage9'"):
        run.save(1, state(1))
    with manager(folder, trim_older_to=["model", "stage1"], **keep, **options) as run:
        for step in (1, 2, 3):
            run.save(step, state(step))
    with manager(folder, **keep | {"delta": False}, **options) as run:
        run.save(4, state(4))
        with pytest.raises(tc.UsageError, match="only its 'model' and 'stage1' is left"):
            run.rewind(2)
        for step in (1, 2, 3):
            assert_same(gathered(run.load(step, into=sharded_at(99), prefix="model")), whole_at(step))
            assert list(run.load(step)) == ["model", "stage1"]
        assert [record.base for record in run.history if record.trimmed_to] == [None, 1, 1]


def end_of_trimming(rank, folder):
    """The first rank trims alone, but all wait for it when they close, and all get its warnings in the same call."""
    trim_step = trimming_module.trim_step

    def slow(*arguments):
        time.sleep(0.2)
        return trim_step(*arguments)

    with manager(folder, keep_last=1, keep_every=1) as run:
        run.save(1, {"net": sharded_at(1)})
    run = manager(folder, trim_older_to="model")
    run.save(2, {"model": sharded_at(2), "other": 2})
    run._ranks._queue.wait()
    run.record(2, {"loss": 1})
    with pytest.warns(tc.CheckpointWarning, match="Step 1 was not trimmed"):
        run.wait()
    with mock.patch.object(trimming_module, "trim_step", slow), run:
        run.save(3, {"model": sharded_at(3), "other": 3})
    assert_same(tc.load(run.path(2)), {"model": whole_at(2)})


def retention_and_deltas(rank, folder, **options):
    options |= {"delta": True, "keep_last": 1, "keep_best": tc.Best("loss")}
    with manager(folder, **options) as run:
        reports = [run.save(step, sharded_at(step), {"loss": abs(step - 2) + 9 * rank * -step}) for step in range(1, 5)]
        assert (run.steps, run.best_step, reports[-1].same_bytes) == ([1, 2, 4], 2, 160_000)
        run.record(4, {"loss": -1})
        assert run.best_step == 4
        run.rewind(2)
        run.save(2, sharded_at(7))
        assert_loads(run, None, 7)
        assert_same(run.load(1), whole_at(1))
    with manager(folder, background=True, **options) as run:
        state = sharded_at(5)
        assert run.save(5, state, {"loss": -5}) is None
        state["head"].to_local().zero_()
    assert_loads(run, 5)
    assert [(record.step, record.base) for record in run.history] == [(1, None), (2, 1), (5, 1)]
    return run.steps


def damage(rank, folder):
    with manager(folder, keep_last=None) as run:
        for step in range(1, 5):
            run.save(step, sharded_at(step))
    damage_own_piece(run, 4, 1, "head")
    with pytest.warns(tc.CheckpointWarning, match="Step 4 does not load, and is skipped"):
        assert_loads(run, None, 3)
    with pytest.warns(tc.CheckpointWarning, match="Step 4 .* set aside"):
        run = tc.CheckpointManager(folder, process_group=dist.group.WORLD, delta=True)
    with run:
        assert run.latest_step == 3
        damage_own_piece(run, 3, 1, "head")
        with pytest.warns(tc.CheckpointWarning, match="Step 3 .* set aside"):
            assert_loads(run, None, 2)
        run.save(3, sharded_at(3))
        damage_own_piece(run, 2, 1, "frozen")
        with pytest.warns(tc.CheckpointWarning, match="Step 4 is saved in full"):
            run.save(4, sharded_at(4))
        assert_loads(run, 4)
        with pytest.raises(tc.UsageError, match="does not fit"):
            run.load(into={"head": torch.zeros(3)} if rank else {})
        assert run.steps == [1, 2, 3, 4]

    # A rank that sees another folder is no reason to give up a step.
    with pytest.raises(tc.CheckpointError, match="Rank 1 could not read .* though the first rank can"):
        manager(folder / "unmounted" if rank else folder)
    with manager(folder, delta=True, background=True) as run:
        assert run.latest_step == 4
        run.save(5, sharded_at(5))
        run.wait()
        damage_own_piece(run, 4, 1, "head", unnoticed=True)  # Only the thread that writes the piece meets it.
        run.save(6, sharded_at(6))
        with pytest.warns(tc.CheckpointWarning, match="Step 6 is saved in full.*Rank 1 failed"):
            run.wait()
        assert_loads(run, 6)


def agreement(rank, folder):
    with manager(folder / "timed", every="1 hour", handle_sigterm=True, background=True) as run:
        assert not run.should_save(1)
        run._schedule._time -= 3600 * rank
        assert run.should_save(2)
        run.save(2, sharded_at(2))
        assert not run.should_save(3)
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        assert run.should_save(4)
        assert run.save(4, sharded_at(4)).tensors == 2
        assert (run.should_stop, run.steps) == (True, [2, 4])

    release = threading.Event()
    with manager(folder / "slow", background=True, progress=lambda *_: rank == 0 or release.wait(60)) as run:
        run.save(1, sharded_at(1))
        run.record(1, {"loss": 1})
        assert (run.should_save(2), run.steps) == (True, [])
        release.set()
        while not run.steps:
            run.should_save(2)
        assert run.history[0].metrics == {"loss": 1}


def failures(rank, folder):
    with pytest.raises(tc.UsageError, match="Rank 0 calls CheckpointManager with .*every 1 steps.*every 2 steps"):
        manager(folder, every=rank + 1)
    for background in (False, True):
        with manager(folder, background=background) as run:
            run.save(1, sharded_at(1))
            run.wait()
            with pytest.raises(tc.StorageError, match="has a writer"):
                manager(folder)
            for message, call in {
                "Rank 0 calls save with 2, but rank 1 calls save with 3": lambda: run.save(2 + rank, {}),
                "Rank 0 is in wait, but rank 1 is in record": lambda: run.record(2, {}) if rank else run.wait(),
                "one real number": lambda: run.save(2, {}, {"loss": "high" if rank else 1}),
                "nothing is ever pickled": lambda: run.save(2, {"code": print if rank else None}),
                "has reached step 1": lambda: run.save(0, {}),
                "has no step 7": lambda: run.load(7),
                "no option 'dtype'": lambda: run.load(into={}, dtype="fp16"),
            }.items():
                with pytest.raises(tc.CheckpointError, match=message):
                    call()
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(FileOutput, "_write_some", disk_full)
                with pytest.raises(tc.StorageError, match="No space left"):
                    run.save(2, sharded_at(2)), run.wait()
            assert (run.steps, run.path(2).exists()) == ([1], False)
            assert_loads(run, None, 1)

    # An error on one rank must not make it wait for the others, which may be anywhere.
    printed = io.StringIO()
    with contextlib.redirect_stderr(printed), contextlib.suppress(ZeroDivisionError):
        run = manager(folder, background=True)
        run.save(2, sharded_at(2))
        if rank == 1:
            dist.barrier()
        with run:
            raise ZeroDivisionError
    if rank == 0:
        dist.barrier()
    assert "NOT committed" in printed.getvalue()
    with only_on(0):
        assert len(os.listdir(run.path(2))) == 2
    with manager(folder) as run:
        assert (run.steps, run.path(2).exists()) == ([1], False)


def outage(rank, folder):
    with manager(folder) as run:
        run.save(1, whole_at(1))
        with mock.patch("os.listdir", side_effect=OSError(errno.EIO, "Input/output error")):
            for step in (2, 3):
                with pytest.raises(tc.StorageError):
                    run.save(step, whole_at(step))
        run.save(4, whole_at(4))
        assert run.steps == [1, 4]


def all_checks(rank, folder):
    """In one job, since a group is slow to start."""
    for check in (damage, agreement, failures, outage, trimming, end_of_trimming):
        check(rank, folder / check.__name__)
    trimming(rank, folder / "trimming in the background", background=True)
    return retention_and_deltas(rank, folder / "run")


def in_a_bucket(rank, url, storage_options):
    steps = retention_and_deltas(rank, url, storage_options=storage_options)
    with manager(url, storage_options=storage_options, background=True) as run:
        run.save(6, sharded_at(6))
        with only_on(1) as mine:
            if mine:
                tc.CheckpointManager(url, storage_options=storage_options).close()
        with pytest.raises(tc.StorageError, match="Another writer has taken over"):
            run.wait()
    return steps


def through_writers(rank, folder):
    """Each rank's half is large enough for a writer process."""
    forbid_the_thread()
    earlier, mesh, doomed = children(), init_device_mesh("cpu", (2,)), []
    frozen = torch.from_numpy(large_state()["frozen"]).repeat(2, 1)

    def state(step):
        return sharded_at(step) | {"frozen": distribute_tensor(frozen.clone(), mesh, [Shard(0)], src_data_rank=None)}

    def progress(done, total):
        if doomed:
            os.kill(doomed.pop(), signal.SIGKILL)

    with manager(folder, background=True, delta=True, progress=progress) as run:
        for step in (1, 2):
            run.save(step, live := state(step))
            live["frozen"].to_local().zero_()
        run.wait()
        (writer,) = children() - earlier
        doomed += [writer] * rank
        run.save(3, state(3))
        with pytest.raises(tc.CheckpointError, match="killed by signal 9"):
            run.wait()
        run.save(4, state(4))
        run.wait()
        assert rank == 1 or children() - earlier == {writer}
    gc.collect()  # The error refers to the snapshot.
    assert children() == earlier
    for step in run.steps:
        assert_same(run.load(step), whole_at(step) | {"frozen": frozen})
    return [(record.step, record.base) for record in run.history]
