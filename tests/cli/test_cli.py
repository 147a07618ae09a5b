"""The `tsckpt` command."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import ALL_TYPES, assert_same, damage_chunk, random_bits, weights

EMBED = weights((100, 64))
STATE = {"model": {"embed": EMBED, "head": EMBED, "norm": np.array([1, np.nan, np.inf, 0, 3], "f2")}, "step": 7}


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tc.save(STATE, "a.tsckpt", {"loss": float("nan"), "name": "tiny"})


def test_info(tsckpt):
    printed = tsckpt("info", "a.tsckpt")
    for line in ("tensors      3 (1 tied)", "parameters   6,405", "raw size     25.6 kB", 'name = "tiny"'):
        assert line in printed
    summary = json.loads(tsckpt("info", "a.tsckpt", "--json"))
    assert (summary["id"], summary["stored_bytes"]) == (tc.open("a.tsckpt").id, os.path.getsize("a.tsckpt"))
    assert summary["metadata"] == {"loss": "nan", "name": "tiny"}


def test_ls(tsckpt):
    lines = tsckpt("ls", "a.tsckpt").splitlines()
    assert lines[2].split()[:7] == ["model/embed", "float32", "[100,", "64]", "6,400", "25.6", "kB"]
    assert lines[3].startswith("model/head -> model/embed")
    assert lines[-1].startswith("3 tensors, 6,405 parameters")
    tree = tsckpt("ls", "a.tsckpt", "--tree").splitlines()[2:-1]
    assert [line[:6] for line in tree] == ["model/", "  embe", "  head", "  norm"]
    assert len(tsckpt("ls", "a.tsckpt", "--depth", "1").splitlines()) == 4
    (listed,) = json.loads(tsckpt("ls", "a.tsckpt", "--prefix", "model", "--select", "n*", "--json"))
    assert (listed["name"], listed["shape"], listed["raw_bytes"]) == ("norm", [5], 10)


def test_show(tsckpt):
    assert "elements 5  NaN 1  infinite 1  zero 1\nmin 0  max 3  mean 1.33333" in tsckpt(
        "show", "a.tsckpt", "model/norm"
    )
    shown = json.loads(tsckpt("show", "a.tsckpt", "model/embed[10:90:2, ..., -30:]", "--json"))
    values = EMBED[10:90:2, -30:].astype("f8")
    assert (shown["shape"], shown["values"]) == ([40, 30], values[:4, :8].tolist())
    assert (shown["mean"], shown["std"]) == pytest.approx((values.mean(), values.std()))
    assert shown["bin_counts"] == np.histogram(values, 12)[0].tolist()


@pytest.mark.parametrize("shape", [(), (0, 2), (30, 20)])
def test_show_takes_every_type(tsckpt, shape):
    tc.save({dtype.name: random_bits(dtype, shape) for dtype in ALL_TYPES}, "types.tsckpt")
    for dtype in ALL_TYPES:
        assert tsckpt("show", "types.tsckpt", dtype.name).startswith(f"{dtype.name}  {dtype.name} {list(shape)}")
        assert json.loads(tsckpt("show", "types.tsckpt", dtype.name, "--json"))["count"] == np.prod(shape)


def test_convert_verify_and_diff(tsckpt):
    assert tsckpt("convert", "a.tsckpt", "b.zarr", "--codec", "lz4", "--chunk-size", "4KiB").startswith("Wrote b.zarr")
    assert_same(tc.load("b.zarr"), STATE)
    assert tc.open("b.zarr")["model/embed"].chunks == (15, 64)
    assert tsckpt("verify", "b.zarr").startswith("OK: 3 tensors")
    assert tsckpt("diff", "a.tsckpt", "b.zarr") == "Equal: 3 tensors.\n"
    tc.save({"model": {"embed": -EMBED}, "step": 8}, "c.tsckpt")
    assert "changed   model/embed  100% of elements" in tsckpt("diff", "a.tsckpt", "c.tsckpt", status=1)
    assert json.loads(tsckpt("diff", "a.tsckpt", "c.tsckpt", "--json", status=1))["values"] == ["step"]
    damage_chunk("c.tsckpt", "model/embed")
    assert "'model/embed'" in tsckpt("verify", "c.tsckpt", status=1)
    assert json.loads(tsckpt("verify", "c.tsckpt", "--json", status=1))["problems"][0]["tensor"] == "model/embed"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("info a.tsckp", 3, "Did you mean 'a.tsckpt'"),
        ("show a.tsckpt model/embd", 3, "Did you mean 'model/embed'"),
        ("show a.tsckpt model/embed[100]", 2, "out of bounds"),
        ("show a.tsckpt model/embed[::0]", 2, "step cannot be zero"),
        ("show a.tsckpt model/embed[exit()]", 2, "is not an integer"),
        ("convert a.tsckpt b.tsckpt --codec zip", 2, "Unknown codec"),
        ("convert a.tsckpt b.tsckpt --chunk-size lots", 2, "is not a size"),
        ("convert a.tsckpt a.tsckpt/b", 3, "A part of the path is a file"),
        ("ls", 2, "Missing argument"),
        ("ls cut.tsckpt", 1, "cut short"),
    ],
)
def test_a_mistake_gives_a_message_and_a_status(tsckpt, arguments, status, message):
    Path("cut.tsckpt").write_bytes(Path("a.tsckpt").read_bytes()[:5000])
    printed = tsckpt(*arguments.split(), status=status)
    assert (message in printed, "Traceback" in printed) == (True, False)


def test_names_print_as_text(tsckpt):
    name = "[bold red]x[/]\x1b[2J\r\n\u202e\ud800:smile:"
    tc.save({name: np.ones(2)}, "b.tsckpt", {name: name})
    for arguments, status in (
        (["ls", "b.tsckpt"], 0),
        (["info", "b.tsckpt"], 0),
        (["show", "b.tsckpt", name], 0),
        (["diff", "a.tsckpt", "b.tsckpt"], 1),
        (["show", "b.tsckpt", name[1:]], 3),
    ):
        printed = tsckpt(*arguments, status=status)
        assert r"[bold red]x[/]\x1b[2J\r\n\u202e\ud800:smile:" in printed
        assert printed.replace("\n", "").isprintable()
    assert json.loads(tsckpt("ls", "b.tsckpt", "--json"))[0]["name"] == name


def test_the_installed_command_draws_a_bar_on_a_terminal_only():
    command = [Path(sys.executable).with_name("tsckpt"), "convert", "a.tsckpt", "b.tsckpt"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    leader, follower = pty.openpty()
    with open(leader, "rb", buffering=0) as screen, open(follower, "wb") as terminal:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
        assert b"Saving" in screen.read(4096)


@pytest.mark.parametrize("flags", [[], ["-u"]], ids=["buffered", "unbuffered"])
def test_output_that_cannot_be_written_is_not_taken_for_damage(tmp_path, flags):
    tc.save({"w": np.ones(3)}, tmp_path / "a")
    command = [sys.executable, *flags, "-m", "tensorstore_ckpt", "verify", tmp_path / "a"]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed, open("/dev/full", "wb") as full:
        statuses = [subprocess.run(command, stdout=output, stderr=output).returncode for output in (closed, full)]
    assert statuses == [141, 3]
