"""Small text files that people edit."""

from __future__ import annotations

import codecs

from ..errors import UsageError
from .files import LocalFile

_LARGEST = 16 << 20


def decode_text(data: bytes, label: str) -> str:
    """UTF-8, or UTF-16 as Windows writes it, with or without a byte order mark."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{label!r} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_text(path: str) -> str:
    file = LocalFile(path)
    if file.size > _LARGEST:
        raise UsageError(f"{path!r} is too large for a file of settings. Check the path.")
    return decode_text(file.read(0, file.size).tobytes(), path)
