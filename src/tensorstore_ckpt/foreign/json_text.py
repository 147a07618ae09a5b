"""JSON files as editors and shells save them."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Iterable
from typing import Any

import msgspec

from ..errors import damaged
from ..storage.files import File, cut_short
from ..storage.text import encoding_of


def is_json_object(head: bytes) -> bool:
    text = "".join(head.decode(encoding_of(head), "ignore").split())
    return text.startswith(('{"', "{}")) or text == "{"


def read_json_object(file: File) -> dict[str, msgspec.Raw]:
    data = file.read(0, file.size).tobytes()
    try:
        if encoding_of(data) == "utf-16":
            data = data.decode("utf-16").encode()
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error) or not ("trailing" in str(error) or data.rstrip().endswith(b"}")):
            raise cut_short(file.label, "its JSON ends early") from None
        raise damaged(file.label, f"it is not valid JSON ({error})") from None


def misspelt_keys(found: Iterable[str], known: tuple[str, ...]) -> dict[str, str]:
    """Each unknown key that is close to a known one, with that one."""
    close = {key: difflib.get_close_matches(key.lower(), known, 1, 0.8) for key in found if key not in known}
    return {key: matches[0] for key, matches in close.items() if matches}


def field(document: dict[str, msgspec.Raw], key: str, kind: Any, label: str) -> Any:
    if key not in document:
        raise damaged(label, f"it lacks the key {key!r}")
    try:
        return msgspec.json.decode(document[key], type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(label, f"its {key!r} is invalid ({error})") from None
