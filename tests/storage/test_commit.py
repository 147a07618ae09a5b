"""A save leaves the whole old checkpoint or the whole new one, and nothing else."""

import errno
import itertools
import os
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, run_python, weights
from tensorstore_ckpt.storage.local import system

OLD = {"x": weights(2000), "version": "old"}
NEW = {"x": weights(400_000, seed=1), "group": {"y": np.arange(9)}, "version": "new"}
_SAVE_AND_REPORT = """
    try:
        tc.save({"big": np.random.default_rng(0).random(2_000_000)}, sys.argv[1], **options)
    except BaseException as error:
        print(type(error).__name__, getattr(error, "errno", None), error)
"""
_IMPORTS = """
    import os, resource, signal, sys, numpy as np, tensorstore_ckpt as tc
    options = {}
"""


def assert_only(path, state):
    assert_same(tc.load(path), state)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("call", ["write writev", "fsync"])
@pytest.mark.slow
def test_a_failure_of_each_system_call_in_turn(path, monkeypatch, new_threads, call):
    for failing in itertools.count():
        tc.save(OLD, path)
        calls = itertools.count()

        def sabotaged(real, *arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        with monkeypatch.context() as patch:
            for name in call.split():
                patch.setattr(os, name, partial(sabotaged, getattr(os, name)))
            try:
                tc.save(NEW, path)
                break
            except tc.StorageError as error:
                failure = error
        assert (failure.errno, new_threads("tsckpt")) == (errno.ENOSPC, [])
        assert f"{path}': No space left on device. Free some space" in str(failure)
        # Only the flush of the parent comes after the new checkpoint is in place.
        published = tc.load(path, prefix="version") == "new"
        assert not published or (call, next(calls)) == ("fsync", failing + 1)
        assert_only(path, NEW if published else OLD)
    assert failing >= 2
    assert_only(path, NEW)


@pytest.mark.parametrize("megabytes", [18, 40], ids=["the last one", "one of several"])
def test_an_error_that_only_an_early_flush_hears_of(path, monkeypatch, new_threads, megabytes):
    tc.save(OLD, path)
    fsync, failed = os.fsync, []

    def failing_once(fd):
        if threading.current_thread().name == "tsckpt-flush" and not failed:
            failed.append(fd)
            raise OSError(errno.EIO, "Input/output error")
        fsync(fd)

    monkeypatch.setattr(os, "fsync", failing_once)
    with pytest.raises(tc.StorageError) as caught:
        tc.save({"x": np.ones(megabytes << 20, "u1")}, path, codec="none")
    assert (caught.value.errno, os.listdir(path.parent)) == (errno.EIO, [path.name])
    assert_same(tc.load(path), OLD)
    assert not new_threads("tsckpt")


def test_everything_is_flushed_before_it_is_published(path, monkeypatch):
    flushed, fsync = [], os.fsync

    def recording(fd):
        flushed.append((os.fstat(fd).st_ino, path.exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", recording)
    tc.save(NEW, path)
    assert flushed.pop() == (path.parent.stat().st_ino, True)
    assert set(flushed) == {(found.stat().st_ino, False) for found in (path, *path.rglob("*"))}


@pytest.mark.slow
def test_a_real_limit_on_file_size(path):
    tc.save(OLD, path)
    limit = "    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    printed = run_python(_IMPORTS + limit + _SAVE_AND_REPORT, path)
    assert printed.startswith(f"StorageError {errno.EFBIG} Cannot save the tensor 'big': cannot write '{path}'")
    assert_only(path, OLD)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_really_full_device():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(tc.StorageError, match="'x'.*Free some space"):
        tc.save(NEW, full)


@pytest.mark.slow
def test_a_denied_write(path):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, path.name)
        tc.save(OLD, path)
        os.chmod(folder, 0o555)
        drop_root = "    tc.save([np.random.rand(9999)], sys.argv[2])\n    os.getuid() or os.setuid(65534)"
        with tempfile.TemporaryDirectory() as warm_up:
            printed = run_python(_IMPORTS + drop_root + _SAVE_AND_REPORT, path, Path(warm_up, path.name))
        assert printed.startswith(f"StorageError {errno.EACCES} Cannot write '{path}': Permission denied. Check the")
        assert_only(path, OLD)


@pytest.mark.slow
def test_ctrl_c_stays_a_keyboard_interrupt(path):
    tc.save(OLD, path)
    interrupt = "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    interrupt += (
        "    options['progress'] = lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGINT)"
    )
    assert run_python(_IMPORTS + interrupt + _SAVE_AND_REPORT, path).startswith("KeyboardInterrupt")
    assert_only(path, OLD)


@pytest.mark.slow
def test_a_kill_leaves_the_old_checkpoint_and_a_temporary_beside_it(path):
    tc.save(OLD, path)
    kill = "    options['progress'] = lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL)"
    run_python(_IMPORTS + kill + _SAVE_AND_REPORT, path, status=-signal.SIGKILL)
    assert_same(tc.load(path), OLD)
    assert len(list(path.parent.glob(f".{path.name}.*.tmp"))) == 1


@pytest.mark.parametrize("mask", [0o077, 0o002])
def test_the_mode_follows_the_umask(path, mask):
    previous = os.umask(mask)
    try:
        tc.save(NEW, path)
    finally:
        os.umask(previous)
    for found in (path, *path.rglob("*")):
        assert stat.S_IMODE(found.stat().st_mode) == (0o777 if found.is_dir() else 0o666) & ~mask


def test_a_private_checkpoint_stays_private(path):
    tc.save(OLD, path)
    path.chmod(0o700 if path.is_dir() else 0o600)
    tc.save(NEW, path)
    assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_a_read_only_directory_is_not_replaced(tmp_path):
    tc.save(OLD, path := tmp_path / "x.zarr")
    path.chmod(0o555)
    with pytest.raises(tc.UsageError, match="it is read-only"):
        tc.save(NEW, path)
    assert_only(path, OLD)


def test_a_read_waits_for_a_lease(tmp_path):
    tc.save(NEW, tmp_path / "x")
    holder = """
        import fcntl, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
        fcntl.fcntl(file := open(sys.argv[1], "r+b"), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print("held", flush=True)
        signal.sigtimedwait([signal.SIGIO], 60)
    """
    command = [sys.executable, "-c", textwrap.dedent(holder), tmp_path / "x"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.readline():
            pytest.skip("needs a file system with leases")
        assert_same(tc.load(tmp_path / "x"), NEW)


def test_a_checkpoint_can_be_saved_over_itself(path):
    tc.save(NEW, path)
    with tc.open(path) as checkpoint:
        tc.save(checkpoint.tree, path, codec="none")
    tc.save(tc.load(path, mmap=True), path)
    assert_only(path, NEW)


def test_a_link_is_written_through(path):
    tc.save(OLD, path)
    link = path.with_stem("link")
    link.symlink_to(path)
    tc.save(NEW, link)
    assert link.is_symlink()
    assert_same(tc.load(path), NEW)


def test_the_longest_file_name(path):
    path = path.with_stem("n" * (255 - len(path.suffix)))
    tc.save(OLD, path)
    assert_only(path, OLD)


@pytest.mark.parametrize("stranger", ["notes.txt", "x/notes.txt", "other/zarr.json"])
def test_a_directory_with_a_strangers_file_is_not_replaced(tmp_path, stranger):
    path = tmp_path / "x.zarr"
    tc.save(OLD, path)
    (path / stranger).parent.mkdir(exist_ok=True)
    (path / stranger).write_text("precious")
    with pytest.raises(tc.UsageError, match=f"it holds '{stranger}'"):
        tc.save(NEW, path)
    assert (path / stranger).read_text() == "precious"
    assert_only(path, OLD)


def test_a_file_that_appears_during_the_save_is_spared_too(tmp_path):
    path = tmp_path / "x.zarr"
    tc.save(OLD, path)
    with pytest.raises(tc.UsageError, match="it holds 'late'"):
        tc.save(NEW, path, progress=lambda *_: (path / "late").touch())
    assert_only(path, OLD)


def test_with_no_atomic_exchange_a_directory_is_not_replaced(tmp_path, monkeypatch):
    def unsupported(first, second):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(system, "exchange", unsupported)
    tc.save(OLD, tmp_path / "x.zarr")
    with pytest.raises(tc.UnsupportedError, match="Save a single file"):
        tc.save(NEW, tmp_path / "x.zarr", progress=lambda *_: pytest.fail("it wrote before it refused"))
    assert_only(tmp_path / "x.zarr", OLD)


def test_targets_that_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    os.mkdir("folder")
    Path("file.zarr").touch()
    for target, options, message in (
        ("model.safetensors", {}, "suffix of another format.*convert"),
        ("pipe", {}, "no regular file"),
        ("folder", {"container": "file"}, "it is a directory"),
        ("file.zarr", {}, "it is a file"),
        (".", {}, "current directory"),
        ("", {}, "not a valid path"),
        (OLD, {}, "Pass the state, then a path"),
    ):
        with pytest.raises(tc.UsageError, match=message):
            tc.save(OLD, target, **options)
    assert sorted(os.listdir()) == ["file.zarr", "folder", "pipe"]


def test_a_folder_of_empty_folders_is_not_replaced(tmp_path):
    (tmp_path / "runs/logs").mkdir(parents=True)
    with pytest.raises(tc.UsageError, match="it holds 'logs'"):
        tc.save(OLD, tmp_path / "runs")


def test_ctrl_c_as_a_thread_starts_does_not_hang(path, monkeypatch, new_threads):
    start, calls = threading.Thread.start, itertools.count()

    def interrupted(thread):
        start(thread)
        if next(calls) == 1:
            raise KeyboardInterrupt

    tc.save(OLD, path)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tc.save(weights(2_000_000), path, threads=3)
    for thread in new_threads("tsckpt"):
        thread.join()
    assert_only(path, OLD)


def test_another_writer_swaps_the_directory_while_it_is_checked(tmp_path, monkeypatch):
    path, scandir = tmp_path / "x.zarr", os.scandir

    def overtaken(folder):
        monkeypatch.setattr(os, "scandir", scandir)
        tc.save({"other": np.arange(3)}, path)
        return scandir(folder)

    tc.save(OLD, path)
    monkeypatch.setattr(os, "scandir", overtaken)
    tc.save(NEW, path)
    assert os.scandir is scandir
    assert_only(path, NEW)


@pytest.mark.parametrize("most", [1, 40, 100_000, 300_001])
@pytest.mark.slow
def test_a_write_that_takes_only_a_part_goes_on(path, monkeypatch, most):
    state = {"w": np.random.default_rng(0).standard_normal(4_000_000, np.float32)}
    monkeypatch.setattr(os, "writev", lambda fd, parts: os.write(fd, b"".join(parts)[:most]))
    tc.save(state, path, threads=1)
    assert tc.verify(path).ok
    assert_same(tc.load(path), state)
