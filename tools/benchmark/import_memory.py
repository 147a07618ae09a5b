"""Memory for converting 2 GB from each of several other formats into ours, each in a new process."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tensorstore_ckpt as tc

from . import report
from .measure import in_new_process, memory_bytes, remove

_COLUMNS = 4096
# 2.1 GB of fp32: one tensor of 268 MB, and 27 of 67 MB.
_ROWS = (16384, *[4096] * 27)
_LARGEST = max(_ROWS) * _COLUMNS * 4
_TARGET_BYTES = 200_000_000


def _tensor(number: int) -> np.ndarray:
    return np.random.default_rng(number).standard_normal((_ROWS[number], _COLUMNS), np.float32) * 0.02


def _state() -> dict[str, np.ndarray]:
    return {f"layer{number}": _tensor(number) for number in range(len(_ROWS))}


def _orbax(folder: Path, **layout: bool) -> Path:
    import orbax.checkpoint as ocp

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save((folder / "state").resolve(), _state())
    return folder / "state"


def _gguf(folder: Path) -> Path:
    import gguf

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    # A vocabulary as large as Llama 3's.
    writer.add_token_list([f"token{number}" for number in range(128_256)])
    writer.add_token_merges([f"token {number}" for number in range(280_147)])
    for name, array in _state().items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def _keras(folder: Path, name: str) -> Path:
    os.environ.update(KERAS_BACKEND="numpy", KERAS_HOME=str(folder / "home"))
    import keras

    model = keras.Model()
    model.built = True
    for number, rows in enumerate(_ROWS):
        model.add_weight((rows, _COLUMNS), "zeros").assign(_tensor(number))
    (model.save if name.endswith(".keras") else model.save_weights)(folder / name)
    return folder / name


def _torch(folder: Path) -> Path:
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in _state().items()}, folder / "model.pt")
    return folder / "model.pt"


def _deepspeed(folder: Path, stage: int) -> Path:
    from ..deepspeed_job import Setup, save_untrained
    from ..gloo_ranks import on_ranks

    on_ranks(2, save_untrained, folder, Setup("zero", stage), _state)
    return folder / "zero"


# Each writes `_state` into a folder with the format's own library, and returns what to open.
_MAKERS: dict[str, Callable[[Path], Path]] = {
    "Orbax, OCDBT and Zarr 2": partial(_orbax, use_ocdbt=True, use_zarr3=False),
    "Orbax, folders and Zarr 3": partial(_orbax, use_ocdbt=False, use_zarr3=True),
    "GGUF": _gguf,
    "Keras, `.keras`": partial(_keras, name="model.keras"),
    "Keras, `.weights.h5`": partial(_keras, name="model.weights.h5"),
    "torch, `.pt`": _torch,
    "DeepSpeed ZeRO 2, from 2 ranks": partial(_deepspeed, stage=2),
    "DeepSpeed ZeRO 3, from 2 ranks": partial(_deepspeed, stage=3),
}
# Orbax compresses a tensor as one piece, so there the largest is allowed on top of the target.
_WHOLE_TENSORS = ("Orbax",)


def _convert(source: Path, target: Path) -> int:
    tc.convert(source, target)
    return memory_bytes("VmHWM")


def _checksums(path: Path) -> list[int]:
    """In no order, since each format has its own names."""
    with tc.open(path, "numpy") as checkpoint:
        return sorted(zlib.crc32(array) for _, array in checkpoint.stream())


def run(folder: Path, rounds: int) -> None:
    theirs, ours, peaks = folder / "theirs", folder / "ours.tsckpt", {}
    expected = sorted(zlib.crc32(_tensor(number)) for number in range(len(_ROWS)))
    for name, make in _MAKERS.items():
        theirs.mkdir()
        peaks[name] = in_new_process(_convert, in_new_process(make, theirs), ours)
        assert _checksums(ours) == expected, name
        remove(theirs)
        remove(ours)
    total = sum(_ROWS) * _COLUMNS * 4
    report.table(
        f"Memory for converting {total / 1e9:.1f} GB of fp32 whose largest tensor has {report.megabytes(_LARGEST)}",
        ["Source", "Peak of the whole process"],
        [[name, report.megabytes(peak)] for name, peak in peaks.items()],
    )
    beyond = max(peak - _LARGEST * name.startswith(_WHOLE_TENSORS) for name, peak in peaks.items())
    report.targets([("Peak, less one tensor for Orbax, MB", beyond / 1e6, _TARGET_BYTES / 1e6)])
