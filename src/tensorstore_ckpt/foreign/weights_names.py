"""Tells by their names which files of a folder hold the weights, and which hold them a second time.

`model.safetensors` goes before `pytorch_model.bin` and `flax_model.msgpack`, and plain weights before a variant, though
a folder's only safetensors file is chosen even as a variant. A component that lacks the wanted variant gives its plain
weights. Weights that are not chosen are carried as files, so no rule, merge or average changes them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from ..errors import UsageError
from ..format.folder import is_safe_name
from ..format.step_names import HISTORY_NAME, parse_step_name
from ..format.temporary_names import intended_name
from .model_files import INDEX_SUFFIX, SAFETENSORS_NAME, TORCH_NAME

# In the order in which transformers looks. Diffusers and PEFT put other words before the same endings.
_WEIGHT_NAMES = (
    (SAFETENSORS_NAME, ".safetensors"),
    (TORCH_NAME, "_model.bin"),
    ("flax_model.msgpack", "_model.msgpack"),
)
_STEM = (
    r"(?:model|consolidated"
    r"|(?:pytorch|flax|tf|rust|adapter|openvino|diffusion_pytorch|diffusion_flax|open_clip|open_clip_pytorch)_model)"
)
_SHARD = r"-[0-9]{5}-of-[0-9]{5}"
# The last two forms of a variant's index are those of diffusers, before and since its release 0.31.
_VARIANT = re.compile(
    rf"{_STEM}(?:(?:{_SHARD})?\.(?P<file>\w+)(?:{_SHARD})?\.(?:safetensors|bin)"
    r"|\.(?:safetensors|bin)\.(?:(?P<old>\w+)\.index|index\.(?P<index>\w+))\.json)"
)
_MODEL_WEIGHTS = re.compile(rf"{_STEM}(?:[.-].*)?\.(?:safetensors|bin|msgpack|h5|ot|pth|xml)(?:\..*json)?")
_WHOLE_MODEL = re.compile(r".*\.(?:onnx|onnx_data|gguf|tflite|nemo)|(?:onnx|openvino|coreml|original|metal)/.*")
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".msgpack", ".h5", ".distcp")
# Each says that the weights may lie in subfolders: diffusers' two, sentence-transformers' and accelerate's.
_DIFFUSERS_MARKS = ("model_index.json", "modular_model_index.json")
PIPELINE_MARKS = frozenset({*_DIFFUSERS_MARKS, "modules.json", "random_states_0.pkl"})
# The stock Trainer pushes its latest to the Hub under the second name.
_STOCK_STEP = re.compile(r"checkpoint-[0-9]+|last-checkpoint")


def variant_of(name: str) -> str | None:
    found = _VARIANT.fullmatch(name)
    return found and (found["file"] or found["old"] or found["index"])


def is_index(name: str) -> bool:
    return name.endswith(INDEX_SUFFIX) or (name.endswith(".json") and variant_of(name) is not None)


def single_name(name: str) -> str:
    """That of the weights of an index, were they one file."""
    if is_index(name) and (variant := variant_of(name)):
        stem, extension = name.split(".")[:2]
        return f"{stem}.{variant}.{extension}"
    return name.removesuffix(INDEX_SUFFIX)


def index_name_of(name: str) -> str:
    """That of the index, were these weights in shards."""
    variant = variant_of(name)
    return f"{name.replace(f'.{variant}.', '.')}.index.{variant}.json" if variant else name + INDEX_SUFFIX


def pick_weights(label: str, names: Collection[str], variant: str | None = None) -> str | None:
    """Of the files in a model's folder, the one to open. With no such `variant`: the plain one, or the only one."""
    groups: dict[str | None, list[str]] = {}
    for name in names:
        if not (name.startswith("openvino_") and name.endswith(".bin")):  # Bare values, which only look like torch's.
            groups.setdefault(variant_of(name), []).append(name)
    plain = groups.pop(None, [])
    if variant not in groups:
        found = _plain_weights(label, plain)
        is_stranger = found and not _MODEL_WEIGHTS.fullmatch(found)
        if is_stranger and any(variant_of(name) and name.endswith(".safetensors") for name in names):
            raise UsageError(f"{label!r} has {found!r} beside a model's variant. Name one file, or pass variant=.")
        if found or not groups:
            return found
        if len(groups) > 1:
            raise UsageError(f"{label!r} has the variants {sorted(map(str, groups))}. Choose one with variant=.")
        (variant,) = groups
    # safetensors before torch, and one file before an index.
    whole = [name for name in groups[variant] if not re.search(_SHARD, name)]
    if not whole:
        raise UsageError(
            f"{label!r} has {sorted(groups[variant])[:5]}, but no index for them. Add it, or name one file."
        )
    return min(whole, key=lambda name: (".safetensors" not in name, is_index(name), name))


def _plain_weights(label: str, names: Collection[str]) -> str | None:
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


def _top_weights(label: str, names: Collection[str], variant: str | None) -> str | None:
    """A folder with one safetensors file stands for that, though it be a variant and the plain form a torch file."""
    lone = [name for name in names if ".safetensors" in name and (name.endswith(".safetensors") or is_index(name))]
    if variant is None and len(lone) == 1 and variant_of(lone[0]):
        return pick_weights(label, lone)
    return pick_weights(label, names, variant)


def _component_weights(label: str, names: Collection[str], variant: str | None) -> str | None:
    """A subfolder of loose files, such as several LoRAs, is no component."""
    try:
        return pick_weights(label, names, variant)
    except UsageError:
        if any(map(_MODEL_WEIGHTS.fullmatch, names)):
            raise
        return None


def pick_weights_or_components(label: str, paths: Collection[str], variant: str | None) -> dict[str, str]:
    """The file to open at the top, under "", or else that in each subfolder of a pipeline. It may find none."""
    folders: dict[str, list[str]] = {"": []}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if not folder or ("/" not in folder and is_safe_name(folder) and not is_apart(path)):
            folders.setdefault(folder, []).append(name)
    top, refusal, picked = folders.pop(""), None, {}
    try:
        if found := _top_weights(label, top, variant):
            picked = {"": found}
    except UsageError as error:  # A pipeline's top often has several files, each with all of it.
        refusal = error
    if not PIPELINE_MARKS.isdisjoint(top) and not any(variant in (None, variant_of(n)) for n in picked.values()):
        inner = {key: _component_weights(f"{label}/{key}", names, variant) for key, names in sorted(folders.items())}
        picked = {key: name for key, name in inner.items() if name} or picked
    if refusal and (not picked or any(map(_MODEL_WEIGHTS.fullmatch, top))):
        raise refusal
    if picked and variant is not None and variant not in map(variant_of, picked.values()):
        known = sorted({found for path in paths if (found := variant_of(path.rpartition("/")[2]))})
        remedy = f"Choose one of {known}." if known else "Leave out variant=."
        raise UsageError(f"{label!r} has no weights of the variant {variant!r}. {remedy}")
    return picked


def is_apart(path: str) -> bool:
    """Whether it only lies in the folder: Git's and the Hub's records, and other checkpoints with their run's files."""
    top = path.partition("/")[0]
    return bool(
        path.startswith((".cache/huggingface/", ".tsckpt"))
        or path == ".cache/"
        or top.endswith(".tsckpt")
        or parse_step_name(top)
        or _STOCK_STEP.fullmatch(top)
        or HISTORY_NAME.fullmatch(top)
        or intended_name(top)
    )


def holds_tensors(path: str) -> bool:
    return path.endswith(_TENSOR_SUFFIXES)


def further_modules(paths: Collection[str], components: Collection[str]) -> set[str]:
    """The files of a sentence-transformers model's later modules, such as "2_Dense/". It does not load without them."""
    is_modular = "modules.json" in paths and "" in components
    return {path for path in paths if is_modular and re.match(r"[0-9]+_[^/]+/", path)}


def other_copies(paths: Collection[str], components: Collection[str]) -> set[str]:
    """The files that were not opened and have the same model again: as another variant, format or framework."""
    # A diffusers pipeline may lie both in its subfolders and in one file at its top.
    is_twice = any(mark in paths for mark in _DIFFUSERS_MARKS)

    def is_copy(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if (folder in components or (is_twice and "" in components)) and _MODEL_WEIGHTS.fullmatch(name):
            return True
        at_top = not folder and (is_twice or "" not in components) and name.endswith((".safetensors", ".ckpt"))
        return at_top or _WHOLE_MODEL.fullmatch(path) is not None

    return set(filter(is_copy, paths))
