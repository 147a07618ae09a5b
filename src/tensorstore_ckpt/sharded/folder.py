"""The folder of a sharded checkpoint: what may be written into it, and what may be deleted from it.

Nothing is ever deleted but the index, files that are named as pieces are, and the temporary files of both.
"""

from __future__ import annotations

import contextlib
import time

from ..errors import CheckpointError, CorruptError, MissingFileError, StorageError, UsageError
from ..format.index import INDEX_NAME, Index, attempt_of, encode_index, piece_name, started_at
from ..reading.sharded_source import read_index
from ..storage import places

# No save takes this long, so an attempt of this age that has no index has failed.
ABANDONED_SECONDS = 24 * 3600


def is_sharded(path: str) -> bool:
    """Whether a sharded checkpoint has been committed there."""
    return places.version_of(places.join(path, INDEX_NAME)) is not None


def _committed(folder: str) -> str | None:
    """The `write_id` in the index, or None if there is no index."""
    try:
        return read_index(folder, str(folder))[0].write_id
    except MissingFileError:
        return None


def check_target(folder: str) -> None:
    if places.exists(folder) and not places.is_folder(folder):
        raise UsageError(f"Cannot write a sharded checkpoint at {str(folder)!r}: it is a file. Choose another name.")
    names = places.names_in(folder)
    if INDEX_NAME in names:
        with contextlib.suppress(CorruptError):
            _committed(folder)  # Refuses that of a newer release.
    elif foreign := sorted(name for name in names if not name.startswith(".") and not attempt_of(name)):
        raise UsageError(
            f"Cannot write a sharded checkpoint into {str(folder)!r}: it holds other things, such as {foreign[0]!r}. "
            "Name a new folder."
        )


def check_pieces(folder: str, index: Index) -> None:
    listed = set(places.names_in(folder))
    for rank in index.pieces.rank:
        name = piece_name(index.write_id, rank)
        if name not in listed and not places.exists(places.join(folder, name)):  # A listing of NFS may lag.
            raise StorageError(
                2,
                f"The piece that rank {rank} wrote is not in {str(folder)!r}. "
                "Give every rank the same path, on storage that they all share.",
            )


def publish(folder: str, index: Index) -> int:
    """Commit, and then delete the pieces of the checkpoint that was replaced. Returns the size of the index.

    The pieces of any other attempt stay, since it may be about to commit them.
    """
    data, before = encode_index(index), None
    with contextlib.suppress(CorruptError):
        before = _committed(folder)
    places.make_folders(folder)
    places.write_file(places.join(folder, INDEX_NAME), data)
    if before not in (None, index.write_id):
        discard(folder, before)
    return len(data)


def discard(folder: str, write_id: str | None) -> None:
    """Delete the pieces of an attempt that will never be read. What cannot be deleted is left for `gc`."""
    with contextlib.suppress(CheckpointError, OSError):
        for name in places.names_in(folder):
            if write_id is not None and attempt_of(name) == write_id:
                places.remove(places.join(folder, name))


def clear_failed_attempts(folder: str, older_than: float = ABANDONED_SECONDS, dry_run: bool = False) -> list[str]:
    """Delete the pieces that the index does not name, and return their paths. An unreadable index raises.

    An attempt that began less than `older_than` seconds ago is spared, since it may still be running. Pass 0 only if
    nothing can be saving into the folder. A folder that this leaves empty is removed.
    """
    # Listed first, so that an attempt that commits in between is seen as committed.
    attempts = {name: attempt_of(name) for name in sorted(places.names_in(folder))}
    committed, latest_start = _committed(folder), time.time() - older_than
    if committed is None and INDEX_NAME in attempts:  # A broken link, or a stale cache of NFS.
        return []

    def has_failed(name: str, attempt: str | None) -> bool:
        if attempt is None:  # The name of the index's temporary file does not tell its age.
            return older_than <= 0 and name.startswith(f".{INDEX_NAME}.") and name.endswith(".tmp")
        return attempt != committed and (older_than <= 0 or started_at(attempt) < latest_start)

    failed = [places.join(folder, name) for name, attempt in attempts.items() if has_failed(name, attempt)]
    if not dry_run:
        for path in failed:
            places.remove(path)
        if failed and len(failed) == len(attempts):
            places.remove_folder(folder)
    return failed


def delete_sharded(folder: str) -> None:
    """Delete a checkpoint into whose folder nothing is being saved. The index goes first, so no part is ever seen."""
    places.remove(places.join(folder, INDEX_NAME))
    if places.is_folder(folder):
        places.flush_folder(folder)
    clear_failed_attempts(folder, older_than=0)
    if not places.names_in(folder):
        places.remove_folder(folder)
