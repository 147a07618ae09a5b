"""The `.metadata` of torch.distributed.checkpoint. It is a pickle, so every name in it leads to an inert record."""

from __future__ import annotations

import io
import pickle
import re
from typing import Any, NamedTuple

from ..errors import CheckpointError, UnsupportedError, damaged
from ..format.dtypes import DTYPES, DType
from ..format.grid import Box, Shape
from ..format.limits import MAX_MANIFEST_BYTES, within_limits
from ..storage.files import File
from .foreign import needs_code

METADATA_NAME = ".metadata"

_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_DCP}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch.distributed._shard.sharded_tensor.metadata": {"TensorProperties", "MEM_FORMAT_ENCODING"},
    "torch.serialization": {"_get_layout"},
    **{module: {"PosixPath", "WindowsPath"} for module in ("pathlib", "pathlib._local")},
}


class Span(NamedTuple):
    """Where an item lies. Each is the output of one `torch.save`."""

    file: str
    offset: int
    length: int


class TensorItem(NamedTuple):
    dtype: DType
    shape: Shape
    shards: list[tuple[Box, Span]]


class _Record:
    state: Any = None

    def __init__(self, *ignored: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    label: str

    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return type(name, (_Record,), {})  # A new class, since a pickle can set attributes on what it names.
        if module == "torch" and (name == "Size" or name in DTYPES):
            return tuple if name == "Size" else name
        remedy = "If you trust it, load it with torch.distributed.checkpoint and save the state with tensorstore_ckpt."
        raise needs_code(self.label, f"{module}.{name}", remedy)


def read_metadata(file: File) -> list[tuple[tuple[str | int, ...], TensorItem | Span]]:
    """Each item with the keys that lead to it. A bare span holds a value that is not a tensor."""
    if file.size > MAX_MANIFEST_BYTES:
        raise UnsupportedError(f"{file.label!r} exceeds 1 GiB. It is probably not a checkpoint's metadata.")
    unpickler = _Unpickler(io.BytesIO(file.read(0, file.size).data))
    unpickler.label = file.label
    try:
        return _items(unpickler.load().state, file.label)
    except CheckpointError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise damaged(file.label, f"it is not the metadata of a checkpoint ({error!r:.200})") from None


def _items(metadata: dict[str, Any], label: str) -> list[tuple[tuple[str | int, ...], TensorItem | Span]]:
    spans = {
        (index.state["fqn"], index.state.get("offset")): _span(info.state, label)
        for index, info in metadata["storage_data"].items()
    }
    nesting = metadata.get("planner_data")
    items: list[tuple[tuple[str | int, ...], TensorItem | Span]] = []
    for name, entry in metadata["state_dict_metadata"].items():
        keys = tuple(nesting.get(name, [name]) if isinstance(nesting, dict) else [name])
        if not keys or not all(type(key) in (str, int) for key in keys):
            raise ValueError(f"the keys of {name!r}")
        is_tensor = type(entry).__name__ == "TensorStorageMetadata"
        items.append((keys, _tensor(name, entry.state, spans) if is_tensor else spans[name, None]))
    return items


def _tensor(name: str, entry: dict[str, Any], spans: dict[Any, Span]) -> TensorItem:
    shape, shards = _counts(entry["size"]), []
    for chunk in entry["chunks"]:
        offsets, sizes = _counts(chunk.state["offsets"]), _counts(chunk.state["sizes"])
        if 0 not in sizes:
            box = tuple([slice(at, at + size) for at, size, _ in zip(offsets, sizes, shape, strict=True)])
            shards.append((box, spans[name, offsets]))
    if not within_limits(shape):
        raise ValueError(f"the shape of {name!r}")
    return TensorItem(DTYPES[entry["properties"].state[0]], shape, shards)


def _counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size that is no count")
    return tuple(values)


def _span(info: dict[str, Any], label: str) -> Span:
    if info.get("transform_descriptors"):
        raise UnsupportedError(
            f"{label!r} was written with the extensions {info['transform_descriptors']!r:.100}, which we do not read. "
            "Load it with torch.distributed.checkpoint and save the state with tensorstore_ckpt."
        )
    if not re.fullmatch(r"\w[\w.-]*", info["relative_path"]):
        raise damaged(label, f"it names the file {info['relative_path']!r}, which is not in its folder")
    return Span(info["relative_path"], *_counts((info["offset"], info["length"])))
