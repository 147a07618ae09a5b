"""The open checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from ..arrays.source import Source
from ..caching import cached_property
from ..errors import MissingNameError, UsageError, suggestion, warn
from ..format.dtypes import cast_target
from ..format.tree import HoldsTree, TensorRef, replace_refs, tensor_name, tensor_refs
from ..frameworks.registry import framework_named
from ..lossy.rules import RuleList, Rules
from ..lossy.source import LossySource, cast_warnings
from ..progress import ProgressArgument
from ..storage.places import StorageOptions
from .cache import CacheStats, ChunkCache
from .engine import Request, read_tensors
from .live import LiveSource
from .locations import Location, is_location
from .narrowing import narrow
from .opener import open_source
from .renaming import Rename, renamed
from .tensor import Tensor, recipe_for


class Checkpoint(Mapping[str, Tensor], HoldsTree):
    """A read-only mapping from names to lazy tensors. Get one from `open`.

    It serves many threads, survives `fork`, and pickles as a reference to the version that it opened.
    """

    def __init__(
        self,
        source: Source,
        framework: str | None,
        view: Any = None,
        owner: bool = True,
        cache: ChunkCache | None = None,
    ) -> None:
        self._cache = cache
        self._source = source
        self._framework = framework
        # A one-element list with the tree that `prefix` and `rename` left, or None for the whole source.
        self._view = view
        self._owner = owner

    @property
    def id(self) -> str | None:
        """A hash of all the tensors in the file. None for a foreign file."""
        return self._source.id

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        return self._source.metadata()

    @cached_property
    def tree(self) -> Any:
        """The saved state, with its plain values and with lazy tensors."""
        return replace_refs(self._refs(), lambda keys, ref: self._tensor(ref.index, tensor_name(keys)))

    def _tensor(self, index: int, name: str) -> Tensor:
        return Tensor(self._source, index, name, self._framework, self._cache)

    def _as_source(self) -> Source:
        """What this view shows, under the names that it gives."""
        return (
            self._source
            if self._view is None
            else LiveSource(replace_refs(self._refs(), lambda _, ref: self._tensor(ref.index, "")))
        )

    def _refs(self) -> Any:
        return self._source.tree() if self._view is None else self._view[0]

    @cached_property
    def _indexes(self) -> dict[str, int]:
        if self._view is None:
            return self._source.indexes
        return {tensor_name(keys): ref.index for keys, ref in tensor_refs(self._view[0])}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._indexes:
            hint = suggestion(str(name), self._indexes, "List the names with keys() or `tsckpt ls`.")
            raise MissingNameError(f"{self._source.label!r} has no tensor {name!r}. {hint}")
        return self._tensor(self._indexes[name], name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self._indexes else default  # Skips the search for close matches.

    def __contains__(self, name: object) -> bool:
        return name in self._indexes

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def stream(
        self,
        *,
        select: str | Iterable[str] | None = None,
        dtype: Any = None,
        threads: int | None = None,
        progress: ProgressArgument = None,
    ) -> Iterator[tuple[str, Any]]:
        """Each name with its values, in the order of the file. It holds 64 MiB of read-ahead, or one larger tensor."""
        names = narrow(
            {name: TensorRef(index) for name, index in self._indexes.items()}, self._source.label, None, select
        )
        target = cast_target(dtype)
        tensors = (self[name] for name in names)
        requests = [Request(t.name, recipe_for(t.name, t._data, t._framework, target)) for t in tensors]
        return read_tensors(requests, threads, progress, "Reading")

    def cache_stats(self) -> CacheStats:
        """What the cache of `open(cache_bytes=)` has done in this process."""
        return self._cache.stats() if self._cache else CacheStats()

    def zarr_store(self) -> Any:
        """A read-only zarr-python store with each tensor as a plain array, read lazily and checked as ever."""
        from .zarr_view import CheckpointStore

        return CheckpointStore(self)

    def close(self) -> None:
        """Release the files. Arrays that were read or mapped stay valid."""
        if self._cache:
            self._cache.clear()
        if self._owner:
            self._source.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._source, self._framework, self._view, True, self._cache)

    def __copy__(self) -> Checkpoint:
        return Checkpoint(self._source, self._framework, self._view, owner=False)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._source.label!r}: {len(self)} tensors, {self._source.format}>"


AnySource: TypeAlias = Location | Checkpoint


def open(
    path: AnySource,
    framework: str | None = "numpy",
    *,
    prefix: str | None = None,
    rename: Rename | None = None,
    base: Any = None,
    cache_bytes: int = 0,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint, with no read of tensor data.

    `framework` is what reads return; None is the kind that each tensor was saved as. `prefix` shows one subtree.
    `rename`, a function or a mapping of old names to new ones, is applied after it. Plain values stay.
    `base` is the base of a delta, if it is not where the delta says: a path, bytes, an open checkpoint or a state.
    With `cache_bytes`, up to that many bytes of decoded chunks are kept for later reads of tensors and slices.
    `storage_options` are for a remote `path` and remote bases.
    """
    if framework is not None:
        framework_named(framework)
    cache = ChunkCache(cache_bytes) if cache_bytes != 0 else None
    checkpoint = open_whole(path, framework, base, storage_options=storage_options)
    checkpoint._cache = cache
    if prefix is None and rename is None:
        return checkpoint
    try:
        label = checkpoint._source.label
        tree = narrow(checkpoint._refs(), label, prefix)
        checkpoint._view = [tree if rename is None else renamed(tree, rename, label)]
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


def open_whole(
    path: AnySource, framework: str | None, base: Any, require_base: bool = True, storage_options: StorageOptions = None
) -> Checkpoint:
    if isinstance(path, Checkpoint):
        if base is not None:
            raise UsageError("An open checkpoint has its base already. Pass base= where you open it.")
        return Checkpoint(path._source, framework, path._view, owner=False)
    if isinstance(base, Checkpoint):
        base = base._source
    elif base is not None and not is_location(base):
        base = LiveSource(base, root="base")
    return Checkpoint(open_source(path, base, require_base, storage_options=storage_options), framework)


def open_any(source: Any, argument: str, storage_options: StorageOptions = None) -> Checkpoint:
    """Open a checkpoint, or present a state in memory as one."""
    if isinstance(source, Checkpoint) or is_location(source):
        return open(source, storage_options=storage_options)
    return Checkpoint(LiveSource(source, root=argument), "numpy")


def picked(checkpoint: Checkpoint, prefix: str | None, select: str | Iterable[str] | None) -> Checkpoint:
    """A view of a part of an open checkpoint."""
    tree = narrow(checkpoint._refs(), checkpoint._source.label, prefix, select)
    return Checkpoint(checkpoint._source, checkpoint._framework, [tree], owner=False)


@contextmanager
def with_rules(checkpoint: Checkpoint, rules: Rules, threads: int | None = None) -> Iterator[Checkpoint]:
    """A view with the lossy steps of `rules` applied. A clean exit warns of overflow and of rules with no effect."""
    listed = RuleList(rules)
    if not listed:
        yield checkpoint
        return
    source = LossySource(checkpoint._as_source(), listed, threads)
    with Checkpoint(source, checkpoint._framework) as view:
        view.metadata = checkpoint.metadata
        yield view
    warn(listed.warnings() + cast_warnings(source.losses), stacklevel=4)
