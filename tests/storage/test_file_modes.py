"""What replaces a private file is private from the moment that it is created."""

import os
import stat
import sys

import pytest

import tensorstore_ckpt as tc
from support import weights
from support.runs import save_steps
from tensorstore_ckpt.foreign import onnx as onnx_format

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs modes")


@pytest.fixture(autouse=True)
def _open_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def rights_of_others(folder):
    return {entry.name: stat.S_IMODE(entry.stat().st_mode) & 0o077 for entry in os.scandir(folder)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", {}) for suffix in ("tsckpt", "zarr", "h5", "safetensors", "pt", "npz", "npy", "onnx")),
        *((f"a.{suffix}", {}) for suffix in ("json", "msgpack", "b2nd")),
        *(("folder", {"format": name}) for name in ("safetensors", "torch")),
    ],
)
def test_every_writer(tmp_path, monkeypatch, name, options):
    source, path, seen = tc.dumps({"w": weights(999)}), tmp_path / name, {}
    tc.convert(source, path, **options)
    assert rights_of_others(tmp_path) == {name: 0o055 if path.is_dir() else 0o044}
    path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.setattr(onnx_format, "_MOST_INLINE_BYTES", 0)  # Its weights then go to a second file.
    monkeypatch.delattr(os, "chmod")  # That would come too late.

    def flushing(fd, fsync=os.fsync):
        seen.update(rights_of_others(tmp_path))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", flushing)
    tc.convert(source, path, **options)
    assert any(name.endswith(".tmp") for name in seen)
    assert set((seen | rights_of_others(tmp_path)).values()) == {0}


def test_the_copy_of_a_linked_history(tmp_path):
    with tc.CheckpointManager(tmp_path / "a") as run:
        save_steps(run, [1])
    history = tmp_path / "a/step.history.jsonl"
    history.chmod(0o600)
    os.link(history, tmp_path / "link")
    with tc.CheckpointManager(tmp_path / "a") as run:
        save_steps(run, [2])
    assert (history.stat().st_nlink, stat.S_IMODE(history.stat().st_mode)) == (1, 0o600)
