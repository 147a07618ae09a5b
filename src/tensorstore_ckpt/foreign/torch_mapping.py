"""Finds where in its file each tensor that torch has mapped lies.

Read by range, it then takes no resident memory, can be mapped on its own, and gives an error if the file shrinks.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple
from zipfile import ZipFile

from ..arrays.array import MemoryArray
from ..arrays.flat import FileArray
from ..arrays.tensor_data import TensorData
from ..containers.zip_directory import ZipDirectory
from ..format.tree import leaves
from ..storage.files import File, FileCursor


class Mapped(NamedTuple):
    file: File
    # The address of the file's first byte.
    start: int


def _storages(state: Any) -> set[tuple[int, int]]:
    """The address and size of the memory behind each plain tensor."""
    torch = sys.modules["torch"]
    tensors = [leaf for _, leaf in leaves(state) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and tensor.is_cpu]
    return {(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes()}


def find_mapping(file: File, state: Any) -> Mapped | None:
    """None unless the storages of `state` lie in memory exactly as all the records do in the file."""
    directory = ZipDirectory(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in ZipFile(FileCursor(file)).infolist()}
    if "byteorder" in entries and entries["byteorder"].file_size != len("little"):  # torch swaps them in memory.
        return None
    records = sorted(
        (directory.locate(entry.filename)[1], entry.file_size)
        for name, entry in entries.items()
        if name.startswith("data/") and entry.file_size
    )
    storages = sorted(_storages(state))
    start = storages[0][0] - records[0][0] if storages and records else 0
    return Mapped(file, start) if start and [(at - start, size) for at, size in storages] == records else None


def in_file(mappings: list[Mapped], data: TensorData) -> TensorData:
    """The same tensor as a range of its file, if it is one."""
    array = data.arrays[0]
    if data.kind.encoding is None and isinstance(array, MemoryArray) and array.carrier.flags.c_contiguous:
        for file, start in mappings:
            offset = array.carrier.ctypes.data - start
            if array.nbytes and 0 <= offset <= file.size - array.nbytes:
                return data._replace(arrays=(FileArray(file, offset, array.shape, array.dtype),))
    return data
