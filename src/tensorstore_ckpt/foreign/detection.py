"""Tells the foreign formats apart by their content."""

from __future__ import annotations

from ..errors import UnsupportedError
from ..storage import places
from ..storage.files import File
from . import shards
from .blosc2_files import open_b2nd
from .foreign import unreadable
from .foreign_source import ForeignSource
from .json_files import open_json
from .json_text import is_json_object, read_json_object
from .msgpack_files import is_msgpack, open_msgpack
from .notes import NOTES_KEY
from .numpy_files import is_npz, open_npy, open_npz
from .onnx_files import is_onnx, open_onnx
from .safetensors import is_safetensors, open_safetensors
from .torch_files import is_legacy_torch, is_torch_archive, open_torch, open_torch_shards
from .zip_files import END_SIGNATURE, zip_names


def open_foreign(file: File, path: str | None) -> ForeignSource:
    """Any file but ours, plain Zarr, HDF5 and a single safetensors file."""
    head = file.head()
    if head.startswith((b"PK\x03\x04", END_SIGNATURE)):
        names = zip_names(file)
        if is_torch_archive(names):
            return open_torch(file)
        if is_npz(names):
            return open_npz(file)
    elif head.startswith(b"\x93NUMPY"):
        return open_npy(file)
    elif head.startswith(b"\x9e\xa8b2frame"):
        return open_b2nd(file)
    elif is_legacy_torch(head):
        return open_torch(file)
    elif is_onnx(head):
        return open_onnx(file)
    elif is_msgpack(head):
        return open_msgpack(file)
    elif is_json_object(head):
        return _open_json_object(file, path)
    raise unreadable(file)


def _open_json_object(file: File, path: str | None) -> ForeignSource:
    label, document = file.label, read_json_object(file)
    if NOTES_KEY in document:
        return open_json(file, document)
    if "error" in document:
        raise unreadable(file)
    if not shards.is_index(document) and not (path or "").endswith(shards.INDEX_SUFFIX):
        raise UnsupportedError(
            f"{label!r} is JSON, but neither a state that `convert` wrote nor an index of shards. "
            "Name the model's folder, or the file with its weights."
        )
    if path is None:
        raise UnsupportedError(f"{label!r} is an index, whose shards lie beside it. Open it by its path.")
    weight_map = shards.weight_map_of(document, label)
    files = shards.open_shards(label, places.split(path)[0], weight_map)
    file.close()
    if any(is_safetensors(shard.head()) for shard in files.values()):
        return open_safetensors(label, list(files.values()), {name: files[shard] for name, shard in weight_map.items()})
    return open_torch_shards(label, files, weight_map)
