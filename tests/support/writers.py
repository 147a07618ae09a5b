"""What the tests of the writer process share with their scripts and ranks."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np

from tensorstore_ckpt.parallel import in_background
from tensorstore_ckpt.state.snapshot import LEAST_SHARED_BYTES
from tensorstore_ckpt.writing.session import Session

_FROZEN = np.random.default_rng(0).standard_normal((LEAST_SHARED_BYTES // 4096, 1024), np.float32)


def large_state(step=0):
    """Large enough for the writer, and mostly frozen, so that a delta pays."""
    return {"frozen": _FROZEN.copy(), "head": np.random.default_rng(step).standard_normal(500), "step": step}


def forbid_the_thread(patch=setattr):
    """From now on a background save succeeds only if another process writes it."""
    begin = Session.begin

    def checked(*arguments):
        assert not in_background(), "the trainer's own thread wrote it"
        begin(*arguments)

    patch(Session, "begin", checked)


def status(pid):
    """The fields of /proc/PID/status, or nothing once the process has been reaped."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def children():
    """Of this process, zombies too."""
    return {int(pid) for pid in os.listdir("/proc") if pid.isdecimal() and status(pid).get("PPid") == str(os.getpid())}


def descriptors(pid):
    """What a process has open."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found.append(os.readlink(link))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_end(pid):
    wait_until(lambda: status(pid).get("State", "Z")[0] in "ZX")
