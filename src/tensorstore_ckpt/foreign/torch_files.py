"""Files from `torch.save`, alone or as shards."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import numpy as np

from ..errors import CheckpointWarning, ReplacedError, UnsupportedError, damaged
from ..format.limits import MAX_NESTING
from ..format.tree import Keys, children, location, rebuild
from ..storage.files import File, FileCursor, LocalFile
from .foreign import listed, unreadable
from .foreign_source import ForeignSource, StateSource
from .shards import misplaced
from .torch_mapping import Mapped, find_mapping, in_file
from .torch_pickle import load_weights
from .zip_files import zip_names

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_legacy_torch(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head


def is_torch_archive(names: list[str]) -> bool:
    return any(name.partition("/")[2] == "data.pkl" for name in names)


def _load(file: File, mappings: list[Mapped]) -> Any:
    """Adds to `mappings` where torch has mapped the file, if it has."""
    head, mapped = file.head(), False
    if not is_legacy_torch(head):
        if not head.startswith(b"PK\x03\x04") or not is_torch_archive(names := zip_names(file)):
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
        mapped = stored and file.path is not None and not file.remote and not file.path.endswith(".safetensors")
    state = load_weights(file, mapped)
    if mapped and file.path and LocalFile(file.path).version != file.version:
        raise ReplacedError(f"{file.label!r} was replaced while it was being opened. Open it again.")
    as_text: list[str] = []
    state = storable(state, (), as_text, file.label)
    if mapped and (mapping := find_mapping(file, state)):
        mappings.append(mapping)
    if as_text:
        message = f"In {file.label!r}, torch's types and devices are read as their names: {listed(as_text)}."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    return state


def storable(value: Any, keys: Keys, as_text: list[str], label: str) -> Any:
    """What torch loaded, with only values that a state may hold. `as_text` gains the places that became names."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.dtype | torch.device):
        as_text.append(location("state", keys))
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        return value.tolist()
    items = children(value)
    if items is None:
        return value
    if len(keys) > MAX_NESTING:
        raise UnsupportedError(f"{label!r} contains itself, or is nested over {MAX_NESTING} deep. Flatten its state.")
    return rebuild(value, [(key, storable(child, (*keys, key), as_text, label)) for key, child in items])


class _TorchSource(StateSource):
    def __init__(self, label: str, files: list[File], state: Any, mappings: list[Mapped]) -> None:
        super().__init__("torch", label, files, state)
        self._tensors = [in_file(mappings, data) for data in self._tensors]


def open_torch(file: File) -> ForeignSource:
    mappings: list[Mapped] = []
    return _TorchSource(file.label, [file], _load(file, mappings), mappings)


def open_torch_shards(label: str, shards: dict[str, File], weight_map: dict[str, str]) -> ForeignSource:
    mappings: list[Mapped] = []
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
