"""Real processes of `jax.distributed` save, load, die and resume."""

import os
import signal

import jax
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import ROOT, assert_same, jax_jobs
from support.jax_processes import on_processes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    return folder, on_processes([2, 2], jax_jobs.save_every_kind, folder)


def test_each_process_writes_its_shards_and_replicas_are_written_once(saved):
    step, values = tc.CheckpointManager(saved[0] / "run", readonly=True).path(1), jax_jobs.values()
    assert_same(tc.load(step, "numpy"), values)
    sizes = [piece.stat().st_size for piece in step.glob("piece-*")]
    assert len(sizes) == 2
    assert min(sizes) > values["rows"].nbytes / 2
    assert sum(sizes) < 1.05 * sum(array.nbytes for array in values.values())
    assert tc.verify(step).ok


def test_a_process_reads_only_what_its_devices_hold(saved):
    assert all(0.5 <= read / jax_jobs.values()["rows"].nbytes < 0.55 for read in saved[1])


def test_sharded_keys_are_keys_with_no_template(saved, tmp_path):
    step = tc.CheckpointManager(saved[0] / "run", readonly=True).path(2)
    tc.convert(step, tmp_path / "one.tsckpt")
    for path in (step, tmp_path / "one.tsckpt"):
        keys = tc.load(path)["keys"]
        assert (keys.shape, keys.dtype) == ((12,), jax.random.key(0).dtype)
        assert_same(np.asarray(jax.random.key_data(keys)), jax_jobs.values()["keys"])


def test_a_plain_save_is_whole_or_absent(saved):
    assert not list(saved[0].glob("*partial*"))
    assert_same(tc.load(saved[0] / "whole1.tsckpt", "numpy")["replicated"], jax_jobs.values()["replicated"])


@pytest.mark.parametrize("background", [False, True])
def test_the_processes_publish_together(saved, background):
    into = {"both": np.zeros((12, 5, 12), np.int8), "rows": np.zeros((1200, 120), np.float32)}
    assert tc.Follower(saved[0] / f"published{background}", into=into).update() == 2
    assert_same(into, {"both": -jax_jobs.values()["both"], "rows": jax_jobs.values()["rows"]})


@pytest.mark.parametrize("devices", [[3], [1, 1, 1], pytest.param([3, 3], marks=pytest.mark.campaign)], ids=str)
def test_another_mesh_and_number_of_processes_load_it(saved, devices):
    assert on_processes(devices, jax_jobs.load_every_kind, saved[0]) == [None] * len(devices)


@pytest.mark.parametrize("devices", [pytest.param([2], marks=pytest.mark.campaign), [1, 1]], ids=str)
def test_eval_shape_under_an_explicit_mesh(devices, tmp_path):
    assert on_processes(devices, jax_jobs.under_an_explicit_mesh, tmp_path) == [None] * len(devices)


def test_a_process_that_leaves_is_an_error_in_all_others(tmp_path):
    first, _, third = on_processes([1, 1, 1], jax_jobs.leave_early, tmp_path)
    assert max(first, third) < 30
    assert tc.CheckpointManager(tmp_path, readonly=True).steps == [1]


@pytest.mark.campaign
@pytest.mark.parametrize(("how", "ends"), [("killed", [-signal.SIGABRT, -signal.SIGKILL]), ("hangs", [None, None])])
def test_no_process_waits_for_ever(how, ends, tmp_path):
    assert on_processes([1, 1], jax_jobs.lose_a_process, tmp_path, how, heartbeat=4) == ends
    assert tc.CheckpointManager(tmp_path, readonly=True).steps == [1]


@pytest.mark.campaign
def test_a_run_in_a_bucket(s3):
    credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    assert on_processes([2, 2], jax_jobs.save_in_a_bucket, f"{s3.url}/run", credentials) == [[2], [2]]


def test_the_first_example_of_the_manual_on_two_processes(tmp_path):
    code = (ROOT / "docs/jax.md").read_text().split("```")[1].removeprefix("python")
    assert on_processes([1, 1], jax_jobs.run_the_manual, tmp_path, code) == [None, None]
    assert len(list(tc.CheckpointManager(tmp_path / "run", readonly=True).path(30).glob("piece-*"))) == 2


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ([2], {"background": True}),
        ([1, 1], {"background": True, "process_group": "jax"}),
        pytest.param([2], {"process_group": "jax"}, marks=pytest.mark.campaign),
        pytest.param([2, 2], {"process_group": "jax", "delta": True}, marks=pytest.mark.campaign),
    ],
    ids=str,
)
def test_an_nnx_job_that_is_killed_and_stopped_ends_with_the_same_bits(devices, options, tmp_path):
    last, options = len(devices) - 1, options | {"every": 2, "keep_last": 2, "handle_sigterm": True}
    uninterrupted = on_processes(devices, jax_jobs.train, tmp_path / "whole", options)
    # The others get an error from gloo, or JAX ends them when it misses the heartbeat.
    codes = on_processes(devices, jax_jobs.train_until_killed, tmp_path / "run", options, last, heartbeat=4)
    assert codes[last] == -signal.SIGKILL
    stopped = on_processes(devices, jax_jobs.train, tmp_path / "run", options, (last, signal.SIGTERM))
    resumed = on_processes(devices, jax_jobs.train, tmp_path / "run", options)
    assert {first for first, _ in stopped} in ({2}, {4})
    assert {first for first, _ in resumed} == {5}
    assert [bits for _, bits in resumed] == [bits for _, bits in uninterrupted] != [bits for _, bits in stopped]
    run, whole = (tc.CheckpointManager(tmp_path / name, readonly=True) for name in ("run", "whole"))
    assert run.steps[-2:] == [5, 6]
    assert [record.metrics for record in run.history] == [record.metrics for record in whole.history]
