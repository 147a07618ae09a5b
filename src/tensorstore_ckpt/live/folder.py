"""A published folder. It holds two runs with no history: the deltas, and the full versions for newcomers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import CorruptError, NotFoundError, ReplacedError, UnsupportedError, UsageError
from ..format.manifest import STEP_KEY
from ..format.step_names import DELTA, FULL, KINDS, PUBLISHED_KEY
from ..run.cleanup import leftovers, remove_leftovers
from ..run.folder import RunFolder
from ..run.history import History
from ..run.names import Names, run_directory
from ..run.retention import Candidate, Policy, survivors
from ..run.step_files import open_alone, step_record, step_version
from ..storage.addresses import store_for
from ..storage.store import Version
from ..storage.urls import StorageOptions

LAYOUT_VERSION = 1


def check_published(metadata: Mapping[Any, Any], label: str) -> None:
    record = metadata.get(PUBLISHED_KEY)
    if not isinstance(record, Mapping):
        raise UsageError(f"{label!r} was not written by a Publisher. Move it away, or name another folder.")
    if record.get("version") != LAYOUT_VERSION:
        raise UnsupportedError(f"{label!r} was published by a later release. Upgrade tensorstore_ckpt.")


class Listed:
    """What one listing shows. It opens no file, so it is cheap enough to poll."""

    def __init__(self, directory: str) -> None:
        self._names = {kind: Names(directory, kind) for kind in KINDS}
        self.files = {
            (kind, number): version
            for name, version in self._names[FULL].store.listing(directory).items()
            for kind in KINDS
            if (number := self._names[kind].step_of(name)) is not None
        }
        self._indexes: dict[tuple[str, int], Version | None] = {}

    def version(self, kind: str, number: int) -> Version | None:
        """None unless it is committed. The folder of a sharded one is listed before that, so its index is asked."""
        key = kind, number
        if key in self.files and self.files[key] is None and key not in self._indexes:
            self._indexes[key] = step_version(self._names[kind].path(number))
        return self.files.get(key) or self._indexes.get(key)

    def versions(self, number: int | None) -> dict[str, Version]:
        return {kind: found for kind in KINDS if number is not None and (found := self.version(kind, number))}

    def path(self, kind: str, number: int) -> str | None:
        return self._names[kind].path(number) if self.version(kind, number) else None

    def checkpoint(self, number: int) -> str | None:
        return self.path(FULL, number) or self.path(DELTA, number)

    def newest(self, up_to: int | None = None) -> int | None:
        numbers = sorted({number for _, number in self.files if up_to is None or number <= up_to}, reverse=True)
        return next((number for number in numbers if self.checkpoint(number)), None)


def is_published(directory: str) -> bool:
    """By the newest version that opens. A manager may have given its run one of the same prefixes."""
    directory = run_directory(directory)
    if store_for(directory).is_folder(directory):
        listed = Listed(directory)
        for kind, number in sorted(listed.files, key=lambda key: -key[1]):
            if path := listed.path(kind, number):
                unreadable = contextlib.suppress(CorruptError, NotFoundError, ReplacedError, UnsupportedError)
                with unreadable, contextlib.closing(open_alone(path)) as source:
                    return PUBLISHED_KEY in source.metadata()
    return False


def newest_version(directory: str, storage_options: StorageOptions = None) -> tuple[int, str] | None:
    """Its number and its checkpoint, or None if that is no published folder."""
    if not is_published(directory := run_directory(directory, storage_options)):
        return None
    listed = Listed(directory)
    number = listed.newest()
    return (number, path) if number is not None and (path := listed.checkpoint(number)) else None


class Previous(NamedTuple):
    """The version that the next delta is against. It goes by its name, since a path may carry credentials."""

    name: str
    id: str
    # The deltas between it and a full version, and their bytes over that one's.
    depth: int
    growth: float


class PublishedFolder:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.runs = {kind: RunFolder(directory, kind) for kind in KINDS}
        # Even if it is damaged. Its number is not used again, since a follower may hold it.
        self.newest: int | None = None

    def at(self, name: str) -> str:
        return self.runs[FULL].names.at(name)

    def acquire(self) -> int | None:
        """Become the writer, and delete what a killed one has left. Returns the newest version."""
        full = self.runs[FULL]
        full.store.make_folders(self.directory)
        full.lock = self.runs[DELTA].lock = full.store.lock(self.directory, take_over=True)
        self.scan()
        listed = Listed(self.directory)
        for kind, number in listed.files:
            run = self.runs[kind]
            if number not in run.files and number not in run.corrupt and (path := listed.path(kind, number)):
                check_published({}, path)
        for run in self.runs.values():
            remove_leftovers(run, leftovers(run, (), idle=False))
        return self.newest

    def release(self) -> None:
        self.runs[FULL].lock.release()

    def scan(self) -> None:
        for run in self.runs.values():
            run.history = History(run.names, run.lock.check)  # Or it would remember every version that there was.
            run.scan()
            for number, file in run.files.items():
                check_published(file.event["metadata"], run.names.path(number))
        self.newest = max(self.newest or 0, Listed(self.directory).newest() or 0) or None

    @property
    def numbers(self) -> list[int]:
        return sorted(self.runs[FULL].files.keys() | self.runs[DELTA].files.keys())

    def previous(self, number: int) -> Previous | None:
        """None unless the version before `number` is there, with its whole chain."""
        full, deltas = self.runs[FULL].files, self.runs[DELTA].files
        start, nbytes, is_full = number - 1, 0, number - 1 in full
        while not is_full and (delta := deltas.get(start)):
            start, nbytes, is_full = start - 1, nbytes + delta.stored_bytes, delta.base is None
        if not is_full or start not in full:
            return None
        run = self.runs[FULL if start == number - 1 else DELTA]
        id_ = run.files[number - 1].event["id"]
        return Previous(run.names.name(number - 1), id_, number - 1 - start, nbytes / full[start].stored_bytes)

    def reasons(self, keep_last: int) -> dict[int, list[str]]:
        full = self.runs[FULL].files
        bases = {number: Candidate({}, None if number in full else number - 1) for number in self.numbers}
        return survivors(bases, Policy(keep_last))

    def delete_surplus(self, keep_last: int) -> None:
        """The deltas go first, since none may outlive its base."""
        kept, (full, deltas) = self.reasons(keep_last), (self.runs[kind] for kind in KINDS)
        # Those that have lost their base count as corrupt. `delete` spares one that does not even open.
        orphans = [n for n in deltas.corrupt if n < min(kept, default=0)]
        deltas.delete(orphans + [n for n in deltas.files if n not in kept or (n in full.files and n - 1 not in kept)])
        if surplus := [number for number in full.files if number not in kept]:
            full.store.flush_folder(self.directory)
            full.delete(surplus)


def version_metadata(number: int, keep_last: int) -> dict[str, Any]:
    """To the manager's parts a version is a step, of a run that keeps all its steps."""
    event: dict[str, Any] = {"step": number, "time": time.time(), "epoch": None, "metrics": {}}
    published = {"version": LAYOUT_VERSION, "keep_last": keep_last}
    return {STEP_KEY: step_record(event, None, Policy(), {}), PUBLISHED_KEY: published}
