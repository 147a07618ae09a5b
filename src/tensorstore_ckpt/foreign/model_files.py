"""The config and tokenizer files of a Hugging Face model, kept in a checkpoint's metadata."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..errors import UnsupportedError, damaged
from ..storage import places
from .unreadable import LFS_POINTER, unreadable

# Its value maps each file's name to its bytes, compressed with zlib.
FILES_KEY = "tensorstore_ckpt.files"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

# Each may name a kernel on the Hub, which transformers would download and run.
_KERNEL_CHOICES = ("attn_implementation", "experts_implementation")
# Never code, weights or an index.
_PATTERNS = (
    *("config*.json", "*_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "normalizer.json", "chat_template.j*"),
    *("*tokenizer*.model", "spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "*.tiktoken", "tekken.json"),
)
_USUAL_NAMES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
_SAFE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")
_MOST_BYTES = 256 << 20


def is_model_file(name: object) -> bool:
    return (
        isinstance(name, str)
        and _SAFE_NAME.fullmatch(name) is not None
        and not name.endswith(".index.json")
        and any(fnmatchcase(name, pattern) for pattern in _PATTERNS)
    )


def without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.lstrip("_").startswith(_KERNEL_CHOICES)}


def read_files(paths: Iterable[str]) -> dict[str, bytes]:
    files = {}
    for path in paths:
        file = places.open_file(path)
        if file.head().startswith(LFS_POINTER):
            raise unreadable(file)
        if file.size > _MOST_BYTES:
            raise UnsupportedError(f"{path!r} is too large for a config or tokenizer file. Name the weights' file.")
        files[places.store_for(path).split(path)[1]] = file.read(0, file.size).tobytes()
    return files


def read_folder(folder: str) -> dict[str, bytes]:
    names = places.store_for(folder).names(folder, guesses=_USUAL_NAMES)
    paths = [places.join(folder, name) for name in names if is_model_file(name)]
    return read_files(path for path in paths if not os.path.isdir(path))


def pack_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: zlib.compress(data) for name, data in files.items()}


def unpack_files(metadata: Mapping[Any, Any], label: str) -> dict[str, bytes]:
    """The files in a checkpoint's metadata. Their names are safe to write in a folder."""
    packed, files = metadata.get(FILES_KEY, {}), {}
    if not isinstance(packed, Mapping):
        raise damaged(label, f"its metadata {FILES_KEY!r} is not a mapping of files")
    for name, data in packed.items():
        if not is_model_file(name):
            raise damaged(label, f"its metadata has the file {name!r}, which is no config or tokenizer file")
        inflater = zlib.decompressobj()
        try:
            files[name] = inflater.decompress(data, _MOST_BYTES + 1)
        except (zlib.error, TypeError) as error:
            raise damaged(label, f"its copy of {name!r} is invalid ({error})") from None
        if not inflater.eof:
            raise damaged(label, f"its copy of {name!r} is cut short or too large")
    return files
