"""A model's folder: which file holds its weights, and the index of a sharded one."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

import msgspec

from ..errors import CorruptError, MissingFileError, UsageError, damaged, suggestion
from ..storage import places
from ..storage.files import File
from ..storage.text import is_json_object, json_field, read_json_object
from .unreadable import unreadable

INDEX_SUFFIX = ".index.json"
SAFETENSORS_NAME = "model.safetensors"
TORCH_NAME = "pytorch_model.bin"

USUAL_NAMES = tuple(name + suffix for name in (SAFETENSORS_NAME, TORCH_NAME) for suffix in ("", INDEX_SUFFIX))
_INDEX_KEYS = ("weight_map", "metadata")
# In the order in which transformers looks. Diffusers and PEFT put other words before the same endings.
_WEIGHT_NAMES = (
    (SAFETENSORS_NAME, ".safetensors"),
    (TORCH_NAME, "_model.bin"),
    ("flax_model.msgpack", "_model.msgpack"),
)


def pick_weights(label: str, names: Sequence[str]) -> str | None:
    """Of the files in a model's folder, the one to open."""
    for usual, ending in _WEIGHT_NAMES:
        for known in (usual, usual + INDEX_SUFFIX):
            if known in names:
                return known
        stem, extension = os.path.splitext(usual)
        found = sorted(name for name in names if name.endswith(ending + INDEX_SUFFIX)) or sorted(
            name
            for name in names
            if name.endswith(ending) or (name.startswith(f"{stem}-") and name.endswith(extension))
        )
        if len(found) > 1 or (found and "-of-0" in found[0]):
            raise UsageError(f"{label!r} has {found[:5]}, but no {usual}{INDEX_SUFFIX}. Add it, or name one file.")
        if found:
            return found[0]
    return None


def read_weight_map(file: File) -> dict[str, str]:
    if not is_json_object(file.head()):
        raise unreadable(file)
    return weight_map_of(read_json_object(file), file.label)


def weight_map_of(index: dict[str, msgspec.Raw], label: str) -> dict[str, str]:
    """The shard of each tensor."""
    lacking = [key for key in _INDEX_KEYS if key not in index]
    for key in index:
        if key not in _INDEX_KEYS and (hint := suggestion(key.lower(), lacking, "")):
            raise CorruptError(f"The index {label!r} has the unknown key {key!r}. {hint}")
    weight_map: dict[str, str] = json_field(index, "weight_map", dict[str, str], label)
    if not weight_map:
        raise damaged(label, "its 'weight_map' is empty")
    for shard in set(weight_map.values()):
        check_inside(shard, label)
    return weight_map


def check_inside(name: str, label: str) -> None:
    if not name or os.path.isabs(name) or any(mark in name for mark in "\\:\0") or ".." in name.split("/"):
        raise damaged(label, f"it names the file {name!r}, which lies outside its folder")


def open_model_shards(label: str, folder: str, weight_map: dict[str, str]) -> dict[str, File]:
    shards: dict[str, File] = {}
    for shard in sorted(set(weight_map.values())):
        try:
            shards[shard] = places.open_file(places.join(folder, shard))
        except MissingFileError:
            raise CorruptError(f"{label!r} lacks {shard!r}, a shard in its index. Copy or download it.") from None
    return shards


def misplaced(label: str, name: str, shard: File, present: Collection[str]) -> CorruptError:
    hint = suggestion(name, present, "Copy or download the index and its shards again, together.")
    return CorruptError(f"{label!r} is damaged: its index puts {name!r} in {shard.label!r}, which lacks it. {hint}")
