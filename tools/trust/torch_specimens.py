"""Small files of the real torch: `python -m tools.trust.torch_specimens FOLDER`. The fuzzer itself imports no torch."""

from __future__ import annotations

import argparse
import collections
import datetime
import io
import pickle
import struct
import sys
import tarfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch


class TwoTensor(torch.Tensor):
    """The least subclass that wraps other tensors."""

    def __new__(cls, a: torch.Tensor, b: torch.Tensor) -> TwoTensor:
        tensor = torch.Tensor._make_wrapper_subclass(cls, a.shape, dtype=a.dtype)
        tensor.a, tensor.b = a, b
        return tensor

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["a", "b"], None

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, torch.Tensor], *ignored: object) -> TwoTensor:
        return cls(**parts)

    @classmethod
    def __torch_dispatch__(cls, *ignored: object) -> Any:
        return NotImplemented


def tar_of(storage: np.ndarray, view: tuple[int, ...], tensors_by_key: dict[int, Any], state: Any) -> bytes:
    """As torch 0.1 wrote it. `state` has the key of each tensor in its place."""

    def dumps(*values: Any) -> bytes:
        return b"".join(pickle.dumps(value, 2) for value in values)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return str(value) if type(value) is int and value in tensors_by_key else None

    Pickler(pickled := io.BytesIO(), 2).dump(state)
    members = {"sys_info": dumps({"protocol_version": 1000}), "pickle": pickled.getvalue()}
    members["tensors"] = dumps(len(tensors_by_key)) + b"".join(
        dumps((key, whole, torch.FloatTensor))
        + struct.pack(f"<q{2 * len(shape) + 1}q", len(shape), *shape, *steps, start)
        for key, (whole, start, shape, steps) in tensors_by_key.items()
    )
    members["storages"] = dumps(1, (1, "cuda:0", torch.FloatStorage)) + struct.pack("<q", len(storage))
    members["storages"] += storage.tobytes() + dumps([view])
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def _states() -> list[Any]:
    whole, waves = torch.arange(12.0).view(3, 4), torch.ones(2, dtype=torch.complex64)
    moment = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    return [
        {"model": torch.nn.Linear(2, 1).state_dict(), "views": [whole, whole.T[1:], whole, waves.conj()]},
        [whole.to_sparse(), whole.to_sparse_csr(), torch.zeros(2, 2).byte().view(torch.float4_e2m1fn_x2).T],
        [torch.quantize_per_channel(whole, torch.ones(3), torch.arange(3), 0, torch.qint8), TwoTensor(waves, waves)],
        [np.eye(2, dtype=">f4").T, np.array(["a"]), np.int8(1), torch.half, torch.device("cpu"), torch.Size([1])],
        [collections.deque([1], 2), {(1, b"a"): {2}}, range(3), argparse.Namespace(a=Path("b")), moment, 1j],
        {"w": torch.nn.Parameter(whole), "callbacks": {torch.nn.ReLU: 1}, "module": torch.nn.Identity()},
    ]


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    for number, state in enumerate(_states()):
        for protocol in (2, 5):
            torch.save(state, folder / f"{number}-{protocol}.zip", pickle_protocol=protocol)
    for protocol in (0, 2):
        torch.save(_states()[0], folder / f"{protocol}.stream", pickle, protocol, _use_new_zipfile_serialization=False)
    tar = tar_of(np.arange(6, dtype="f4"), (2, 1, 1, 4), {10: (2, 0, (2, 2), (1, 2))}, {"w": 10})
    (folder / "old.tar").write_bytes(tar.rstrip(b"\0") + bytes(512))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
