"""The name under which a file or a folder is written until it is committed."""

from __future__ import annotations

import re

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{32}\.tmp", re.DOTALL)
# With four bytes to a character, the whole name stays within a file system's 255.
_KEPT_CHARACTERS = 48


def temporary_name(name: str, write_id: str) -> str:
    return f".{name[:_KEPT_CHARACTERS]}.{write_id}.tmp"


def intended_name(name: str) -> str:
    """The name, or its start, that a temporary one stands for. Empty for any other."""
    found = _TEMPORARY.fullmatch(name)
    return found[1] if found else ""
