"""A worker's copy of what a publisher has published. Nothing here needs vLLM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from ...arrays.source import Source
from ...errors import NotFoundError, ReplacedError, UsageError, check_options
from ...format.grid import Shape
from ...live.folder import Listed
from ...live.mirror import Mirror
from ...run.names import run_directory
from ...run.step_files import open_alone
from ...state.fit import compare
from ...state.live import LiveSource
from .origin import Choice, Origin, check_no_own_head, stream

VERSION_KEYS = ("version", "id")


def requested(info: object) -> tuple[int | None, str | None]:
    """The number and the id that a request names."""
    if not isinstance(info, Mapping):
        raise UsageError(f'update_info must be an object such as {{"version": 7}}, not {info!r}.')
    check_options(info, VERSION_KEYS, "update_info")
    version, id_ = map(info.get, VERSION_KEYS)
    if version is not None and (not isinstance(version, int) or isinstance(version, bool) or version < 1):
        raise UsageError(
            f"'version' must be a number that `publish` returned, or null for the newest, not {version!r}."
        )
    if id_ is not None and (version is None or not isinstance(id_, str)):
        raise UsageError(f"'id' must be a string, and come with a 'version', not {id_!r}.")
    return version, id_


class Versions:
    """vLLM fuses, splits and repacks weights, so a delta cannot be applied to its model, but only to this copy."""

    def __init__(self, origin: Origin, model: str, tied: bool = False) -> None:
        """`tied` is whether the engine's output layer is its embedding."""
        self.origin, self._model, self._tied = origin, model, tied
        self._mirror: Mirror | None = None
        # What the mirror holds, once it has passed the checks.
        self._ready: Choice | None = None
        self._loaded_shapes: dict[str, Shape] | None = None
        # The version that was last opened for its id, and how its files were listed.
        self._seen: tuple[object, str | None] = None, None

    @property
    def folder(self) -> str:
        return self.origin.location(self._model)

    def choose(self, version: int | None = None, id_: str | None = None) -> Choice:
        """By default the newest. With both arguments it makes no request, which could fail within a pause."""
        if id_ is None:
            listed = Listed(run_directory(self.folder, None))
            if (newest := listed.newest()) is None:
                raise NotFoundError(f"{self.folder!r} has no published version. Give a Publisher's folder as 'path'.")
            version = version or newest
            if (path := listed.checkpoint(version)) is None:
                raise NotFoundError(
                    f"There is no version {version} of {self.folder}, whose newest is {newest}. Name one that has "
                    "been published and is still kept."
                )
            if (files := (version, listed.versions(version))) != self._seen[0]:
                with closing(open_alone(path)) as source:
                    self._seen = files, source.id
            id_ = self._seen[1]
        return Choice(replace(self.origin, base=None), self.folder, version, id_)

    def fetch(self, choice: Choice) -> None:
        """Download and check those very values, which may also be an earlier version's."""
        if choice == self._ready:
            return
        mirror, self._ready = self._mirror, None
        wanted = choice.version, choice.id
        if mirror is None or (mirror.version, mirror.id) != wanted:
            if mirror is None or (mirror.version or 0) >= (choice.version or 0):
                mirror = self._mirror = Mirror(self.folder)
            mirror.update(up_to=choice.version)
        if (mirror.version, mirror.id) != wanted:
            raise ReplacedError(f"There is no {choice.label} with the id {choice.id}. Ask for the version again.")
        if self._loaded_shapes is not None and (shapes := self._shapes()) != self._loaded_shapes:
            raise UsageError(
                f"Cannot load {choice.label}: its tensors are not those of the version before. Start a new "
                f"engine for another model.\n{compare(self._loaded_shapes, shapes)}"
            )
        if self._tied:
            check_no_own_head(self._weights(), choice.label)
        self._ready = choice

    def stream(self) -> Iterator[tuple[str, Any]]:
        return stream(self._weights(), self._tied)

    def _weights(self) -> Source:
        assert self._mirror is not None
        return self.origin.weights_of(LiveSource(dict(self._mirror.tensors)))

    def _shapes(self) -> dict[str, Shape]:
        weights = self._weights()
        return {name: weights.named(name).shape for name in weights.names}

    def note_loaded(self) -> None:
        """vLLM cannot undo a reload that fails halfway, so from now on another layout is refused beforehand."""
        self._loaded_shapes = self._shapes()

    def release(self) -> None:
        self._mirror = self._ready = None
