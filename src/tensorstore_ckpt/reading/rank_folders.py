"""Recognises the folders that many ranks write: ours, and those of torch.distributed.checkpoint."""

from __future__ import annotations

from collections.abc import Collection

from ..arrays.source import Source
from ..errors import MissingFileError, UnsupportedError
from ..foreign.dcp_metadata import METADATA_NAME
from ..format.index import INDEX_NAME, attempt_of
from .sharded_source import ShardedSource


def open_rank_folder(path: str, names: Collection[str]) -> Source | None:
    """None if a folder with these names in it is of neither kind."""
    if INDEX_NAME in names:
        return ShardedSource(path)
    if any(map(attempt_of, names)):
        raise MissingFileError(
            f"{str(path)!r} holds only pieces of a sharded save that has not finished. Use an earlier checkpoint."
        )
    if not any(name.endswith(".distcp") for name in names):
        return None
    if METADATA_NAME not in names:
        raise UnsupportedError(
            f"{str(path)!r} has files of torch.distributed.checkpoint, but no {METADATA_NAME!r}. Its save did not "
            "finish, a copy left that hidden file out, or it was saved with use_collectives=False."
        )
    from ..foreign.dcp_files import DcpSource

    return DcpSource(path)
