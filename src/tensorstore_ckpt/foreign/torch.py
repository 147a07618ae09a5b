"""Files of `torch.save`, alone or as model shards. Writing one takes all its tensors in memory."""

from __future__ import annotations

import contextlib
import datetime
import io
import pickle
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple
from zipfile import ZIP_STORED, ZipFile

import numpy as np

from ..arrays.array import MemoryArray
from ..arrays.flat import FileArray
from ..arrays.tensor_data import TensorData
from ..containers.zip_reader import ZipDirectory
from ..errors import CheckpointError, ReplacedError, UnsupportedError, damaged, naming_tensor
from ..format.composites import SUBCLASS, Composite
from ..format.limits import MAX_NESTING
from ..format.tree import (
    Children,
    Keys,
    TensorRef,
    is_named_tuple,
    leaves,
    location,
    map_tree,
    nodes,
    rebuild,
    tensor_name,
)
from ..format.values import EnumMember
from ..frameworks.base import Recipe
from ..frameworks.registry import framework_named
from ..state.reviving import revived
from ..storage.files import File, FileCursor
from ..storage.local.files import LocalFile
from .export import Entry, ExportJob
from .model_files import TORCH_NAME, misplaced
from .model_folder import split_into_model_shards, write_model_folder
from .source import ForeignSource, StateSource
from .torch_pickle import load_weights
from .unreadable import library, listed, unreadable
from .zip_files import is_zip, zip_names

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, range, np.dtype)


class _Mapped(NamedTuple):
    """A file that torch has mapped. We read its tensors by range instead: they then take no resident memory, can be
    mapped on their own, and give an error if the file shrinks."""

    file: File
    # The address of the file's first byte.
    start: int


def _storages(state: Any) -> set[tuple[int, int]]:
    """The address and size of the memory behind each plain tensor."""
    torch = sys.modules["torch"]
    tensors = [leaf for _, leaf in leaves(state) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and tensor.is_cpu]
    return {(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes()}


def _find_mapping(file: File, state: Any) -> _Mapped | None:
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
    return _Mapped(file, start) if start and [(at - start, size) for at, size in storages] == records else None


def _in_file(mappings: list[_Mapped], data: TensorData) -> TensorData:
    """The same tensor as a range of its file, if it is one."""
    array = data.arrays[0]
    if data.kind.encoding is None and isinstance(array, MemoryArray) and array.carrier.flags.c_contiguous:
        for file, start in mappings:
            offset = array.carrier.ctypes.data - start
            if array.nbytes and 0 <= offset <= file.size - array.nbytes:
                return data._replace(arrays=(FileArray(file, offset, array.shape, array.dtype),))
    return data


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head


def _is_archive(names: list[str]) -> bool:
    return any(name.partition("/")[2] == "data.pkl" for name in names)


def detects(file: File, head: bytes) -> bool:
    return _is_archive(zip_names(file)) if is_zip(head) else _is_legacy(head)


def _load(file: File, mappings: list[_Mapped]) -> Any:
    """Adds to `mappings` where torch has mapped the file, if it has."""
    head, mapped = file.head(), False
    if not _is_legacy(head):
        if not head.startswith(b"PK\x03\x04") or not _is_archive(names := zip_names(file)):
            raise unreadable(file)
        if any(name.partition("/")[2] == "constants.pkl" for name in names):
            raise UnsupportedError(
                f"{file.label!r} is a TorchScript program, which needs code. If you trust it, "
                "pass torch.jit.load(...).state_dict() to tensorstore_ckpt.save."
            )
        # torch would map the compressed bytes of an archive that was zipped again, and take them for values.
        entries = ZipFile(FileCursor(file)).infolist()
        stored = all(entry.compress_type == ZIP_STORED for entry in entries if "/data/" in entry.filename)
        # It maps only by path, and takes a path with this suffix for another format.
        mapped = stored and file.path is not None and not file.is_remote and not file.path.endswith(".safetensors")
    state = load_weights(file, mapped)
    if mapped and file.path and LocalFile(file.path).version != file.version:
        raise ReplacedError(f"{file.label!r} was replaced while it was being opened. Open it again.")
    state = storable(state, (), file.label)
    if mapped and (mapping := _find_mapping(file, state)):
        mappings.append(mapping)
    return state


def storable(state: Any, keys: Keys, label: str) -> Any:
    """What torch loaded, with only values that a state may hold."""

    def plain(keys: Keys, leaf: Any) -> Any:
        if len(keys) > MAX_NESTING + 1:
            raise RecursionError
        return leaf.tolist() if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU" else leaf

    try:
        return map_tree(plain, state, keys=keys)
    except RecursionError:
        raise UnsupportedError(
            f"{label!r} contains itself, or is nested over {MAX_NESTING} deep. Flatten its state."
        ) from None


class _TorchSource(StateSource):
    def __init__(self, label: str, files: list[File], state: Any, mappings: list[_Mapped]) -> None:
        super().__init__("torch", label, files, state)
        self._mappings = mappings

    def tensor(self, index: int) -> TensorData:
        return _in_file(self._mappings, super().tensor(index))


def read(file: File, path: str | None) -> ForeignSource:
    mappings: list[_Mapped] = []
    return _TorchSource(file.label, [file], _load(file, mappings), mappings)


def read_model_shards(label: str, shards: dict[str, File], weight_map: dict[str, str]) -> ForeignSource:
    mappings: list[_Mapped] = []
    parts = {shard: _load(file, mappings) for shard, file in shards.items()}
    for shard, part in parts.items():
        if not isinstance(part, Mapping):
            raise damaged(label, f"its shard {shard!r} holds no state dict")
    state = {}
    for name, shard in weight_map.items():
        if name not in parts[shard]:
            raise misplaced(label, name, shards[shard], list(map(str, parts[shard])))
        state[name] = parts[shard][name]
    state |= {name: value for part in parts.values() for name, value in part.items() if name not in state}
    return _TorchSource(label, list(shards.values()), state, mappings)


def _recipe(entry: Entry) -> Recipe:
    try:
        return framework_named("torch").recipe(entry.data, None, None)
    except UnsupportedError as error:
        raise naming_tensor(error, "read", entry.name) from None


def _prepare(job: ExportJob) -> None:
    library("torch", job.path)
    for entry in job.entries:  # Refuses a type that torch lacks.
        _recipe(entry)
    job.leave_out_metadata()
    others = [entry.name for entry in job.entries if entry.extra().framework != "torch"]
    if 0 < len(others) < len(job.entries):
        job.warn(f"NumPy and JAX arrays become torch tensors: {listed(others)}")


def _read_entries(job: ExportJob, entries: list[Entry]) -> dict[str, Any]:
    values = job.read_whole((entry.name, _recipe(entry)) for entry in entries if entry.tied_to is None)
    job.progress.advance(sum(entry.nbytes for entry in entries if entry.tied_to is None))
    return {e.name: values[e.name if e.tied_to is None else job.entries[e.tied_to].name] for e in entries}


def _picklable(branch: Any, items: Children) -> Any:
    """Of a named tuple or a tensor's subclass we know only the name, and a pickle needs its class."""
    if type(branch) is Composite and branch.kind == SUBCLASS:
        return dict(items)
    if isinstance(branch, deque):
        return [value for _, value in items]
    items = [(_simplified(key), value) for key, value in items]
    return dict(items) if is_named_tuple(branch) else rebuild(branch, items)


def _simplified(value: Any) -> Any:
    """What stands for a value that `torch.load` would refuse. Any other is returned itself."""
    if isinstance(value, EnumMember):
        return value.name
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, set | frozenset) and any(_simplified(member) is not member for member in value):
        return type(value)(map(_simplified, value))
    return str(value) if isinstance(value, _AS_TEXT) else value


def _warn_of_changes(job: ExportJob) -> None:
    changes: dict[str, list[str]] = {}
    for keys, node, _ in nodes(job.tree):
        if is_named_tuple(node):
            change = "each named tuple becomes a dict"
        elif type(node) is Composite and node.kind == SUBCLASS:
            change = "each tensor of a subclass becomes a dict of its inner tensors, without its settings"
        elif isinstance(node, deque):
            change = "each deque becomes a list"
        elif any(_simplified(value) is not value for value in (node, *keys[-1:])):
            change = "enums, times, ranges and NumPy types become text, and a BytesIO becomes bytes"
        else:
            continue
        changes.setdefault(change, []).append(location("state", keys))
    for change, locations in changes.items():
        job.warn(f"{change}: {listed(locations)}")


def _save(job: ExportJob, state: Any, output: io.FileIO) -> None:
    torch = library("torch", job.path)
    with io.BufferedWriter(output) as file:  # Given a path, torch would put the temporary name into the archive.
        try:
            torch.save(state, file)
        except pickle.PicklingError as error:
            raise job.refusal(f"one of the plain values ({error})", "Choose another format.") from None
        except RuntimeError as error:  # torch hides a failed write behind its attempt to end the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    if any(not isinstance(leaf, torch.Tensor) for _, leaf in leaves(state)):
        _check_loadable(job, str(output.name))


def _check_loadable(job: ExportJob, path: str) -> None:
    try:
        with contextlib.closing(LocalFile(path, job.path)) as written:
            load_weights(written, mapped=True, trusted=True)
    except CheckpointError as error:
        raise job.refusal("one of the plain values in a form that loads safely", "Choose another format.") from error
    if needed := library("torch", job.path).serialization.get_unsafe_globals_in_checkpoint(path):
        job.warn(f"some plain values need torch.serialization.safe_globals to load: {listed(sorted(needed))}")


def write(job: ExportJob) -> None:
    _prepare(job)
    with job.staged() as staged:
        values = _read_entries(job, job.entries)
        state = map_tree(
            lambda keys, leaf: values[tensor_name(keys)] if isinstance(leaf, TensorRef) else _simplified(leaf),
            job.tree,
            build=_picklable,
        )
        _warn_of_changes(job)
        _save(job, revived(state, label=job.path), staged.create_for_library())


def write_folder(job: ExportJob, max_shard_size: int | None) -> None:
    if locations := job.not_flat():
        raise job.refusal(f"{listed(locations)} in a folder, only a flat state dict", "Pick one with prefix=.")
    _prepare(job)
    shards = split_into_model_shards(job.entries, max_shard_size, keep_ties=True)
    write_model_folder(
        job, TORCH_NAME, shards, lambda entries, path: _save(job, _read_entries(job, entries), io.FileIO(path, "x"))
    )
