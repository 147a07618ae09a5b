"""What a user does with the package: `python job.py SPEC_FOLDER`, in an empty folder. It needs no optional package."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import tensorstore_ckpt as tc
from tensorstore_ckpt.cli.main import main as tsckpt

SUFFIXES = (".tsckpt", ".zarr", ".h5")


def state_at(step: int) -> dict[str, Any]:
    """Each step moves the weights a little, as training does."""
    start, direction = np.random.default_rng(0).normal(0, 0.02, (2, 1200, 512))
    weights = start + 1e-3 * step * direction
    model = {"embed": weights.astype(ml_dtypes.bfloat16), "head": weights[:300].astype("float32")}
    return {"model": model | {"ids": np.arange(1000)}, "step": step}


def assert_same(found: Any, expected: Any) -> None:
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key, value in expected.items():
            assert_same(found[key], value)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert found == expected


def save_and_read(suffix: str) -> None:
    state = state_at(0)
    for codec in ("auto", "zstd", "lz4", "gzip", "none"):
        path = codec + suffix
        report = tc.save(state, path, {"codec": codec}, codec=codec)
        assert codec != "auto" or report.stored_bytes < 0.85 * report.raw_bytes
        assert_same(tc.load(path), state)
        assert tc.verify(path).ok
        with tc.open(path) as checkpoint:
            assert checkpoint.metadata == {"codec": codec}
            assert_same(checkpoint["model/embed"][1190:, 7], state["model"]["embed"][1190:, 7])
    assert_same(tc.load("none" + suffix, mmap=True), state)
    delta = tc.save(state_at(1), "delta" + suffix, base="auto" + suffix)
    assert delta.residual_bytes > 0
    assert delta.stored_bytes < 0.5 * delta.raw_bytes
    assert_same(tc.load("delta" + suffix), state_at(1))


def overwrite(suffix: str, swaps_directories: bool) -> None:
    path, expected = "twice" + suffix, state_at(1)
    tc.save(state_at(0), path)
    if suffix == ".zarr" and not swaps_directories:
        assert "Save a single file" in refusal(tc.save, state_at(1), path)
        expected = state_at(0)
    else:
        tc.save_async(expected, path).result()
    assert_same(tc.load(path), expected)


def refusal(function: Any, *arguments: Any, **options: Any) -> str:
    try:
        function(*arguments, **options)
    except tc.CheckpointError as error:
        return str(error)
    raise AssertionError(f"{function.__name__} took {arguments!r:.200}")


def train() -> None:
    with tc.CheckpointManager("run", keep_last=2, delta=True, background=True) as run:
        assert "has a writer already" in refusal(tc.CheckpointManager, "run")
        for step in range(1, 6):
            run.save(step, state_at(step), metrics={"loss": 1 / step})
    with tc.CheckpointManager("run", keep_last=1, delta=False) as run:
        assert_same(run.load(), state_at(5))
        run.save(6, state_at(6))
        assert list(run.steps) == [6]


def convert() -> None:
    model = state_at(0)["model"]
    tc.convert("auto.tsckpt", "model.safetensors", prefix="model")
    data = Path("model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    first, last = json.loads(data[8:start])["embed"]["data_offsets"]
    assert data[start:][first:last] == model["embed"].tobytes()
    tc.convert("model.safetensors", "model.tsckpt")
    assert_same(tc.load("model.tsckpt"), model)


def use_the_other_libraries() -> None:
    """Each of these is a dependency that only some files need."""
    import h5py
    import hdf5plugin
    import zarr

    head = state_at(1)["model"]["head"]
    with tc.open("delta.tsckpt") as checkpoint:
        assert_same(zarr.open_group(checkpoint.zarr_store(), mode="r")["model/head"][:], head)
    zarr.open_group("plain.zarr", mode="w").create_array("w", data=head)
    with h5py.File("plain.h5", "w") as file:
        file.create_dataset("w", data=head, **hdf5plugin.Zstd())
    for path in ("plain.zarr", "plain.h5"):
        assert_same(tc.load(path), {"w": head})
    tc.convert("plain.h5", "w.b2nd")
    assert_same(tc.load("w.b2nd"), {"w": head})


def command(*arguments: str, status: int = 0) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        try:
            tsckpt(list(arguments))
        except SystemExit as end:
            found = end.code
    assert found == status, printed.getvalue()
    return printed.getvalue()


def run_commands() -> None:
    assert "estimate" in command("--help")
    assert "embed" in command("ls", "auto.zarr", "--tree")
    assert "999" in command("show", "auto.h5", "model/ids[990:]")
    assert "loss" in command("log", "run")
    command("convert", "delta.zarr", "whole.tsckpt")
    command("diff", "whole.tsckpt", "delta.h5")
    command("diff", "whole.tsckpt", "auto.h5", status=1)
    command("ls", status=2)
    data = bytearray(Path("whole.tsckpt").read_bytes())
    data[len(data) // 3] ^= 1
    Path("damaged.tsckpt").write_bytes(data)
    assert "model/embed" in command("verify", "damaged.tsckpt", status=1)


def read_whole(path: Path) -> tuple[str | None, list[str], Any]:
    with tc.open(path) as checkpoint:
        digests = [hashlib.sha256(array.tobytes()).hexdigest() for _, array in checkpoint.stream()]
        return checkpoint.id, digests, checkpoint.tree


def read_conformance_files(folder: Path) -> int:
    cases = json.loads((folder / "cases.json").read_bytes())
    if not hasattr(ml_dtypes, "complex32"):  # It came with 0.6.
        cases["valid"] = [case for case in cases["valid"] if not case["file"].endswith("types.tsckpt")]
    for case in cases["valid"]:
        expected = case["id"], [tensor["sha256"] for tensor in case["tensors"]]
        assert read_whole(folder / case["file"])[:2] == expected, case["file"]
    for case in cases["invalid"]:
        refusal(read_whole, folder / case["file"])
    return len(cases["valid"]) + len(cases["invalid"])


def main(spec: Path, swaps_directories: bool = True) -> None:
    for suffix in SUFFIXES:
        save_and_read(suffix)
        overwrite(suffix, swaps_directories)
    train()
    convert()
    use_the_other_libraries()
    run_commands()
    assert not list(Path().rglob("*.tmp"))
    files = sum(read_conformance_files(listing.parent) for listing in spec.glob("**/cases.json"))
    assert files
    print(f"the main job and {files} conformance files")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
