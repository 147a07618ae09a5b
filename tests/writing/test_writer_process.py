"""Background saves that are large enough for the writer process.

Nothing is committed until the trainer has run every `progress` callback, so a callback holds a save in flight.
"""

import contextlib
import errno
import io
import os
import resource
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorstore_ckpt as tc
from support import ALL_TYPES, ROOT, assert_same, damage_chunk, random_bits, weights
from support.run_rank_jobs import through_writers
from support.runs import visible_files
from support.writers import children, descriptors, forbid_the_thread, large_state, status, wait_for_end, wait_until
from tools.gloo_ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


@pytest.fixture
def new_children():
    """Lists the processes that this test started."""
    tc.save_async([], io.BytesIO()).result()  # Lets go of an earlier test's snapshot, and so of its writer.
    earlier = children()
    return lambda: sorted(children() - earlier)


@pytest.fixture
def no_thread(monkeypatch):
    forbid_the_thread(monkeypatch.setattr)


@pytest.fixture
def writers(new_children, no_thread):
    return new_children


class Hold:
    """As `progress`, it keeps a save from its commit until the end of `with`."""

    def __init__(self):
        self.reached, self._released = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.reached.set()
        assert self._released.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._released.set()


_PRELUDE = f"""
import os, signal, sys, threading, time
import tensorstore_ckpt as tc
sys.path.append({str(ROOT / "tests" / "support")!r})  # The whole package is slow to import.
from writers import children, forbid_the_thread, large_state, wait_for_end
forbid_the_thread()
signal.signal(signal.SIGINT, signal.default_int_handler)
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def hold(done, total, once=[True]):
    if once and once.pop():
        say(*children())
        os.read(0, 1)
def hold_at_exit(done, total):
    threading.main_thread().join()
    hold(done, total)
"""


@pytest.fixture
def trainer(tmp_path):
    """Starts a script with no `__main__` guard, in a process group of its own. `hold` waits for its input."""
    with contextlib.ExitStack() as stack:

        def start(code, as_file=False):
            code, pipe = _PRELUDE + textwrap.dedent(code), subprocess.PIPE
            if as_file:
                (tmp_path / "train.py").write_text(code)
            command = [sys.executable, *(["train.py"] if as_file else ["-c", code])]
            options = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "text": True, "start_new_session": True}
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **options))
            stack.callback(process.kill)
            return process

        yield start


def finish(process):
    """The rest of its output. `communicate` would miss what `readline` has read ahead."""
    process.stdin.close(), process.wait(60)
    printed, errors = process.stdout.read(), process.stderr.read()
    assert process.returncode == 0, errors
    return printed, errors


def press_ctrl_c(process):
    """Python does not notice a signal that comes just as it starts to wait for a lock, so it must be waiting."""
    threads = f"/proc/{process.pid}/task"
    for _ in range(3):
        wait_until(lambda: all(status(thread).get("State", "S")[0] == "S" for thread in os.listdir(threads)))
    os.killpg(process.pid, signal.SIGINT)


# What is written


def test_it_writes_what_save_writes(path, tmp_path, no_thread):
    tied = torch.randn(40, 30)
    tc.save({"lazy": weights((64, 64))}, tmp_path / "source", chunk_size=1000)
    with tc.open(tmp_path / "source") as source:
        state = large_state() | {
            "types": [random_bits(dtype, (3, 6)) for dtype in ALL_TYPES],
            "views": (tied, tied, tied.T, tied[::2], tied.bfloat16(), torch.eye(3).to_sparse()),
            "odd": {0: np.zeros((0, 3)), 1: torch.tensor(2.0), 2: np.arange(4, dtype=">i4"), 3: np.float32(1)},
            "small": [weights(9, seed=seed) for seed in range(100)],
            "plain": [None, b"\0", float("nan"), 1 << 80, list(range(1000))],
            "module": torch.nn.BatchNorm1d(2).state_dict(),
            "lazy": source["lazy"],
        }
        expected_path, options = path.with_stem("expected"), {"codec": "zstd", "level": 2}
        expected = tc.save(state, expected_path, {"note": 1}, **options)
        pending = tc.save_async(state, path, {"note": 1}, **options)
    state["frozen"][...], tied[...] = 0, 0
    report = pending.result()
    assert (report.id, report.tensors, report.raw_bytes) == (expected.id, expected.tensors, expected.raw_bytes)
    assert_same(tc.load(path), tc.load(expected_path))
    with tc.open(path) as checkpoint:
        assert checkpoint.metadata == {"note": 1}


def test_deltas(path, no_thread):
    base = path.with_stem("base")
    tc.save(large_state(), base)
    state = large_state(1)
    state["frozen"][0] *= np.float32(1.0001)
    with tc.open(base) as opened:
        for given in (base, opened):
            report = tc.save_async(state, path, base=given).result()
            assert min(report.same_bytes, report.residual_bytes) > 0
            assert_same(tc.load(path), state)


def test_rules_and_their_warnings(tmp_path, no_thread):
    state = large_state() | {"coded": weights((64, 64)), "pruned": weights(1000)}
    rules = [tc.Rule("frozen", dtype="bfloat16"), tc.Rule("coded", bits=4), tc.Rule("pruned", prune=0.5)]
    expected = tc.save(state, tmp_path / "expected", rules=rules)
    with pytest.warns(tc.CheckpointWarning, match="'misspelt'.* applies to no tensor"):
        report = tc.save_async(state, tmp_path / "a", rules=[*rules, tc.Rule("misspelt", bits=8)]).result()
    assert (report.id, report.losses, len(report.losses)) == (expected.id, expected.losses, 3)


def test_a_bucket(s3, no_thread, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        tc.save_async(large_state(), f"{s3.url}/a.zarr", progress=lambda done, total: 1 / (total - done)).result()
    assert not s3.keys()  # Only the writer knows what it has put there.
    tc.save_async(large_state(), f"{s3.url}/a.zarr").result()
    assert_same(tc.load(f"{s3.url}/a.zarr"), large_state())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")  # The writer that runs already must follow it.
    with pytest.raises(tc.StorageError):
        tc.save_async(large_state(), f"{s3.url}/refused").result()
    options = s3.options | {"part_size": 5 << 20}
    with tc.CheckpointManager(f"{s3.url}/run", background=True, delta=True, storage_options=options) as run:
        for step in (1, 2):
            run.save(step, large_state(step))
    assert run.history[-1].base == 1
    assert_same(run.load(), large_state(2))


def test_the_manager(tmp_path, writers, bytes_read):
    with tc.CheckpointManager(tmp_path, background=True, delta=True, keep_last=1) as run:
        for step in (1, 2, 3):
            run.save(step, state := large_state(step))
            state["head"][...] = 0
        assert (run.steps, len(writers())) == ([1, 3], 1)
        assert sum(bytes_read) < 1 << 20  # The writer also reads the base through.
        assert_same(run.load(), large_state(3))
        damage_chunk(run.path(1), "frozen")
        run.save(4, large_state(4))
        with pytest.warns(tc.CheckpointWarning, match="Step 4 is saved in full"):
            run.wait()
    assert not writers()
    assert [record.base for record in run.history] == [None, 1, 1, None]
    assert_same(run.load(), large_state(4))


def test_ranks_save_deltas_and_outlive_a_killed_writer(tmp_path):
    assert on_ranks(2, through_writers, tmp_path) == [[(1, None), (2, 1), (4, 1)]] * 2


# Callbacks, errors and order


def test_progress(tmp_path, no_thread, capsys):
    calls = []
    report = tc.save_async(large_state(), tmp_path / "a", progress=lambda *call: calls.append(call)).result()
    assert calls == sorted(calls)
    assert calls[0][0] < report.raw_bytes
    assert calls[-1] == (report.raw_bytes, report.raw_bytes)
    tc.save_async(large_state(), tmp_path / "a", progress=True).result()
    assert "Saving" in capsys.readouterr().err


def test_an_error_in_the_last_callback_prevents_the_commit(path, no_thread):
    tc.save([1], path)
    with pytest.raises(ZeroDivisionError):
        tc.save_async(large_state(), path, progress=lambda done, total: 1 / (total - done)).result()
    assert (tc.load(path), os.listdir(path.parent)) == ([1], [path.name])


def test_an_error_keeps_its_type_and_costs_no_second_writer(tmp_path, writers):
    tc.save_async(large_state(), tmp_path / "a").result()
    (writer,) = writers()
    limits = resource.prlimit(writer, resource.RLIMIT_FSIZE)
    resource.prlimit(writer, resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    tc.save_async(large_state(1), tmp_path / "a")
    with pytest.raises(tc.StorageError, match="background save of") as caught:
        tc.save_async(large_state(2), tmp_path / "b")
    assert (caught.value.errno, caught.value.tensor, os.listdir(tmp_path)) == (errno.EFBIG, "frozen", ["a"])
    assert_same(tc.load(tmp_path / "a"), large_state())
    resource.prlimit(writer, resource.RLIMIT_FSIZE, limits)
    tc.save_async(large_state(), tmp_path / "b").result()
    assert writers() == [writer]


def test_a_manager_commits_nothing_over_a_step_that_appeared_meanwhile(tmp_path, writers):
    with tc.CheckpointManager(tmp_path, background=True, progress=(hold := Hold())) as run:
        with hold:
            run.save(1, large_state())
            assert hold.reached.wait(60)
            tc.save([1], run.path(1))
        with pytest.raises(tc.UsageError, match="does not know it as a step"):
            run.wait()
    assert tc.load(run.path(1)) == [1]


def test_the_order_of_saves(tmp_path, writers):
    path = tmp_path / "a"
    saves = [tc.save_async(large_state(step), path) for step in (1, 2)]
    assert saves[0].done()
    delta = tc.save_async(large_state(3), tmp_path / "delta", base=path)
    assert delta.result().same_bytes
    assert_same((tc.load(path), tc.load(tmp_path / "delta")), (large_state(2), large_state(3)))
    last = tc.save_async(large_state(4), path)
    tc.save([5], path)
    assert (last.done(), tc.load(path), len(writers())) == (True, [5], 1)


@pytest.fixture
def in_writer(tmp_path, monkeypatch, new_children):
    """Makes later writers run some code as they start."""

    def install(code):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return install


def test_a_warning_in_the_writer_reaches_the_caller_each_time(tmp_path, in_writer, no_thread):
    in_writer("from tensorstore_ckpt.containers import zip_writer; zip_writer._LARGEST_PORTABLE_ENTRY = 1 << 20")
    for _ in range(2):
        with pytest.warns(tc.CheckpointWarning, match="TensorStore reads such a ZIP entry as zeros"):
            tc.save_async(large_state(), tmp_path / "a", codec="none").result()


def test_a_warning_as_the_writer_opens_the_base_does_not_fail_the_save(tmp_path, in_writer, no_thread):
    in_writer("""
        import sys, warnings
        sys.addaudithook(lambda event, what: event == "open" and str(what[0]).endswith("base") and warnings.warn("!"))
    """)
    tc.save(large_state(), tmp_path / "base")
    assert tc.save_async(large_state(1), tmp_path / "a", base=tmp_path / "base").result().same_bytes


# The process


def test_the_writer_is_nice_and_holds_nothing_but_the_snapshot(tmp_path, writers):
    with tc.CheckpointManager(tmp_path, background=True, delta=True) as run, (tmp_path / "log").open("w") as log:
        os.set_inheritable(log.fileno(), True)
        for step in (1, 2):
            run.save(step, large_state(step))
        run.wait()
        (writer,) = writers()
        assert os.getpriority(os.PRIO_PROCESS, writer) == min(19, os.getpriority(os.PRIO_PROCESS, 0) + 10)
        maps = Path(f"/proc/{writer}/maps").read_text()
        assert ("/memfd:tsckpt-snapshot" in maps, "/dev/shm" in maps, "libtorch" in maps) == (True, False, False)
        wait_until(lambda: not any(name.startswith(str(tmp_path)) for name in descriptors(writer)))


@pytest.mark.parametrize(("ranks", "threads", "most"), [(4, None, 2), (4, 3, 3)])
def test_ranks_share_the_cores(tmp_path, monkeypatch, in_writer, no_thread, ranks, threads, most):
    in_writer(f"""
        import os
        os.cpu_count, os.sched_getaffinity = lambda: 8, lambda pid: range(8)
        from tensorstore_ckpt import parallel
        parallel._cpu_quota, submit = lambda: 8, parallel.Workers.submit
        def noting(self, *arguments):
            with open({str(tmp_path / "threads")!r}, "a") as file:
                print(self.threads, file=file)
            return submit(self, *arguments)
        parallel.Workers.submit = noting
    """)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr("tensorstore_ckpt.parallel._cpu_quota", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with tc.CheckpointManager(tmp_path / "run", background=True, delta=True, threads=threads) as run:
        for step in (1, 2):
            run.save(step, large_state(step))
    assert max(map(int, (tmp_path / "threads").read_text().split())) == most


def test_the_writer_follows_the_folder_and_the_umask(tmp_path, writers, monkeypatch):
    tc.save_async(large_state(), tmp_path / "base").result()
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o077)
    try:
        assert tc.save_async(large_state(1), "a", base="base").result().same_bytes
    finally:
        os.umask(before)
    assert ((tmp_path / "a").stat().st_mode & 0o777, len(writers())) == (0o600, 1)


def test_a_state_that_grows_gets_another_writer(tmp_path, writers):
    for state in ([large_state()], [large_state(1), large_state(2)]):
        tc.save_async(state, tmp_path / "a").result()
        assert_same(tc.load(tmp_path / "a"), state)
        assert len(writers()) == 1


def test_a_killed_writer_is_an_error_and_the_next_save_works(path, writers):
    tc.save([1], path)
    with Hold() as hold:
        pending = tc.save_async(large_state(), path, progress=hold)
        assert hold.reached.wait(60)
        assert list(path.parent.glob(".*.tmp"))
        os.kill(*writers(), signal.SIGKILL)
    with pytest.raises(tc.CheckpointError, match="killed by signal 9"):
        pending.result()
    assert (tc.load(path), os.listdir(path.parent), writers()) == ([1], [path.name], [])
    tc.save_async(large_state(), path).result()
    assert_same(tc.load(path), large_state())


def test_a_manager_outlives_writers_that_are_killed_at_work_and_at_rest(tmp_path, writers):
    with tc.CheckpointManager(tmp_path, background=True, progress=(hold := Hold())) as run:
        with hold:
            run.save(1, large_state(1))
            assert hold.reached.wait(60)
            os.kill(*writers(), signal.SIGKILL)
        with pytest.raises(tc.CheckpointError, match="killed by signal 9"):
            run.wait()
        run.save(2, large_state(2))
        run.wait()
        (writer,) = writers()
        os.kill(writer, signal.SIGKILL)
        os.waitid(os.P_PID, writer, os.WEXITED | os.WNOWAIT)
        run.save(3, large_state(3))
    assert visible_files(tmp_path) == ["step-00000002.tsckpt", "step-00000003.tsckpt", "step.history.jsonl"]


def test_a_killed_writer_does_not_kill_a_trainer_that_dies_of_broken_pipes(trainer):
    process = trainer("""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        def kill(done, total):
            for writer in children():
                os.kill(writer, signal.SIGKILL), wait_for_end(writer)
        try:
            tc.save_async(large_state(), "a", progress=kill).result()
        except tc.CheckpointError as error:
            say(error)
    """)
    assert "killed by signal 9" in finish(process)[0]


# The trainer's end


def test_the_exit_waits_and_the_script_runs_once(tmp_path, trainer):
    code = """
        import socket
        socket.setdefaulttimeout(0)
        say("started")
        tc.save_async(large_state(1), "a", progress=hold_at_exit)
        tc.CheckpointManager("run", background=True, progress=hold_at_exit).save(2, large_state(2))
    """
    printed, errors = finish(trainer(code, as_file=True))
    first, *writers = printed.split()
    assert (first, errors, bool(writers)) == ("started", "", True)
    for writer in writers:
        wait_for_end(int(writer))
    assert_same(tc.load(tmp_path / "a"), large_state(1))
    assert_same(tc.CheckpointManager(tmp_path / "run", readonly=True).load(2), large_state(2))


def test_an_error_that_nobody_saw_is_printed_at_exit(trainer):
    errors = finish(trainer('tc.save_async(large_state(), "train.py/a")', as_file=True))[1]
    assert ("FAILED, and is lost" in errors, "StorageError" in errors) == (True, True)


def test_a_killed_trainer_leaves_nothing_though_its_worker_lives_on(tmp_path, trainer):
    process = trainer("""
        held = threading.Event()
        run = tc.CheckpointManager(".", background=True, progress=lambda *_: (held.set(), threading.Event().wait()))
        run.save(1, large_state(1))
        held.wait()
        (writer,) = children()
        os.kill(writer, signal.SIGSTOP)  # It cannot notice anything itself, as in a long call.
        if os.fork() == 0:
            say(writer, os.getpid())
        os.read(0, 1)
        os._exit(0)
    """)
    writer, worker = map(int, process.stdout.readline().split())
    assert list(tmp_path.glob(".*.tmp"))
    process.kill(), process.wait()
    wait_for_end(writer)
    assert status(worker)["State"][0] in "RSD"
    with tc.CheckpointManager(tmp_path) as run:
        assert run.steps == []
    assert not list(tmp_path.glob("*step-*"))


def test_signals_to_the_process_group_do_not_lose_the_save(tmp_path, trainer):
    process = trainer("""
        signal.signal(signal.SIGTERM, lambda *_: None)
        pending = tc.save_async(large_state(), "a", progress=hold)
        try:
            say("training")
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            say("interrupted")
        pending.result()
    """)
    process.stdout.readline(), process.stdout.readline()
    for number in (signal.SIGTERM, signal.SIGINT):
        os.killpg(process.pid, number)
    assert process.stdout.readline() == "interrupted\n"
    assert finish(process) == ("", "")
    assert_same(tc.load(tmp_path / "a"), large_state())


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_at_exit_keeps_the_save_and_a_second_gives_it_up(tmp_path, trainer, presses):
    process = trainer('tc.save_async(large_state(), "a", progress=hold_at_exit)')
    process.stdout.readline()
    for answer in ("finishing the background save", "giving up the background save")[:presses]:
        press_ctrl_c(process)
        assert answer in process.stderr.readline()
    errors = finish(process)[1]
    assert (os.listdir(tmp_path), "cancelled with Ctrl-C" in errors) == ((["a"], False), ([], True))[presses - 1]


@pytest.mark.parametrize("call", ["tc.save_async(large_state(), 'a', base=run.path(1))", "run.save(2, large_state())"])
def test_a_second_ctrl_c_does_not_wait_for_a_writer_that_is_stuck_in_the_base(tmp_path, trainer, in_writer, call):
    in_writer("""
        import os, sys, time
        def stick(event, what):
            if event == "open" and str(what[0]).endswith("1.tsckpt") and sys.argv[1:]:  # Only a writer has arguments.
                os.write(2, b"stuck\\n"), time.sleep(600)
        sys.addaudithook(stick)
    """)
    process = trainer(f"""
        with tc.CheckpointManager(".") as run:
            run.save(1, [1])
        run = tc.CheckpointManager(".", background=True, delta=True)
        {call}
        threading.Thread(target=lambda: (threading.main_thread().join(), say("exiting"))).start()
    """)
    assert (process.stdout.readline(), process.stderr.readline()) == ("exiting\n", "stuck\n")
    press_ctrl_c(process)
    assert "finishing the background save" in process.stderr.readline()
    press_ctrl_c(process)
    assert "cancelled with Ctrl-C" in finish(process)[1]
    assert visible_files(tmp_path) == ["site", "step-00000001.tsckpt", "step.history.jsonl"]


def test_a_fork_has_its_own_writer_and_snapshot(tmp_path, trainer):
    process = trainer("""
        def fork(step):
            if (child := os.fork()) == 0:
                tc.save_async(large_state(step), str(step))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        forked = threading.Event()
        pending = tc.save_async(large_state(1), "1", progress=lambda *_: forked.wait())
        fork(2)
        forked.set(), pending.result()
        writers = children()
        fork(3)
        tc.save_async(large_state(4), "4").result()
        assert children() == writers
    """)
    assert "FAILED" not in finish(process)[1]
    for step in range(1, 5):
        assert_same(tc.load(tmp_path / str(step)), large_state(step))


def test_a_fork_as_the_writer_starts_keeps_its_own_files(trainer):
    """A data loader may open its pipes, and fork, whenever the save's thread has let go of the GIL."""
    process = trainer("""
        def fork_after_close(frame, event, function):
            if event == "c_return" and function is os.close:
                pipe = os.pipe()
                if (child := os.fork()) == 0:
                    os._exit(sum(not os.path.exists(f"/proc/self/fd/{end}") for end in pipe))
                say(os.waitpid(child, 0)[1])
        threading.setprofile(fork_after_close)
        tc.save_async(large_state(), "a").result()
    """)
    assert set(finish(process)[0].split()) == {"0"}


def test_a_killed_writer_is_noticed_though_its_socket_stays_open(tmp_path, writers, monkeypatch, request):
    """As it does in a child that native code forks while the writer starts."""
    spawn = os.posix_spawn

    def keeping_the_socket(*arguments, file_actions, **options):
        request.addfinalizer(partial(os.close, os.dup(file_actions[0][1])))
        return spawn(*arguments, file_actions=file_actions, **options)

    monkeypatch.setattr(os, "posix_spawn", keeping_the_socket)
    with Hold() as hold:
        pending = tc.save_async(large_state(), tmp_path / "a", progress=hold)
        assert hold.reached.wait(60)
        os.kill(*writers(), signal.SIGKILL)
    with pytest.raises(tc.CheckpointError, match="killed by signal 9"):
        pending.result(timeout=60)


def test_the_saves_thread_imports_nothing_that_a_fork_would_find_half_imported(trainer):
    process = trainer("""
        def note(event, what):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                say(what[0])
        sys.addaudithook(note)
        tc.save_async(large_state(), "a").result()
    """)
    assert finish(process) == ("", "")


# The thread


def test_small_states_and_file_objects_start_no_writer(tmp_path, new_children):
    for state, target in (([weights(1000)], tmp_path / "a"), (large_state(), io.BytesIO())):
        tc.save_async(state, target).result()
        assert not new_children()
    assert_same(tc.load(target.getvalue()), large_state())


@pytest.mark.parametrize("cause", ["frozen", "embedded", "missing", "broken", "no descriptors", "environment"])
def test_the_thread_writes_if_no_writer_starts(tmp_path, monkeypatch, new_children, in_writer, cause):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    (tmp_path / "host").symlink_to(sys.executable)
    {
        "frozen": lambda: monkeypatch.setattr(sys, "frozen", True, raising=False),
        "embedded": lambda: monkeypatch.setattr(sys, "executable", str(tmp_path / "host")),
        "missing": lambda: monkeypatch.setattr(sys, "executable", str(tmp_path / "python")),
        "broken": lambda: in_writer("import os; os._exit(1)"),
        "no descriptors": lambda: monkeypatch.setattr(os, "pipe", refuse),
        "environment": lambda: monkeypatch.setattr(os, "environ", os.environ | {"": "nameless"}),
    }[cause]()
    tc.save_async(large_state(), tmp_path / "a").result()
    monkeypatch.undo()
    assert not new_children()
    assert_same(tc.load(tmp_path / "a"), large_state())


def test_the_thread_writes_what_the_writer_cannot_unpickle(tmp_path, trainer):
    process = trainer("""
        class Own(tc.Rule):
            pass
        try:
            tc.save_async(large_state(), "a", rules=Own("frozen", codec="lz4")).result()
        except AssertionError as error:
            say(error)
        tc.save_async(large_state(), "b").result()
    """)
    assert finish(process) == ("the trainer's own thread wrote it\n", "")


def test_the_thread_writes_what_cannot_be_pickled(tmp_path, new_children):
    class Local(tc.Rule):
        pass

    tc.save_async(large_state(), tmp_path / "a", rules=Local("frozen", codec="lz4")).result()
    assert not new_children()
    assert_same(tc.load(tmp_path / "a"), large_state())


def test_the_thread_writes_against_an_open_base_that_was_replaced(tmp_path, new_children):
    tc.save(large_state(), tmp_path / "base")
    os.link(tmp_path / "base", tmp_path / "kept")
    with tc.open(tmp_path / "base") as base:
        tc.save({"frozen": -large_state()["frozen"]}, tmp_path / "base")
        assert tc.save_async(large_state(1), tmp_path / "a", base=base).result().same_bytes
    assert not new_children()
    assert_same(tc.load(tmp_path / "a", base=tmp_path / "kept"), large_state(1))
