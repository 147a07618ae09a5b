"""The names of the steps and the history in a run's folder, and of the versions in a published one."""

from __future__ import annotations

import re

# Short enough that a temporary name, which is cut, still shows the whole step.
PREFIX = r"\w[\w.-]{0,31}"
_STEP = re.compile(rf"({PREFIX})-(\d{{8,}})\.tsckpt")
# Its groups are the prefix and, where a file cannot be appended to, the number of the part.
HISTORY_NAME = re.compile(rf"({PREFIX})\.history(?:\.(\d{{8}})-[0-9a-f]{{8}})?\.jsonl")

# A published folder holds two runs, with these prefixes.
FULL, DELTA = KINDS = "full", "delta"
# In the metadata of each version: the version of the folder's layout, and how many versions the publisher keeps.
PUBLISHED_KEY = "tensorstore_ckpt.published"


def step_name(prefix: str, step: int) -> str:
    return f"{prefix}-{step:08d}.tsckpt"


def parse_step_name(name: str) -> tuple[str, int] | None:
    """Its prefix and its step."""
    found = _STEP.fullmatch(name)
    return (found[1], int(found[2])) if found and step_name(found[1], int(found[2])) == name else None
