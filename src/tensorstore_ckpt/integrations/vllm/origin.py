"""Where a model's weights are, and what vLLM calls them. Nothing here needs vLLM."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...arrays.source import Source, SourceView, flattened
from ...errors import MissingFileError, ReplacedError, UsageError, check_options
from ...format.tree import TensorRef
from ...live.folder import Listed, newest_version
from ...reading.checkpoint import Checkpoint, opened
from ...reading.renaming import renamed
from ...reading.views import narrowed
from ...run.names import run_directory
from ...state.matching import unwrapped
from ...storage import addresses

EXTRA_CONFIG = "--model-loader-extra-config"
_SUFFIX = ".tsckpt"
_HEAD = "lm_head.weight"
_TYPES = {"path": str, "prefix": str, "base": str, "storage_options": Mapping}


@dataclasses.dataclass(frozen=True)
class Origin:
    path: str | None = None
    prefix: str | None = None
    base: str | None = None
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def with_options(self, options: object, owner: str, others: Collection[str] = ()) -> Origin:
        """`options` come from a command line or a request. `others` are those that the caller reads itself."""
        if not isinstance(options, Mapping):
            raise UsageError(f'{owner} must be an object such as {{"path": ...}}, not a {type(options).__name__}.')
        check_options(options, [*_TYPES, *others], owner)
        given = {name: value for name, value in options.items() if name in _TYPES}
        for name, value in given.items():
            if value is not None and not isinstance(value, _TYPES[name]):
                # The value may be a credential.
                wanted = "a string" if _TYPES[name] is str else "an object"
                raise UsageError(f"In {owner}, {name!r} must be {wanted}, not of the type {type(value).__name__}.")
        return dataclasses.replace(self, **given)

    def location(self, model: str) -> str:
        """A checkpoint, or a folder with one. `model` is vLLM's MODEL."""
        return addresses.resolve(model if self.path is None else self.path, self.storage_options)

    def choose(self, model: str) -> Choice:
        """Of a publisher's folder, the newest version."""
        location, newest = self.location(model), None
        store = addresses.store_for(location)
        # A checkpoint of many ranks is a folder of such files, and has the suffix too.
        if not location.rstrip("/").endswith(_SUFFIX) and store.is_folder(location):
            newest = newest_version(location)
            if newest is None and self.path is None:
                location = self._only_checkpoint(location)
        elif self.path is None and not store.exists(location):
            raise MissingFileError(
                f"MODEL, {location!r}, is no folder. Name the weights with {EXTRA_CONFIG} '{{\"path\": ...}}'."
            )
        version, checkpoint = newest or (None, location)
        with self.open(checkpoint) as weights:
            return Choice(self, location, version, weights.id)

    @staticmethod
    def _only_checkpoint(folder: str) -> str:
        names = sorted(name for name in addresses.store_for(folder).names(folder) if name.endswith(_SUFFIX))
        remedy = f"name the weights with {EXTRA_CONFIG} '{{\"path\": ...}}'."
        if not names:
            raise MissingFileError(f"{folder!r} has no *{_SUFFIX}. Make one there with `tsckpt convert`, or {remedy}")
        if len(names) > 1:
            raise UsageError(f"{folder!r} has several checkpoints, such as {names[:5]}. Keep one, or {remedy}")
        return addresses.join(folder, names[0])

    @contextmanager
    def open(self, checkpoint: str) -> Iterator[Source]:
        with opened(checkpoint, self.base, storage_options=self.storage_options) as whole:
            yield self.weights_of(whole)

    def weights_of(self, whole: Source) -> Source:
        """The model's tensors, under the names that it has with no wrapper around it."""
        prefix = self.prefix
        if prefix is None and any(name.startswith("model/") for name in whole.names):
            prefix = "model/"
        weights = flattened(narrowed(whole, prefix))
        if not weights.names:
            raise UsageError(f"{whole.label!r} has no tensors to load. Check 'path' and 'prefix'.")
        return renamed(weights, unwrapped(weights.names))


class Choice(NamedTuple):
    """Certain values, for every worker and for a later reload. A path or a number may come to mean others."""

    origin: Origin
    location: str
    # If `location` is a publisher's folder.
    version: int | None
    id: str | None

    @property
    def label(self) -> str:
        return self.location if self.version is None else f"version {self.version} of {self.location}"

    @contextmanager
    def open(self) -> Iterator[Source]:
        path: str | None = self.location
        if self.version is not None:
            path = Listed(run_directory(self.location, None)).checkpoint(self.version)
        remedy = "Update to a version that is kept, or name the weights anew with weights_path."
        if path is None:
            raise MissingFileError(f"There is no longer a {self.label}. {remedy}")
        with self.origin.open(path) as weights:
            if weights.id != self.id:
                raise ReplacedError(f"Cannot load {self.label}: it has been replaced with other values. {remedy}")
            yield weights


def stream(weights: Source, tied: bool) -> Iterator[tuple[str, Any]]:
    """New tensors in main memory, which a model's `load_weights` may keep or change.

    A `state_dict` names the output layer even if it is `tied` to the embedding, and some of vLLM's models refuse that.
    """
    kept = {name: TensorRef(index) for name, index in weights.indexes.items() if not (tied and name.endswith(_HEAD))}
    return Checkpoint(SourceView(weights, kept), "torch", owner=False).stream()


def has_own_head(weights: Source) -> bool:
    """Whether it has an output layer that is neither another name of the embedding nor a copy of it."""
    tensors = Checkpoint(weights, "torch", owner=False)
    tied = {name for names in weights.ties() for name in names}
    for name in tensors:
        if name.endswith(_HEAD) and name not in tied:
            head = tensors[name][...]
            others = (tensor for other, tensor in tensors.items() if other != name and tensor.shape == head.shape)
            if not any(head.equal(other[...]) for other in others):
                return True
    return False


def check_no_own_head(weights: Source, label: str) -> None:
    """For an engine whose output layer is its embedding, where `stream` would drop it."""
    if has_own_head(weights):
        raise UsageError(
            f"Cannot load {label}: it has an lm_head of its own, and the engine's is tied to the embedding. Set "
            "tie_word_embeddings to false in the config, and start the engine again."
        )
