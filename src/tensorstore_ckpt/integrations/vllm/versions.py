"""A worker's copy of what a publisher has published. Nothing here needs vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...arrays.source import Source
from ...errors import NotFoundError, UsageError
from ...format.grid import Shape
from ...live.folder import Listed
from ...live.mirror import Mirror
from ...run.names import run_directory
from ...state.fit import compare
from ...state.live import LiveSource
from .origin import Origin, has_own_head, stream


def checked_version(version: object) -> int:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise UsageError(
            f"'version' must be a number that `publish` returned, or null for the newest, not {version!r}."
        )
    return version


class Versions:
    """vLLM fuses, splits and repacks weights, so a delta cannot be applied to its model, but only to this copy."""

    def __init__(self, origin: Origin, model: str, tied: bool = False) -> None:
        """`tied` is whether the engine's output layer is its embedding."""
        self.origin, self._model, self._tied = origin, model, tied
        self._mirror: Mirror | None = None
        # Fetched and not yet loaded. Loading it needs no further request, which could fail within a pause.
        self._ready: int | None = None
        self._loaded_shapes: dict[str, Shape] | None = None

    @property
    def folder(self) -> str:
        return self.origin.location(self._model)

    def label(self, version: int) -> str:
        return f"version {version} of {self.folder}"

    def newest(self) -> int:
        newest = Listed(run_directory(self.folder, None)).newest()
        if newest is None:
            raise NotFoundError(f"{self.folder!r} has no published version. Give a Publisher's folder as 'path'.")
        return newest

    def fetch(self, version: int) -> None:
        """Download and check that very version, which may also be an earlier one."""
        if version == self._ready:
            return
        mirror, self._ready = self._mirror, None
        if mirror is None or (mirror.version or 0) > version:
            mirror = self._mirror = Mirror(self.folder)
        mirror.update(up_to=version)
        if mirror.version != version:
            raise NotFoundError(
                f"There is no {self.label(version)}, whose newest is {self.newest()}. Name one that has been "
                "published and is still kept."
            )
        if self._loaded_shapes is not None and (shapes := self._shapes()) != self._loaded_shapes:
            raise UsageError(
                f"Cannot load {self.label(version)}: its tensors are not those of the version before. Start a new "
                f"engine for another model.\n{compare(self._loaded_shapes, shapes)}"
            )
        if self._tied and has_own_head(self._weights()):
            raise UsageError(
                f"Cannot load {self.label(version)}: it has an lm_head of its own, and the engine's is tied to the "
                "embedding. Set tie_word_embeddings to false in the config, and start the engine again."
            )
        self._ready = version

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
        self._loaded_shapes, self._ready = self._shapes(), None

    def release(self) -> None:
        self._mirror = self._ready = None
