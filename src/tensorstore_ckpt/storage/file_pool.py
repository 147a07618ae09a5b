"""Another name for `Store.open_pooled`."""

from collections.abc import Callable

from ..errors import CheckpointError
from .files import File
from .places import store_for


def open_piece_file(path: str, why_missing: Callable[[], CheckpointError]) -> File:
    return store_for(path).open_pooled(path, why_missing)
