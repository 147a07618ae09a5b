"""Opens a source, and the chain of bases behind a delta."""

from __future__ import annotations

from ..arrays.source import Source
from ..delta.hints import follow_hint
from ..delta.link import HOW_TO_POINT, BaseLink, describe, mismatch
from ..errors import CheckpointError, MissingFileError, UnsupportedError, UsageError, damaged
from ..foreign.folder_source import FolderSource
from ..format.limits import MAX_CHAIN
from ..format.manifest import BaseReference
from ..storage import addresses
from ..storage.files import replaced
from ..storage.urls import StorageOptions, Url
from .detection import Location, open_location
from .sharded_source import OwnSource, base_reference


def open_source(
    location: Location,
    base: Location | Source | None = None,
    require_base: bool = True,
    above: tuple[object, ...] = (),
    storage_options: StorageOptions = None,
    variant: str | None = None,
) -> Source:
    """Open a source and, if it is a delta, its whole chain of bases. A `base` that is open already stays the caller's.

    Without `require_base`, a base that cannot be opened only fails the reads that need it. `above` has the versions of
    the deltas that led here.
    """
    location, base = addresses.with_options(location, storage_options), addresses.with_options(base, storage_options)
    if storage_options is None and isinstance(location, Url):
        storage_options = {location.scheme: location.options}
    source, lasting = open_location(location, variant)
    try:
        if variant is not None and not isinstance(source, FolderSource):
            raise UsageError(f"{source.label!r} is no model's folder, and so has no variants. Leave out variant=.")
        if isinstance(source, OwnSource) and (reference := base_reference(source)) is not None:
            source.link = _link(source, reference, base, above, storage_options)
            if require_base:
                source.check_chain()
    except BaseException:
        source.close()
        raise
    given = source.link.base if isinstance(source, OwnSource) and source.link and base is not None else None
    source.reopen = (_reopen, (lasting, given, source.version, storage_options, variant))
    return source


def _link(
    delta: OwnSource,
    reference: BaseReference,
    given: Location | Source | None,
    above: tuple[object, ...],
    options: StorageOptions,
) -> BaseLink:
    owner = not isinstance(given, Source)
    base: Source | CheckpointError
    try:
        if delta.version in above:
            raise damaged(delta.label, "its chain of bases leads back to itself")
        if len(above) >= MAX_CHAIN:
            raise UnsupportedError(
                f"The chain of bases through {delta.label!r} is longer than {MAX_CHAIN}. "
                "Turn a member of it into a full checkpoint with `convert`."
            )
        if isinstance(given, Source):
            base = given
        else:
            location = follow_hint(reference.hint, delta.path) if given is None else given
            base = open_source(location, None, False, (*above, delta.version), options)
        if reference.id and base.id and base.id != reference.id:
            if owner:
                base.close()
            if given is not None and (between := _through_hint(delta, reference, given, above, options)):
                return BaseLink(delta.label, reference, between, owner=True)
            cause = f"its id is {base.id} (if only its chunks differ, pass base=open(path).tree)"
            raise mismatch(delta.label, reference, base, cause)
    except MissingFileError as error:
        reason = f"{delta.label!r} is a delta whose base was {describe(reference)}. {HOW_TO_POINT}"
        base = MissingFileError(f"{reason} {error}")
    except CheckpointError as error:
        base = error
    return BaseLink(delta.label, reference, base, owner)


def _through_hint(
    delta: OwnSource,
    reference: BaseReference,
    given: Location | Source,
    above: tuple[object, ...],
    options: StorageOptions,
) -> Source | None:
    """The base at the hint, if it is a delta whose own chain `given` completes."""
    try:
        between = open_source(follow_hint(reference.hint, delta.path), given, True, (*above, delta.version), options)
    except CheckpointError:
        return None
    if between.id == reference.id and between.depth():
        return between
    between.close()
    return None


def _reopen(
    location: str | bytes, base: Source | None, version: object, options: StorageOptions, variant: str | None = None
) -> Source:
    source = open_source(location, base, storage_options=options, variant=variant)
    if source.version != version:
        source.close()
        raise replaced(source.label)
    return source
