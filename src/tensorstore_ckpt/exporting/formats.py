"""Which format a target asks for, and the call that writes it."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import UnsupportedError, UsageError, storage_errors, suggestion
from ..lossy.rules import integer
from ..parallel import Workers
from ..progress import Progress, ProgressArgument
from ..reading.checkpoint import Checkpoint
from ..storage import places
from ..writing.session import SaveReport
from ..writing.target import EXPORT_SUFFIXES, UNWRITTEN_SUFFIXES, Target
from .job import Job

FORMATS = tuple(dict.fromkeys(EXPORT_SUFFIXES.values()))
_WITH_FOLDERS = ("safetensors", "torch")
_STREAMED = ("safetensors", "npy", "b2nd", "json", "msgpack")


class Destination(NamedTuple):
    format: str
    path: str
    is_folder: bool
    max_shard_size: int | None


def destination_for(
    target: Target, format: str | None, container: str | None, max_shard_size: int | None
) -> Destination | None:
    """None for a checkpoint of our own."""
    is_path = isinstance(target, str | os.PathLike)
    name = os.fsdecode(target) if isinstance(target, str | os.PathLike) else ""
    suffix = os.path.splitext(name)[1].lower()
    if format is not None and container is not None:
        raise UsageError("container= is for our own format, and format= for the others. Pass only one of them.")
    if format is None and container is None and suffix in UNWRITTEN_SUFFIXES:
        raise UsageError(f"Cannot write a {suffix} file. Name it *.tsckpt, or choose a format from {FORMATS}.")
    if format is None and container is None:
        format = EXPORT_SUFFIXES.get(suffix)
    if format is not None and format not in FORMATS:
        meant = EXPORT_SUFFIXES.get(f".{format}", str(format))
        raise UsageError(f"Unknown format {format!r}. {suggestion(meant, FORMATS, f'Use one of {FORMATS}.')}")
    if max_shard_size is not None:
        if format not in _WITH_FOLDERS or suffix in EXPORT_SUFFIXES:
            raise UsageError("Shards need a folder as the target, with the format 'safetensors' or 'torch'.")
        if (integer(max_shard_size) or 0) < 1:
            raise UsageError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}.")
    if format is None:
        return None
    if not is_path:
        raise UsageError(f"The format {format!r} is written to a path, not to a {type(target).__name__}. Pass a path.")
    path = places.resolve(name)
    named_folder = path.endswith(("/", os.sep)) or os.path.isdir(path)
    if named_folder and format not in _WITH_FOLDERS:
        raise UsageError(f"The format {format!r} is one file, but {path!r} is a folder. Name a file.")
    by_default = format == "safetensors" and suffix not in EXPORT_SUFFIXES
    is_folder = named_folder or by_default or max_shard_size is not None
    if isinstance(path, places.Url) and (is_folder or format not in _STREAMED):
        raise UnsupportedError(
            f"Cannot write {path!r}: only one file of {', '.join(_STREAMED)} can be streamed to a store. "
            "Convert to a local path and upload the result."
        )
    return Destination(format, path, is_folder, integer(max_shard_size))


def export(
    checkpoint: Checkpoint,
    destination: Destination,
    metadata: Mapping[Any, Any],
    threads: int | None = None,
    progress: ProgressArgument = None,
) -> SaveReport:
    """Write all of an open checkpoint. A foreign file has no id."""
    start = time.perf_counter()
    format, path, is_folder, max_shard_size = destination
    writer = importlib.import_module(f".to_{format}", __package__)
    with Workers(threads) as workers, Progress(progress, "Converting") as counter:
        job = Job(checkpoint, format, path, metadata, workers, counter)
        with storage_errors(f"write {path!r}"):
            if is_folder:
                writer.write_folder(job, max_shard_size)
            else:
                job.leave_out_model_files()
                writer.write(job)
    return SaveReport(None, len(job.entries), job.raw_bytes, job.stored_bytes, time.perf_counter() - start)
