"""`convert`: from any source to a checkpoint or to another library's format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import UsageError, check_options, warn
from ..exporting.formats import Destination, destination_for, export
from ..foreign.foreign_source import ForeignSource
from ..foreign.model_files import FILES_KEY, pack_files
from ..format.manifest import STEP_KEY
from ..format.tree_json import encode_metadata
from ..lossy.rules import RuleList, Rules
from ..lossy.source import LossySource
from ..reading.checkpoint import AnySource, Checkpoint, open, picked, with_rules
from ..storage import places
from ..storage.places import StorageOptions
from ..writing.guard import protect_source
from ..writing.options import OPTION_NAMES, SaveOptions
from ..writing.save import save
from ..writing.session import SaveReport
from ..writing.target import Target
from .rescue import without_damage

# The options of `save` that only our own format has.
_OWN_OPTIONS = ("codec", "level", "chunk_size", "base", "container")


def convert(
    source: AnySource,
    target: Target,
    *,
    format: str | None = None,
    max_shard_size: int | None = None,
    prefix: str | None = None,
    select: str | Iterable[str] | None = None,
    metadata: Mapping[Any, Any] | None = None,
    skip_damaged: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> SaveReport:
    """Copy anything that `open` reads, with the options of `save`. One of ours may be its own target.

    The target's suffix, or `format`, chooses another library's format: "safetensors", "torch", "npz", "npy", "b2nd",
    "json", "msgpack" or "onnx". The first two also write a model's folder, in shards of up to `max_shard_size` bytes.
    What a format cannot hold is refused, or changed with a warning. A warning also names the files of a folder that
    the copy leaves out.

    The copy keeps the source's metadata unless `metadata` is given, and its chunk shapes unless `chunk_size` or a
    rule sets them. `prefix` and `select` pick a part, as in `load`. A delta becomes a full checkpoint, or with `base`
    a delta against that; if its own base must be given, pass it opened as `source`.

    With `skip_damaged` the tensors that `verify` names are left out, with a warning, and the source is never replaced.
    `storage_options` are for a source, a target and bases that are remote.
    """
    check_options(options, [*(convert.__kwdefaults__ or {}), *OPTION_NAMES], "convert")
    target = places.with_options(target, storage_options)
    destination = destination_for(target, format, options.get("container"), max_shard_size)
    encode_metadata(metadata)  # Refuses bad metadata before any read.
    rules, in_place = RuleList(options.get("rules", ())), False
    options["rules"] = rules.rules
    with open(source, storage_options=storage_options) as whole:
        reshaping = (prefix, select, whole._view, options.get("chunk_size"), rules)
        if isinstance(target, str | os.PathLike):
            needed = _why_needed(whole, skip_damaged, any(reshaping) or options.get("base") is not None)
            in_place = protect_source(whole._source, places.resolve(target), destination is None, needed)
        part = picked(whole, prefix, select)
        if skip_damaged:
            part = without_damage(part, options.get("threads"), options.get("progress"))
        metadata = kept_metadata(whole, metadata)
        if in_place:
            _refuse_idle_excludes(part, rules)
            if STEP_KEY in whole.metadata:  # Without it the step would drop out of its run.
                metadata.setdefault(STEP_KEY, whole.metadata[STEP_KEY])
        warn(whole._source.left_out(_kept_names(metadata)), stacklevel=2)
        if destination is None:
            return save(part, target, metadata, storage_options=storage_options, **options)
        return _export(part, destination, metadata, **options)


def kept_metadata(checkpoint: Checkpoint, replacement: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """The metadata of a copy. A model's config and tokenizer files stay, unless `replacement` has their key."""
    source = checkpoint._source
    metadata = dict(checkpoint.metadata if replacement is None else replacement)
    if FILES_KEY not in metadata:
        read = source.read_model_files if isinstance(source, ForeignSource) else None
        metadata[FILES_KEY] = pack_files(read()) if read else checkpoint.metadata.get(FILES_KEY)
    if not metadata[FILES_KEY]:
        del metadata[FILES_KEY]
    return metadata


def _kept_names(metadata: Mapping[Any, Any]) -> list[str]:
    files = metadata.get(FILES_KEY)
    return list(files) if isinstance(files, Mapping) else []


def _export(
    part: Checkpoint,
    destination: Destination,
    metadata: Mapping[Any, Any],
    rules: Rules = (),
    **options: Any,
) -> SaveReport:
    """The one place where a checkpoint is handed to an exporter."""
    for name in _OWN_OPTIONS:
        default = getattr(SaveOptions, name)
        value = options.pop(name, default)
        if value is not default and not (isinstance(value, str) and value == default):
            raise UsageError(f"{name} is an option of our own format, not of {destination.format}. Leave it out.")
    listed = RuleList(rules).rules
    if any(rule.codec is not None or rule.chunks is not None for rule in listed):
        raise UsageError(f"A rule's codec and chunks are for our own format, not {destination.format}. Leave them out.")
    with with_rules(part, listed, options.get("threads")) as view:
        report = export(view, destination, metadata, **options)
        return replace(report, losses=view._source.losses) if isinstance(view._source, LossySource) else report


def _refuse_idle_excludes(part: Checkpoint, rules: RuleList) -> None:
    """In place, a warning would come after the only exact copy has gone."""
    if rules.lossy:
        rules.note_names(list(part))
        for message in rules.idle_excludes():
            raise UsageError(f"{message} Nothing was changed.")


def _why_needed(source: Checkpoint, skip_damaged: bool, changes_id: bool) -> str | None:
    """Why the source must outlive even a faithful copy of it."""
    if skip_damaged:
        return "a damaged source is the only trace of what the copy leaves out"
    if changes_id and STEP_KEY in source.metadata:
        return "other steps of its run may need it as their base"
    return None
