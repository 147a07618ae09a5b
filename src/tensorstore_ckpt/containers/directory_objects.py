"""Where the objects of a new directory go: under a temporary name on a disk, or straight into a bucket."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial

from ..errors import CheckpointError, StorageError, UnsupportedError
from ..forks import Process
from ..format.checksums import Bytes
from ..format.paths import MANIFEST_KEY
from ..parallel import Task, Workers
from ..storage import places, requests, system
from ..storage.commit import StagedDirectory
from ..storage.outputs import FileOutput, Output
from ..storage.upload import Upload, part_bytes_for
from ..storage.urls import Url
from ..storage.writeback import EarlyFlushes
from .zarr_metadata import parent_groups
from .zip_records import MARKER_KEY, MARKER_TEXT

# Flushes and requests mostly wait, and flushes that overlap share a commit of the file system's journal.
_WAITING_THREADS = 16
# Tells `Workers` that a job is worth a thread.
_SLOW = 1 << 20


class DirectoryObjects(ABC):
    target: str

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def begin(self, key: str, most_bytes: int) -> Output: ...

    @abstractmethod
    def end(self) -> None:
        """End the object that was begun last."""

    @abstractmethod
    def publish(self, manifest: Bytes) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...


class LocalObjects(DirectoryObjects):
    def __init__(self, label: str, write_id: str, check_replaceable: Callable[[str], None]) -> None:
        self._staged = StagedDirectory(label, write_id, check_replaceable)
        self.target = self._staged.target
        # Everything to flush, the root included.
        self._keys = {"": None}
        self._output: FileOutput | None = None
        self._flushes = EarlyFlushes()

    def create(self) -> None:
        self._staged.create()

    def begin(self, key: str, most_bytes: int) -> Output:
        for folder in reversed(list(parent_groups(key))):
            if folder not in self._keys:
                os.mkdir(self._path(folder))
                self._keys[folder] = None
        self._keys[key] = None
        self._output = FileOutput(self._path(key), self._flushes)
        return self._output

    def end(self) -> None:
        assert self._output is not None
        self._output.finish(flush=False)

    def publish(self, manifest: Bytes) -> None:
        self.begin(MANIFEST_KEY, len(manifest)).write(manifest)
        self.end()
        with Workers(_WAITING_THREADS) as workers:
            for _ in workers.map((partial(system.flush_path, self._path(key)), _SLOW) for key in reversed(self._keys)):
                pass
        self._flushes.finish()
        self._staged.publish()

    def discard(self) -> None:
        if self._output is not None:
            with contextlib.suppress(OSError):
                self._output.close()
        self._flushes.close()
        self._staged.discard()

    def _path(self, key: str) -> str:
        return os.path.join(self._staged.temporary, key)


class RemoteObjects(DirectoryObjects):
    """The marker claims an unused prefix, and the manifest, written last, makes it a checkpoint."""

    target: Url

    def __init__(self, url: Url) -> None:
        requests.check_writable(url)
        self.target = url.at(url.key)
        self._workers = Workers(_WAITING_THREADS)
        self._written: list[str] = []
        self._uploads: deque[tuple[Upload, Task[None]]] = deque()
        self._upload: Upload | None = None
        self._process = Process()

    def create(self) -> None:
        refusal = UnsupportedError(
            f"Cannot write {self.target!r}: there are objects under it, and a store cannot replace a directory "
            "atomically. Save a single file (*.tsckpt), save under a new name, or delete them first."
        )
        if places.exists(self.target):
            raise refusal
        try:
            requests.put(self._url(MARKER_KEY), MARKER_TEXT, replacing=False)
        except StorageError as error:
            raise refusal if error.errno == requests.CONDITION_FAILED else error from None
        self._written.append(MARKER_KEY)

    def begin(self, key: str, most_bytes: int) -> Output:
        self._written.append(key)
        self._upload = Upload(self._url(key), part_bytes_for(self.target, most_bytes))
        return self._upload

    def end(self) -> None:
        assert self._upload is not None
        self._uploads.append((self._upload, self._workers.submit(self._upload.finish, _SLOW)))
        self._upload = None
        while len(self._uploads) > _WAITING_THREADS or sum(upload.position for upload, _ in self._uploads) > 64 << 20:
            self._uploads.popleft()[1].result()

    def publish(self, manifest: Bytes) -> None:
        while self._uploads:
            self._uploads.popleft()[1].result()
        self._written = []  # From here on it may be visible, even if the reply is lost.
        requests.put(self._url(MANIFEST_KEY), manifest)

    def discard(self) -> None:
        if not self._process.is_current:
            return
        with contextlib.closing(self._workers), contextlib.suppress(CheckpointError):
            if self._upload is not None:
                self._upload.abort()
            for _, task in self._uploads:
                with contextlib.suppress(CheckpointError):
                    task.result()
            written, self._written = self._written, []
            for keys in (written[1:], written[:1]):  # The claim goes last.
                for _ in self._workers.map((partial(places.remove, self._url(key)), _SLOW) for key in keys):
                    pass

    def _url(self, key: str) -> Url:
        return self.target.at(f"{self.target.key}/{key}")
