"""Reading ahead on a disk changes no value, and leaves nothing behind."""

import contextlib
import os

import pytest

import tensorstore_ckpt as tc
from support import assert_same, random_bits
from tensorstore_ckpt.storage.local import system

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="only Linux reads ahead")
STATE = {f"w{n}": random_bits("u1", (8, 1 << 20), seed=n) for n in range(4)}


@pytest.fixture
def fills(monkeypatch):
    """Every file seems to be cold. The list has the offset of each step that was read ahead."""
    offsets, filler = [], system.page_cache_filler

    @contextlib.contextmanager
    def recording(fd):
        with filler(fd) as fill:
            yield lambda offset, length: offsets.append(offset) or fill(offset, length)

    monkeypatch.setattr(system, "is_cached", lambda fd, offset: False)
    monkeypatch.setattr(system, "page_cache_filler", recording)
    return offsets


@pytest.fixture
def prefetching(new_threads):
    return lambda: new_threads("tsckpt-prefetch")


def read_and_wait(checkpoint, name, prefetching):
    assert_same(checkpoint[name][...], STATE[name])
    for thread in prefetching():
        thread.join()


def test_a_long_read_is_read_ahead_of_and_a_row_is_not(tmp_path, fills, prefetching):
    tc.save(STATE, tmp_path / "a")
    descriptors = os.listdir("/proc/self/fd")
    with tc.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint["w0"][3], STATE["w0"][3])
        assert (prefetching(), fills) == ([], [])
        read_and_wait(checkpoint, "w0", prefetching)
        assert fills
    assert_same(tc.load(tmp_path / "a"), STATE)
    assert (prefetching(), len(os.listdir("/proc/self/fd")) <= len(descriptors)) == ([], True)


def test_a_failure_to_read_ahead_is_not_the_readers(tmp_path, fills, prefetching, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "sendfile", refuse)
    tc.save(STATE, tmp_path / "a")
    with tc.open(tmp_path / "a") as checkpoint:
        for name in STATE:
            read_and_wait(checkpoint, name, prefetching)
    assert len(fills) == 1
