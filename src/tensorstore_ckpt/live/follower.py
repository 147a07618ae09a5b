"""`Follower`: live tensors that are kept at a publisher's newest version."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import time
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..arrays.source import Source
from ..errors import (
    BaseMismatchError,
    CheckpointError,
    CorruptError,
    MissingFileError,
    NotFoundError,
    ReplacedError,
    UsageError,
    warn,
)
from ..foreign.model_files import FILES_KEY
from ..format.manifest import STEP_KEY
from ..parallel import Workers, run_all, thread_count
from ..reading.opener import open_source
from ..reading.sharded_source import OwnSource, base_reference
from ..reading.update import TensorUpdate, write_updates
from ..run.arguments import optional_number
from ..run.names import run_directory
from ..run.step_files import open_alone
from ..state.modules import is_module, refresh
from ..storage.addresses import store_for
from ..storage.urls import StorageOptions
from .folder import DELTA, FULL, PUBLISHED_KEY, Listed, check_published
from .routes import NoRoute, fingerprint, follow_deltas, needs_fingerprint, not_as_left, outline, read_version
from .targets import LiveTensors

# What a version that is damaged, deleted, or not for these tensors raises.
_UNUSABLE = (CorruptError, BaseMismatchError, NotFoundError, ReplacedError)
# The waits between two listings: the first, and the longest on a disk and in a bucket.
_FIRST_WAIT, _LONGEST_WAITS = 0.005, (0.05, 0.25)
# A read that meets the publisher's deletions starts again from a new listing.
_ATTEMPTS = 5
_TRY_LATER = (
    "Try again after the next full version. A restarted Publisher writes one at once if its last does not load."
)

# By the name of a tensor, and the box of it that is held.
_Fingerprints = dict[tuple[str, str], Hashable]


class Held(NamedTuple):
    """A version, as far as its successor needs it."""

    number: int
    id: str | None
    outline: Hashable
    metadata: dict[Any, Any]
    # How it was listed. If that changes, the folder may have been emptied and published into again.
    listed: Mapping[tuple[str, int], object]

    @classmethod
    def of(cls, number: int, version: Source, listed: Listed, earlier: Mapping[Any, Any]) -> Held:
        """`earlier` has the metadata that lasts until a version brings its own."""
        check_published(metadata := version.metadata(), version.label)
        files = {key: found for key, found in listed.files.items() if key[1] == number}
        return cls(number, version.id, outline(version), {**earlier, **metadata}, files)


class _Fetched(NamedTuple):
    version: Held
    updates: list[TensorUpdate]


class Follower:
    """Keeps live NumPy or torch tensors at the newest version in a `Publisher`'s folder or bucket.

    `into` is a module or a state, with the published names and types; it may lack some of the tensors. `slices` says
    of a tensor that is only a part of the published one which part that is, as in `{"w": np.s_[:, 256:512]}`. A DTensor
    says so itself. One thread may `fetch` while others compute with the tensors; none may use them during `update`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        into: Any,
        *,
        slices: Mapping[str, Any] | None = None,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._directory, self._storage_options = run_directory(directory, storage_options), storage_options
        self._threads = thread_count(threads)
        self._tensors = into if isinstance(into, LiveTensors) else LiveTensors(into, slices)
        self._lock = threading.RLock()
        self._held: Held | None = None
        self._fetched: _Fetched | None = None
        # Of the tensors whose digests cannot be checked, as they were left.
        self._fingerprints: _Fingerprints = {}

    @property
    def version(self) -> int | None:
        """The version that the tensors have. None before the first update."""
        return self._held.number if self._held else None

    @property
    def metadata(self) -> dict[Any, Any]:
        """What was passed to `publish` with that version."""
        metadata = self._held.metadata if self._held else {}
        return {key: value for key, value in metadata.items() if key not in (STEP_KEY, PUBLISHED_KEY, FILES_KEY)}

    def fetch(self, timeout: float | None = 0, *, up_to: int | None = None) -> int | None:
        """Download and check the newest version, and return it. It changes no tensor: the next `update` does only that.

        If there is no newer one, it waits up to `timeout` seconds, or with None for ever, and then returns None.
        `up_to` is a version not to go past.
        """
        if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout >= 0)):
            raise UsageError(f"timeout must be a number of seconds, or None to wait for ever, not {timeout!r}.")
        up_to, deadline = optional_number(up_to, "up_to"), time.monotonic() + (math.inf if timeout is None else timeout)
        # A listing with which it has failed is not tried again.
        wait, failed, error, warned = _FIRST_WAIT, list[object](), None, False
        while True:
            listed = Listed(self._directory)
            if [listed.files] != failed[-1:]:
                try:
                    with self._lock:
                        error, found = None, self._fetch(listed, up_to)
                    if found is not None:
                        return found
                except _UNUSABLE as raised:
                    error, failed = raised, [*failed[-_ATTEMPTS:], listed.files]
                    error.add_note(f"The tensors are unchanged, at version {self.version}. {_TRY_LATER}")
                    if len(failed) < _ATTEMPTS:
                        continue
            if (left := deadline - time.monotonic()) <= 0:
                if error is None:
                    return None
                raise error
            if error is not None and timeout is None and not warned:
                warned = True
                warn([f"Waiting for a version that loads. {error}"], stacklevel=2)
            time.sleep(min(wait, left))
            wait = min(2 * wait, _LONGEST_WAITS[store_for(self._directory).is_remote])

    def update(self, timeout: float | None = 0, *, up_to: int | None = None) -> int | None:
        """Bring the tensors to the version that was fetched, or else to the newest, and return it. See `fetch`.

        After any error, and after Ctrl-C, the tensors are wholly the version that `version` gives.
        """
        with self._lock:
            fetched = self._fetched
            if fetched and not all(update.renew() for update in fetched.updates):
                fetched = self._fetched = None
        if fetched is None or up_to not in (None, fetched.version.number):
            self.fetch(timeout, up_to=up_to)
        with self._lock:
            if (fetched := self._fetched) is None:
                return None
            try:
                write_updates(fetched.updates, self._threads, partial(self._note_written, fetched))
            finally:
                if self._held is fetched.version:
                    self._after_update(fetched.updates)
            return fetched.version.number

    def _after_update(self, updates: list[TensorUpdate]) -> None:
        if is_module(self._tensors.into):
            refresh(self._tensors.into)

    def _note_written(self, fetched: _Fetched, whole: bool) -> None:
        self._fetched, self._fingerprints = None, {}
        self._held = fetched.version if whole else None
        if whole:
            self._fingerprints = self._fingerprints_of(fetched.updates)

    def _fingerprints_of(self, updates: list[TensorUpdate]) -> _Fingerprints:
        found: _Fingerprints = {}

        def take(update: TensorUpdate) -> None:
            found[update.fill.name, repr(update.fill.box)] = fingerprint(update)

        with Workers(self._threads) as workers:
            run_all(workers, ((partial(take, each), each.live.nbytes) for each in updates if needs_fingerprint(each)))
        return found

    def _fetch(self, listed: Listed, up_to: int | None) -> int | None:
        held, newest, warnings = self._held, listed.newest(), []
        if held and newest and (newest < held.number or (newest == held.number and _is_replaced(held, listed))):
            held, warnings = None, [f"{self._directory!r} has been published into anew, and is followed from there."]
        number = newest if up_to is None else listed.newest(up_to)
        if number is None and newest is not None and not (held and held.number >= (up_to or 0)):
            raise MissingFileError(f"{self._directory!r} no longer has version {up_to}. Ask for a later one.")
        if number is None or (held and number <= held.number):
            self._fetched = None
            return None
        if self._fetched is None or self._fetched.version.number != number:
            self._fetched = None  # Its memory is freed first.
            try:
                self._fetched = self._through_deltas(listed, held, number) if held else None
            except (CorruptError, BaseMismatchError) as error:
                warnings.append(f"Version {number} is read in full, and not through the deltas. {error}")
            except (NoRoute, NotFoundError, ReplacedError):
                pass
            self._fetched = self._fetched or self._in_full(listed, number)
            warn(warnings, stacklevel=3)
        return number

    def _through_deltas(self, listed: Listed, held: Held, number: int) -> _Fetched:
        """It raises `NoRoute` unless they are all there, and are the cheapest way."""
        numbers = range(held.number + 1, number + 1)
        if not all((DELTA, later) in listed.files for later in numbers):
            raise NoRoute
        with contextlib.ExitStack() as stack:
            deltas, reached = [], held
            for later in numbers:
                if (path := listed.path(DELTA, later)) is None:
                    raise NoRoute
                delta = stack.enter_context(contextlib.closing(open_alone(path)))
                base = base_reference(delta) if isinstance(delta, OwnSource) else None
                if outline(delta) != held.outline or (base is not None and base.id != reached.id):
                    raise NoRoute
                lasting = {key: value for key, value in reached.metadata.items() if key == FILES_KEY}
                reached = Held.of(later, delta, listed, lasting)
                deltas.append(delta)
            if deltas[1:] and _full_is_cheaper(listed, dict(zip(numbers, deltas, strict=True))):
                raise NoRoute
            targets = self._tensors.targets(deltas[-1])
            updates = [update for update, _ in targets]
            for (name, box), found in self._fingerprints_of(updates).items():
                if found != self._fingerprints.get((name, box)):
                    raise not_as_left(name)
            follow_deltas(targets, deltas, self._threads)
        return _Fetched(reached, updates)

    def _in_full(self, listed: Listed, number: int) -> _Fetched:
        """From the last full version and the deltas since, as any checkpoint is read."""
        path = listed.checkpoint(number)
        if path is None:
            raise MissingFileError(f"Version {number} of {self._directory!r} has just been deleted.")
        with contextlib.closing(open_source(path, storage_options=self._storage_options)) as version:
            reached = Held.of(number, version, listed, _model_files(version))
            targets = self._tensors.targets(version)
            read_version(targets, self._threads)
        return _Fetched(reached, [update for update, _ in targets])

    def __repr__(self) -> str:
        return f"<Follower {str(self._directory)!r}, at version {self.version}>"


def _is_replaced(held: Held, listed: Listed) -> bool:
    if all(listed.files.get(key, found) == found for key, found in held.listed.items()):
        return False
    path = listed.checkpoint(held.number)
    if path is None:
        return False
    with contextlib.closing(open_alone(path)) as version:
        return version.id != held.id


def _full_is_cheaper(listed: Listed, deltas: dict[int, Source]) -> bool:
    """Than the deltas that lead up to it. Those after it are needed either way."""
    for number in reversed(deltas):
        if path := listed.path(FULL, number):
            with contextlib.suppress(CheckpointError):
                if (found := listed.files[FULL, number]) is not None:
                    full_bytes = found.size
                else:
                    with contextlib.closing(open_alone(path)) as full:
                        full_bytes = full.stored_bytes()
                return full_bytes < sum(delta.stored_bytes() for at, delta in deltas.items() if at <= number)
    return False


def _model_files(version: Source | None) -> dict[str, Any]:
    """The metadata with the config and the tokenizer, from the nearest version of the chain that has them."""
    if version is None:
        return {}
    files = version.metadata().get(FILES_KEY)
    return {FILES_KEY: files} if files else _model_files(version.base)
