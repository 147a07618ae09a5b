"""What is not yet committed, under names by which whoever clears a folder knows it."""

from __future__ import annotations

import contextlib
import os
import shutil

from ...format.temporary_names import temporary_name


def temporary_beside(target: str, write_id: str | None = None) -> str:
    parent, name = os.path.split(target)
    return os.path.join(parent, temporary_name(name, write_id or os.urandom(16).hex()))


def remove_quietly(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)
