"""The config and tokenizer files of a Hugging Face model, kept in a checkpoint's metadata."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..errors import UnsupportedError, damaged, storage_errors
from ..storage.files import LocalFile
from .foreign import unreadable

# Its value maps each file's name to its bytes, compressed with zlib.
FILES_KEY = "tensorstore_ckpt.files"

# Never code, weights or an index.
_PATTERNS = (
    *("config*.json", "*_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "normalizer.json", "chat_template.j*"),
    *("*tokenizer*.model", "spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "*.tiktoken", "tekken.json"),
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


def read_files(paths: Iterable[str]) -> dict[str, bytes]:
    files = {}
    for path in paths:
        file = LocalFile(path)
        if file.head().startswith(b"version https://git-lfs"):
            raise unreadable(file)
        if file.size > _MOST_BYTES:
            raise UnsupportedError(f"{path!r} is too large for a config or tokenizer file. Name the weights' file.")
        files[os.path.basename(path)] = file.read(0, file.size).tobytes()
    return files


def read_folder(folder: str) -> dict[str, bytes]:
    with storage_errors(f"read {folder!r}"):
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if is_model_file(name)]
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
