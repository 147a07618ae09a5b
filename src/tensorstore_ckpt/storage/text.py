"""Text and JSON files that people edit."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import msgspec

from ..errors import UsageError, damaged
from . import addresses
from .files import File, cut_short

_LARGEST = 16 << 20


def as_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 as Windows writes it, without any byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def decode_text(data: bytes, label: str) -> str:
    try:
        return as_text(data)
    except UnicodeDecodeError as error:
        raise UsageError(f"{label!r} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(path: str) -> str:
    with contextlib.closing(addresses.open_file(path)) as file:
        if file.size > _LARGEST:
            raise UsageError(f"{path!r} is too large for a file of settings. Check the path.")
        return decode_text(file.read(0, file.size).tobytes(), path)


def is_json_object(head: bytes) -> bool:
    text = "".join(as_text(head, "replace").split())
    return text.startswith(('{"', "{}")) or text == "{"


def read_json_object(file: File) -> dict[str, msgspec.Raw]:
    data = file.read(0, file.size).tobytes()
    try:
        return msgspec.json.decode(as_text(data), type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error) or not ("trailing" in str(error) or as_text(data, "replace").rstrip()[-1:] == "}"):
            raise cut_short(file.label, "its JSON ends early") from None
        raise damaged(file.label, f"it is not valid JSON ({error})") from None


def json_field(document: dict[str, msgspec.Raw], key: str, kind: Any, label: str) -> Any:
    if key not in document:
        raise damaged(label, f"it lacks the key {key!r}")
    try:
        return msgspec.json.decode(document[key], type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(label, f"its {key!r} is invalid ({error})") from None
