"""How each format saves, loads and reads one tensor. Every save ends flushed, every load with all bytes in memory."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
import safetensors.numpy
import safetensors.torch
import tensorstore
import torch
import zarr
from zipnn import ZipNN

import tensorstore_ckpt as tc
from tensorstore_ckpt.format.grid import row_grid

from .measure import flush
from .models import State, as_numpy, cloned


def _chunks(array: Any) -> tuple[int, ...]:
    """The peers with chunks get ours."""
    return row_grid(array.shape, array.itemsize).chunks


class Contender(ABC):
    name: str
    file: str

    def prepare(self, state: State) -> State:
        """The state as this contender takes it. It is not timed."""
        return as_numpy(state, np.uint16)

    @abstractmethod
    def save(self, state: State, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> State: ...

    @abstractmethod
    def read_one(self, path: Path, name: str) -> Any: ...


class Ours(Contender):
    def __init__(self, name: str, file: str, **options: Any) -> None:
        self.name, self.file, self._options = name, file, options

    def prepare(self, state: State) -> State:
        return as_numpy(state)

    def save(self, state: State, path: Path) -> None:
        tc.save(state, path, **self._options)

    def load(self, path: Path) -> State:
        return tc.load(path)

    def read_one(self, path: Path, name: str) -> Any:
        with tc.open(path) as checkpoint:
            return checkpoint[name][...]


class SafetensorsDefault(Contender):
    name, file = "safetensors, NumPy default", "numpy.safetensors"

    def prepare(self, state: State) -> State:
        return as_numpy(state)

    def save(self, state: State, path: Path) -> None:
        safetensors.numpy.save_file(state, path)
        flush(path)

    def load(self, path: Path) -> State:
        return safetensors.numpy.load_file(path)

    def read_one(self, path: Path, name: str) -> Any:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name)


class SafetensorsFastest(Contender):
    name, file = "safetensors, torch with pread", "torch.safetensors"

    def prepare(self, state: State) -> State:
        return state

    def save(self, state: State, path: Path) -> None:
        safetensors.torch.save_file(state, path)
        flush(path)

    def load(self, path: Path) -> State:
        return safetensors.torch.load_file(path, backend="pread")

    def read_one(self, path: Path, name: str) -> Any:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            return file.get_tensor(name)


class TorchSave(Contender):
    name, file = "torch.save", "state.pt"

    def prepare(self, state: State) -> State:
        return state

    def save(self, state: State, path: Path) -> None:
        torch.save(state, path)
        flush(path)

    def load(self, path: Path) -> State:
        return torch.load(path, weights_only=True)

    def read_one(self, path: Path, name: str) -> Any:
        return torch.load(path, weights_only=True, mmap=True)[name].clone()


class ZipNNFile(Contender):
    """Its frames end to end, then their offsets: the least that any container could add."""

    name, file = "ZipNN", "state.znn"

    def prepare(self, state: State) -> State:
        return cloned(state)  # It overwrites its input.

    def save(self, state: State, path: Path) -> None:
        coder, ranges = ZipNN(input_format="torch"), {}
        with path.open("wb") as file:
            for name, tensor in state.items():
                ranges[name] = (file.tell(), file.write(coder.compress(tensor)))
            file.write(file.write(json.dumps(ranges).encode()).to_bytes(8, "little"))
        flush(path)

    def _read(self, path: Path, names: list[str] | None) -> State:
        coder, state = ZipNN(input_format="torch"), {}
        with path.open("rb") as file:
            file.seek(-8, 2)
            length = int.from_bytes(file.read(8), "little")
            file.seek(-8 - length, 2)
            ranges = json.loads(file.read(length))
            for name in names or ranges:
                file.seek(ranges[name][0])
                state[name] = coder.decompress(file.read(ranges[name][1]))
        return state

    def load(self, path: Path) -> State:
        return self._read(path, None)

    def read_one(self, path: Path, name: str) -> Any:
        return self._read(path, [name])[name]


class ZarrPython(Contender):
    name, file = "zarr-python, Blosc zstd", "stock.zarr"

    def save(self, state: State, path: Path) -> None:
        group = zarr.create_group(path)
        for name, array in state.items():
            blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", typesize=array.itemsize)
            group.create_array(name, data=array, chunks=_chunks(array), compressors=blosc)
        flush(path)

    def load(self, path: Path) -> State:
        return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}

    def read_one(self, path: Path, name: str) -> Any:
        return zarr.open_array(path / name, mode="r")[...]


class H5py(Contender):
    name, file = "h5py, Blosc zstd", "stock.h5"

    def save(self, state: State, path: Path) -> None:
        with h5py.File(path, "w") as file:
            for name, array in state.items():
                file.create_dataset(name, data=array, chunks=_chunks(array), **hdf5plugin.Blosc("zstd", 1))
        flush(path)

    def load(self, path: Path) -> State:
        with h5py.File(path) as file:
            return {name: dataset[...] for name, dataset in file.items()}

    def read_one(self, path: Path, name: str) -> Any:
        with h5py.File(path) as file:
            return file[name][...]


class TensorStore(Contender):
    name, file = "TensorStore, zstd", "tensorstore.zarr"

    @staticmethod
    def _open(path: Path, **options: Any) -> Any:
        metadata = {"metadata": options.pop("metadata")} if options else {}
        return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path.absolute()}/"} | metadata, **options)

    def save(self, state: State, path: Path) -> None:
        opening = {
            name: self._open(
                path / name,
                metadata={"codecs": ["bytes", {"name": "zstd", "configuration": {"level": 1}}]},
                chunk_layout=tensorstore.ChunkLayout(chunk_shape=_chunks(array)),
                dtype=array.dtype,
                shape=array.shape,
                create=True,
            )
            for name, array in state.items()
        }
        for write in [store.result().write(state[name]) for name, store in opening.items()]:
            write.result()  # It flushes each file by itself.

    def load(self, path: Path) -> State:
        opening = {folder.name: self._open(folder) for folder in path.iterdir()}
        reading = {name: store.result().read() for name, store in opening.items()}
        return {name: read.result() for name, read in reading.items()}

    def read_one(self, path: Path, name: str) -> Any:
        return self._open(path / name).result().read().result()


OURS = Ours("**ours, single file**", "state.tsckpt")
OURS_DIRECTORY = Ours("ours, directory", "state.zarr")
OURS_HDF5 = Ours("ours, HDF5", "state.h5")
OURS_RAW = Ours('ours, `codec="none"`', "none.tsckpt", codec="none")
SAFETENSORS = SafetensorsDefault()
FASTEST = SafetensorsFastest()
ZIPNN = ZipNNFile()
ZARR = ZarrPython()
H5PY = H5py()
CONTENDERS = (
    OURS,
    SAFETENSORS,
    FASTEST,
    ZIPNN,
    OURS_RAW,
    OURS_DIRECTORY,
    OURS_HDF5,
    TorchSave(),
    ZARR,
    H5PY,
    TensorStore(),
)
