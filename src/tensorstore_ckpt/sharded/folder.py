"""The folder of a sharded checkpoint: what may be written into it, and what may be deleted from it.

Nothing is ever deleted but the index, files that are named as pieces are, and the temporary files of both.
"""

from __future__ import annotations

import contextlib
import time

from ..errors import CheckpointError, CorruptError, MissingFileError, StorageError, UsageError
from ..format.index import INDEX_NAME, Index, attempt_of, encode_index, piece_name, started_at
from ..format.temporary_names import intended_name
from ..reading.sharded_source import read_index
from ..storage.addresses import store_for

# No save takes this long, so an attempt of this age that has no index has failed.
ABANDONED_SECONDS = 24 * 3600


def is_sharded(path: str) -> bool:
    """Whether a sharded checkpoint has been committed there."""
    store = store_for(path)
    return store.version(store.join(path, INDEX_NAME)) is not None


def _committed(folder: str) -> str | None:
    """The `write_id` in the index, or None if there is no index."""
    try:
        return read_index(folder, str(folder))[0].write_id
    except MissingFileError:
        return None


def check_target(folder: str) -> None:
    store = store_for(folder)
    if store.exists(folder) and not store.is_folder(folder):
        raise UsageError(f"Cannot write a sharded checkpoint at {str(folder)!r}: it is a file. Choose another name.")
    names = store.names(folder)
    if INDEX_NAME in names:
        with contextlib.suppress(CorruptError):
            _committed(folder)  # Refuses that of a newer release.
    elif foreign := sorted(name for name in names if not name.startswith(".") and not attempt_of(name)):
        raise UsageError(
            f"Cannot write a sharded checkpoint into {str(folder)!r}: it holds other things, such as {foreign[0]!r}. "
            "Name a new folder."
        )


def check_pieces(folder: str, index: Index) -> None:
    store = store_for(folder)
    listed = set(store.names(folder))
    for rank in index.pieces.rank:
        name = piece_name(index.write_id, rank)
        if name not in listed and not store.exists(store.join(folder, name)):  # A mount's listing may lag.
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
    store = store_for(folder)
    store.make_folders(folder)
    store.put(store.join(folder, INDEX_NAME), data)
    if before not in (None, index.write_id):
        discard(folder, before)
    return len(data)


def discard(folder: str, write_id: str | None) -> None:
    """Delete the pieces of an attempt that will never be read. What cannot be deleted is left for `gc`."""
    store = store_for(folder)
    with contextlib.suppress(CheckpointError, OSError):
        for name in store.names(folder):
            if write_id is not None and attempt_of(name) == write_id:
                store.delete(store.join(folder, name))


def clear_failed_attempts(folder: str, older_than: float = ABANDONED_SECONDS, dry_run: bool = False) -> list[str]:
    """Delete the pieces that the index does not name, and return their paths. An unreadable index raises.

    An attempt that began less than `older_than` seconds ago is spared, since it may still be running. Pass 0 only if
    nothing can be saving into the folder. A folder that this leaves empty is removed.
    """
    store = store_for(folder)
    # Listed first, so that an attempt that commits in between is seen as committed.
    attempts = {name: attempt_of(name) for name in store.names(folder)}
    committed, latest_start = _committed(folder), time.time() - older_than
    if committed is None and INDEX_NAME in attempts:  # A broken link, or a stale cache of NFS.
        return []

    def has_failed(name: str, attempt: str | None) -> bool:
        if attempt is None:  # The name of the index's temporary file does not tell its age.
            return older_than <= 0 and intended_name(name) == INDEX_NAME
        return attempt != committed and (older_than <= 0 or started_at(attempt) < latest_start)

    failed = [store.join(folder, name) for name, attempt in attempts.items() if has_failed(name, attempt)]
    if not dry_run:
        for path in failed:
            store.delete(path)
        if failed and len(failed) == len(attempts):
            store.delete_folder(folder)
    return failed


def delete_sharded(folder: str) -> None:
    """Delete a checkpoint into whose folder nothing is being saved. The index goes first, so no part is ever seen."""
    store = store_for(folder)
    store.delete(store.join(folder, INDEX_NAME))
    if store.is_folder(folder):
        store.flush_folder(folder)
    clear_failed_attempts(folder, older_than=0)
    if not store.names(folder):
        store.delete_folder(folder)
