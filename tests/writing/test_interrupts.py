"""Real signals: Ctrl-C at exit, and handlers that save. tools/trust/interrupts.py has the interrupt at every line."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, run_python, weights
from tensorstore_ckpt.writing.pending import is_settling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# The save goes on at each line of input, and says when the interpreter has begun to wait for it.
_EXITING = """
    import multiprocessing, os, signal, sys, threading
    import numpy as np, tensorstore_ckpt as tc
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def progress(done, total):
        if done < total:
            threading.main_thread().join()
            print(os.getpid(), flush=True)
            os.read(0, 1)
    def train():
        state = [np.ones(9), np.ones(9)]
        if "manager" in sys.argv:
            tc.CheckpointManager(".", background=True, progress=progress).save(1, state)
        else:
            tc.save_async(state, "step-00000001.tsckpt", progress=progress)
    if "child" in sys.argv:
        child = multiprocessing.get_context("fork").Process(target=train)
        child.start(), child.join()
    else:
        train()
"""


def _wait_until_asleep(pid):
    """Python does not notice a signal that comes just as it starts to wait for a lock."""
    threads = Path(f"/proc/{pid}/task")
    for _ in range(2):
        while any("State:\tS" not in (thread / "status").read_text() for thread in threads.iterdir()):
            time.sleep(0.01)


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("who", ["save_async", "manager", "child"])
@pytest.mark.slow
def test_ctrl_c_at_exit_keeps_the_save_and_a_second_gives_it_up(tmp_path, who, presses):
    command, pipe = [sys.executable, "-c", textwrap.dedent(_EXITING), who], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        pid = int(process.stdout.readline())
        for answer in ("finishing the background save", "giving up the background save")[:presses]:
            _wait_until_asleep(pid)
            os.kill(pid, signal.SIGINT)
            assert answer in process.stderr.readline()
        printed = process.communicate("\n", timeout=120)[1]
    assert not list(tmp_path.glob(".*.tmp"))
    if presses == 1:
        assert_same(tc.load(tmp_path / "step-00000001.tsckpt"), [np.ones(9), np.ones(9)])
    else:
        assert "FAILED, and is lost" in printed
        assert not list(tmp_path.glob("*.tsckpt"))


def test_a_programs_own_handler_cannot_lose_a_save_at_exit_in_silence(tmp_path):
    script = textwrap.dedent(_EXITING).replace("signal.default_int_handler", "lambda *_: sys.exit(1)")
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdin=pipe, stdout=pipe, stderr=pipe
    ) as process:
        pid = int(process.stdout.readline())
        for answer in (b"finishing the background save", b"giving up the background save"):
            _wait_until_asleep(pid)
            os.kill(pid, signal.SIGINT)
            assert any(answer in line for line in process.stderr)
        process.communicate(b"\n", timeout=120)
    assert not list(tmp_path.glob("*.tsckpt"))


@pytest.mark.slow
def test_real_signals_that_save_or_interrupt_never_hang(tmp_path):
    """These also land inside `threading`, where the campaign of lines does not look."""
    script = """
        import faulthandler, random, signal, sys, threading
        import numpy as np, tensorstore_ckpt as tc
        faulthandler.dump_traceback_later(100, exit=True)
        state, chooser, folder = [np.zeros(9)], random.Random(0), sys.argv[1]
        tc.save_async(state, folder + "/0").result()
        saving = lambda *_: tc.save_async([], folder + "/handler").result()
        for step in range(1, 300):
            state[0][...], returned = step, False
            signal.signal(signal.SIGALRM, saving if step % 2 else signal.default_int_handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, chooser.uniform(1e-6, 1e-3))
                tc.save_async(state, f"{folder}/{step}")
                returned = True
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            state[0][...] = -1
            tc.save_async([], folder + "/next").result()
            print(step if returned else -step)
        assert threading.main_thread().is_alive()
    """
    for step in map(int, run_python(script, tmp_path).split()):
        if step > 0 or (tmp_path / str(-step)).exists():
            assert set(tc.load(tmp_path / str(abs(step)))[0]) == {abs(step)}


def test_a_callback_that_asks_the_manager_does_not_hide_its_save(tmp_path):
    asked, go_on = threading.Event(), threading.Event()
    run = tc.CheckpointManager(tmp_path, background=True, progress=lambda *_: (run.steps, asked.set(), go_on.wait(60)))
    run.save(1, [np.ones(9)])
    asked.wait(60)
    threading.Timer(0.2, go_on.set).start()
    run.close()
    assert run.path(1).exists()


@pytest.fixture
def on_signal():
    """Installs a handler, and returns what sends its signal."""
    before = signal.getsignal(signal.SIGUSR1)

    def install(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        return lambda *_: signal.raise_signal(signal.SIGUSR1)

    yield install
    signal.signal(signal.SIGUSR1, before)


def test_a_save_that_started_as_ctrl_c_came_keeps_its_own_values(tmp_path, monkeypatch):
    start, begun, go_on = threading.Thread.start, threading.Event(), threading.Event()

    def interrupted(thread):
        start(thread)
        begun.wait(60)
        raise KeyboardInterrupt

    state = [np.ones(9), np.ones(9)]
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tc.save_async(state, tmp_path / "1", progress=lambda *_: (begun.set(), go_on.wait(60)))
    state[1][...] = 2
    threading.Timer(0.2, go_on.set).start()
    tc.save_async(state, tmp_path / "2").result()
    assert [tc.load(tmp_path / name)[1][0] for name in "12"] == [1, 2]


def test_a_handler_can_save_in_the_middle_of_save_async(tmp_path, on_signal):
    class Signalling(dict):
        def items(self):
            send()
            return super().items()

    send = on_signal(lambda: tc.save_async([weights(9)], tmp_path / "last").result())
    tc.save_async(Signalling(w=np.ones(9)), tmp_path / "loop").result()
    assert_same((tc.load(tmp_path / "last"), tc.load(tmp_path / "loop")["w"]), ([weights(9)], np.ones(9)))


@pytest.mark.parametrize("call", [lambda run: run.save(2, {}), lambda run: run.rewind(1), lambda run: run.load()])
def test_a_handler_in_the_middle_of_a_manager_call_is_pointed_to_handle_sigterm(tmp_path, on_signal, call):
    seen = []

    def handler():
        with pytest.raises(tc.UsageError, match="handle_sigterm=True"):
            call(run)
        seen.append(run.steps)

    with tc.CheckpointManager(tmp_path, progress=on_signal(handler)) as run:
        run.save(1, [np.ones(9)])
    assert (seen, run.steps) == ([[]], [1])


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_handler_in_the_middle_of_a_save_can_wait_for_the_one_before(tmp_path, on_signal, call):
    go_on, seen = threading.Event(), []

    def handler():
        threading.Timer(0.1, go_on.set).start()
        getattr(run, call)()
        seen.append(run.path(1).exists())

    class Loss:
        __float__ = lambda self: on_signal(handler)() or 1.0  # noqa: E731

    with tc.CheckpointManager(tmp_path, background=True, progress=lambda *_: go_on.wait(60)) as run:
        run.save(1, [np.ones(9)])
        with contextlib.suppress(tc.UsageError):
            run.save(2, [np.ones(9)], {"loss": Loss()})
    assert (seen, run.steps) == ([True], [1, 2] if call == "wait" else [1])


def test_a_handler_can_save_and_close_while_the_loop_waits_for_a_save(tmp_path, on_signal):
    main, go_on = threading.current_thread(), threading.Event()

    def progress(done, total):
        while not go_on.wait(0.02):
            if is_settling(sys._current_frames()[main.ident]):
                signal.pthread_kill(main.ident, signal.SIGUSR1)

    def handler():
        if not go_on.is_set():
            go_on.set()
            run.save(2, [weights(9)])
            run.close()

    on_signal(handler)
    run = tc.CheckpointManager(tmp_path, background=True, progress=progress)
    run.save(1, [np.ones(9)])
    with pytest.raises(tc.UsageError, match="is closed"):
        run.save(3, [np.ones(9)])
    with tc.CheckpointManager(tmp_path) as again:
        assert again.steps == [1, 2]


def test_a_progress_callback_can_record(tmp_path):
    with tc.CheckpointManager(tmp_path, progress=lambda done, total: run.record(1, {"bytes": done})) as run:
        run.save(1, [np.ones(9)])
    assert run.history[0].metrics == {"bytes": 72}


def test_a_handler_that_closes_in_the_middle_of_a_save_frees_the_folder(tmp_path, on_signal):
    run = tc.CheckpointManager(tmp_path, progress=on_signal(lambda: run.close()))
    run.save(1, [np.ones(9)])
    with tc.CheckpointManager(tmp_path) as again:
        assert again.steps == [1]


def test_a_handler_between_calls_saves(tmp_path, on_signal):
    with tc.CheckpointManager(tmp_path, background=True) as run:
        run.save(1, [np.ones(9)])
        on_signal(lambda: (run.save(2, [weights(9)]), run.wait()))()
        assert_same(tc.load(run.path(2)), [weights(9)])


def test_a_handler_cannot_commit_half_of_a_writers_tensor(tmp_path, on_signal):
    writer = tc.Writer(tmp_path / "a", progress=on_signal(lambda: writer.close()))
    with pytest.raises(tc.UsageError, match="middle of a write"):
        writer.add("w", weights(3_000_000))
    assert not list(tmp_path.iterdir())


def test_a_handler_can_abort_a_writer(tmp_path, on_signal):
    with tc.Writer(tmp_path / "a", progress=on_signal(lambda: writer.abort())) as writer:
        writer.add("w", weights(3_000_000))
    assert not list(tmp_path.iterdir())
