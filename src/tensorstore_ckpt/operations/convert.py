"""`convert`: from any source to a checkpoint or to another library's format."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..arrays.source import Source, lazy_tree
from ..errors import UnsupportedError, UsageError, check_options, storage_errors, suggestion, warn
from ..foreign.export import ExportJob
from ..foreign.formats import SUFFIXES, UNWRITTEN_SUFFIXES, WRITTEN, Format
from ..foreign.model_files import ADAPTER_CONFIG, CONFIG, FILES_KEY, pack_files, unpack_files
from ..foreign.source import ForeignSource
from ..format.manifest import STEP_KEY
from ..format.step_names import PUBLISHED_KEY, parse_step_name
from ..format.tree_json import encode_metadata
from ..frameworks.base import Recipe
from ..lossy.rules import RuleList, Rules, integer
from ..lossy.source import LossySource
from ..parallel import Workers
from ..progress import Progress, ProgressArgument
from ..reading.checkpoint import AnySource, opened
from ..reading.engine import Request, read_tensors
from ..reading.load import with_rules
from ..reading.renaming import Rename, renamed
from ..reading.views import model_part, narrowed, without
from ..storage import addresses
from ..storage.urls import StorageOptions
from ..writing.catalog import SaveReport
from ..writing.options import OPTION_NAMES, SaveOptions
from ..writing.save import save
from ..writing.target import Target, protect_source
from .lora.step import adapter_of_step
from .verify import without_damage

# The options of `save` that only our own format has.
_OWN_OPTIONS = ("codec", "level", "chunk_size", "base", "container")


class _Destination(NamedTuple):
    format: Format
    path: str
    is_folder: bool
    max_shard_size: int | None


def convert(
    source: AnySource,
    target: Target,
    *,
    format: str | None = None,
    max_shard_size: int | None = None,
    prefix: str | None = None,
    select: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    metadata: Mapping[Any, Any] | None = None,
    skip_damaged: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> SaveReport:
    """Copy anything that `open` reads, with the options of `save`. One of ours may be its own target.

    The target's suffix, or `format`, chooses another library's format: "safetensors", "torch", "npz", "npy", "b2nd",
    "json", "msgpack" or "onnx". The first two also write a model's folder, in shards of up to `max_shard_size` bytes.
    What a format cannot hold is refused, or changed with a warning. A warning also names the files of a folder that
    the copy leaves out. Of a training state that keeps a config, a model's folder gets the "model" alone.

    The copy keeps the source's metadata unless `metadata` is given, and its chunk shapes unless `chunk_size` or a
    rule sets them. `prefix` and `select` pick a part, as in `load`. `drop` leaves out the tensors, plain values and
    branches that match its patterns, and `rename` then gives other names, as in `open`. A delta becomes a full
    checkpoint, or with `base` a delta against that; if its own base must be given, pass it opened as `source`.

    With `skip_damaged` the tensors that `verify` names are left out, with a warning, and the source is never replaced.
    `storage_options` are for a source, a target and bases that are remote.
    """
    check_options(options, [*(convert.__kwdefaults__ or {}), *OPTION_NAMES], "convert")
    target = addresses.with_options(target, storage_options)
    destination = _destination_for(target, format, options.get("container"), max_shard_size)
    encode_metadata(metadata)  # Refuses bad metadata before any read.
    rules, in_place = RuleList(options.get("rules", ())), False
    options["rules"] = rules.rules
    with opened(source, storage_options=storage_options) as shown:
        reshaping = (prefix, select, drop, rename, shown is not shown.whole, options.get("chunk_size"), rules)
        if isinstance(target, str | os.PathLike):
            _refuse_own_run(shown, addresses.resolve(target))
            needed = _why_needed(shown, skip_damaged, any(reshaping) or options.get("base") is not None)
            in_place = protect_source(shown, addresses.resolve(target), destination is None, needed)

        def picked(whole: Source, prefix: str | None) -> Source:
            return renamed(narrowed(without(narrowed(whole, prefix), drop), None, select), rename)

        part, own_files = picked(shown, prefix), FILES_KEY not in (metadata or {})
        metadata = kept_metadata(shown, metadata)
        has_config = not {CONFIG, ADAPTER_CONFIG}.isdisjoint(_kept_names(metadata))
        if has_config and destination is not None and destination.is_folder:
            if prefix is None:
                part = adapter_of_step(part) or model_part(part)
            elif prefix == "model" and (adapter := adapter_of_step(shown)):
                part = picked(adapter, None)
        if skip_damaged:
            part = without_damage(part, options.get("threads"), options.get("progress"))
        is_whole_copy = part.names == shown.whole.names and own_files
        if in_place:
            _refuse_idle_excludes(part, rules)
            if STEP_KEY in shown.metadata():  # Without it the step would drop out of its run.
                metadata.setdefault(STEP_KEY, shown.metadata()[STEP_KEY])
        warn(shown.left_out(_kept_names(metadata)), stacklevel=2)
        if not part.names:
            warn([f"The copy of {shown.label!r} holds no tensor at all. Check it with `tsckpt ls`."], stacklevel=2)
        if destination is None:
            return save(lazy_tree(part), target, metadata, storage_options=storage_options, **options)
        return _export(part, destination, metadata, is_whole_copy, **options)


def _destination_for(
    target: Target, name: str | None, container: str | None, max_shard_size: int | None
) -> _Destination | None:
    """None for a checkpoint of our own."""
    path = os.fsdecode(target) if isinstance(target, str | os.PathLike) else None
    suffix, names = os.path.splitext(path or "")[1].lower(), tuple(WRITTEN)
    if name is not None and container is not None:
        raise UsageError("container= is for our own format, and format= for the others. Pass only one of them.")
    if name is None and container is None:
        if suffix in UNWRITTEN_SUFFIXES:
            raise UsageError(f"Cannot write a {suffix} file. Name it *.tsckpt, or choose a format from {names}.")
        name = SUFFIXES.get(suffix)
    if name is not None and name not in names:
        meant = SUFFIXES.get(f".{name}", str(name))
        raise UsageError(f"Unknown format {name!r}. {suggestion(meant, names, f'Use one of {names}.')}")
    format = None if name is None else WRITTEN[name]
    if max_shard_size is not None:
        if format is None or not format.as_model_folder or suffix in SUFFIXES:
            raise UsageError("Shards need a folder as the target, with the format 'safetensors' or 'torch'.")
        if (integer(max_shard_size) or 0) < 1:
            raise UsageError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}.")
    if format is None:
        return None
    if path is None:
        raise UsageError(f"The format {name!r} is written to a path, not to a {type(target).__name__}. Pass a path.")
    path = addresses.resolve(path)
    named_folder = path.endswith(("/", os.sep)) or os.path.isdir(path)
    if named_folder and not format.as_model_folder:
        raise UsageError(f"The format {name!r} is one file, but {path!r} is a folder. Name a file.")
    by_default = name == "safetensors" and suffix not in SUFFIXES
    is_folder = named_folder or by_default or max_shard_size is not None
    if addresses.store_for(path).is_remote and (is_folder or not format.streamed):
        streamed = ", ".join(other.name for other in WRITTEN.values() if other.streamed)
        raise UnsupportedError(
            f"Cannot write {path!r}: only one file of {streamed} can be streamed to a store. "
            "Convert to a local path and upload the result."
        )
    return _Destination(format, path, is_folder, integer(max_shard_size))


def kept_metadata(source: Source, replacement: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """The metadata of a copy. A model's config and tokenizer files stay, unless `replacement` has their key."""
    metadata = dict(source.metadata() if replacement is None else replacement)
    if FILES_KEY not in metadata:
        read = source.whole.read_model_files if isinstance(source.whole, ForeignSource) else None
        metadata[FILES_KEY] = pack_files(read()) if read else _stored_files(source.whole)
    if not metadata[FILES_KEY]:
        del metadata[FILES_KEY]
    return metadata


def _stored_files(source: Source) -> Any:
    """A published delta has those of the last version that brought any."""
    metadata = source.metadata()
    while FILES_KEY not in metadata and PUBLISHED_KEY in metadata and source.base is not None:
        source = source.base
        metadata = source.metadata()
    return metadata.get(FILES_KEY)


def _kept_names(metadata: Mapping[Any, Any]) -> list[str]:
    files = metadata.get(FILES_KEY)
    return list(files) if isinstance(files, Mapping) else []


def _export(
    part: Source,
    destination: _Destination,
    metadata: Mapping[Any, Any],
    is_whole_copy: bool,
    rules: Rules = (),
    threads: int | None = None,
    progress: ProgressArgument = None,
    **options: Any,
) -> SaveReport:
    """The one place where a checkpoint is handed to a foreign format's writer. A foreign file has no id."""
    start, (format, path, is_folder, max_shard_size) = time.perf_counter(), destination
    for name in _OWN_OPTIONS:
        default = getattr(SaveOptions, name)
        value = options.get(name, default)
        if value is not default and not (isinstance(value, str) and value == default):
            raise UsageError(f"{name} is an option of our own format, not of {format.name}. Leave it out.")
    listed = RuleList(rules).rules
    if any(rule.codec is not None or rule.chunks is not None for rule in listed):
        raise UsageError(f"A rule's codec and chunks are for our own format, not {format.name}. Leave them out.")
    files = unpack_files(metadata, part.label)
    metadata = {key: value for key, value in metadata.items() if key != FILES_KEY}

    def read_whole(recipes: Iterable[tuple[str, Recipe]]) -> dict[str, Any]:
        return dict(read_tensors([Request(*named) for named in recipes], threads, None, "Converting"))

    with (
        with_rules(part, listed, threads) as source,
        Workers(threads) as workers,
        Progress(progress, "Converting") as counter,
    ):
        job = ExportJob(source, format.name, path, metadata, files, workers, counter, read_whole)
        job.is_whole_copy = is_whole_copy
        with storage_errors(f"write {path!r}"):
            if is_folder:
                format.module.write_folder(job, max_shard_size)
            else:
                job.leave_out_model_files()
                format.module.write(job)
        report = SaveReport(None, len(job.entries), job.raw_bytes, job.stored_bytes, time.perf_counter() - start)
        return replace(report, losses=source.losses) if isinstance(source, LossySource) else report


def _refuse_own_run(source: Source, target: str) -> None:
    """In a bucket nothing else would stop a file of the folder's name, which would hide the run."""
    address = source.address
    if address and STEP_KEY in source.metadata():
        folder, name = addresses.store_for(address).split(address)
        if parse_step_name(name) and folder == addresses.real(target):
            raise UsageError(f"Cannot convert to {target!r}: it is the folder of the run. Choose another name.")


def _refuse_idle_excludes(part: Source, rules: RuleList) -> None:
    """In place, a warning would come after the only exact copy has gone."""
    if rules.lossy:
        rules.note_names(part.names)
        for message in rules.idle_excludes():
            raise UsageError(f"{message} Nothing was changed.")


def _why_needed(source: Source, skip_damaged: bool, changes_id: bool) -> str | None:
    """Why the source must outlive even a faithful copy of it."""
    if skip_damaged:
        return "a damaged source is the only trace of what the copy leaves out"
    if changes_id and STEP_KEY in source.metadata():
        return "other steps of its run may need it as their base"
    return None
