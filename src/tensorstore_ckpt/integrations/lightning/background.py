"""The plugin with background saves. All that Lightning does to its files happens in the order in which it asked."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import UsageError, storage_errors
from ...reading.checkpoint import Checkpoint
from ...reading.detection import is_location
from ...state.snapshot import BufferPool
from ...storage import addresses
from ...storage.local.commit import TemporaryFile
from ...storage.local.temporaries import temporary_beside
from ...writing.catalog import SaveReport
from ...writing.pending import PendingSave, SaveQueue
from .plugin import TensorstoreCheckpointIO

# ModelCheckpoint saves twice in a row, the second time as last.ckpt. That must not wait for the first.
_AT_ONCE = 2
# Lightning saves under such a name when SLURM is about to end the job.
_BEFORE_REQUEUE = "hpc_ckpt_"
# Always the same, so that the next link clears what a kill has left.
_LINK_ID = "0" * 32


class BackgroundIO(TensorstoreCheckpointIO):
    """It saves in the background from `start` to `teardown`. At other times a file is there when its save returns."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        base = self._options.base
        if not (base is None or is_location(base) or isinstance(base, Checkpoint)):
            raise UsageError("A base in memory could change during a background save. Pass its path.")
        self._queue: SaveQueue | None = None
        self._saves: list[tuple[str, PendingSave]] = []
        self._links: set[str] = set()
        self._pool = BufferPool(_AT_ONCE)
        self._last_save_failed = False

    def start(self) -> None:
        self._queue = self._queue or SaveQueue()

    def teardown(self) -> None:
        """Wait for all, and raise an error that has not been raised yet."""
        queue, self._queue, self._saves, self._pool = self._queue, None, [], BufferPool(_AT_ONCE)
        if queue is not None:
            queue.wait()
            queue.settle()

    def _save(self, state: Any, path: str) -> None:
        if self._queue is None or os.path.basename(path).startswith(_BEFORE_REQUEUE):
            self._wait()
            self._write(state, path)
            return
        self._saves = [(at, save) for at, save in self._saves if not save.done()]
        if len(self._saves) >= _AT_ONCE:
            self._saves[-_AT_ONCE][1].result()
        self._queue.settle(block=False)
        pool, buffers = self._pool, self._pool.take()
        snapshot = buffers.capture(state, self._options.threads)

        def write() -> SaveReport:
            self._last_save_failed = True
            try:
                report = self._write(snapshot, path)
            finally:
                pool.give_back(buffers)
            self._last_save_failed = False
            return report

        self._saves.append((path, self._queue.start(write, repr(path))))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        self._wait()
        return super().load_checkpoint(path, map_location, weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        self._after_the_save(partial(super().remove_checkpoint, path), path)

    def link(self, path: str, link: str) -> None:
        """Lightning would link at once, to a file that is not there yet."""
        if os.path.abspath(path) != os.path.abspath(link):
            self._links.add(self._resolve(link))
            self._after_the_save(partial(_link, path, link), link)

    def wait_for(self, path: Any) -> None:
        if self._resolve(path) in self._links and not os.path.lexists(path):
            self._wait()
        for at, save in self._saves:
            if at == self._resolve(path):
                save.result()

    def _wait(self) -> None:
        if self._queue is not None:
            self._queue.wait()

    def _after_the_save(self, change: Callable[[], None], path: Any) -> None:
        """Lightning gives up an older checkpoint for the one that it has just saved. If that fails, the older stays."""

        def job() -> Any:
            if not self._last_save_failed:
                change()

        if self._queue is None:
            change()
        else:
            self._queue.start(job, f"the checkpoint that replaces {os.fspath(path)!r}")


def _link(path: str, link: str) -> None:
    """In one step, so that a kill leaves the old link or the new one."""
    folder = os.path.dirname(os.path.abspath(link))
    store, temporary = addresses.store_for(link), temporary_beside(link, _LINK_ID)
    store.delete(temporary)
    with storage_errors(f"write {link!r}"):
        try:
            os.symlink(os.path.relpath(path, folder), temporary)
        except OSError:  # The file system has no links.
            with TemporaryFile(link, _LINK_ID, follow_link=False).publishing() as staged:
                shutil.copy(path, staged.temporary)
        else:
            os.replace(temporary, link)
            store.flush_folder(folder)  # Lightning may delete the link's old target next.
