"""Keeps a copy from replacing the files that it is read from."""

from __future__ import annotations

import os

from ..arrays.source import Source
from ..errors import UsageError
from ..storage import places


def protect_source(source: Source, target: str, as_ours: bool, needed_because: str | None = None) -> bool:
    """Refuse a target that is one of the source's own files, unless the copy can stand in for it.

    `as_ours` says that the copy is in our format. With `needed_because`, no copy can stand in.
    Returns whether the copy will replace the source.
    """
    place, own = places.real(target), set(map(places.real, source.paths()))
    if needed_because and any(_holds(place, path) or _holds(path, place) for path in own):
        cause = needed_because
    elif place not in own:
        return False
    elif place != (source.address or "").rstrip("/"):
        cause = "it is a base, a shard or another part of the source"
    elif source.format == "onnx":
        cause = "its graph would be lost"
    elif as_ours and source.id is None:
        cause = "it is not ours, and may hold more than we read"
    else:
        return True
    raise UsageError(f"Cannot convert {target!r} in place: {cause}. Choose another name.")


def _holds(folder: str, path: str) -> bool:
    return path == folder or path.startswith((f"{folder}/", os.path.join(folder, "")))
