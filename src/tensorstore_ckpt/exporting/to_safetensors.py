"""safetensors, written header first, since its library needs every tensor in memory."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import msgspec

from ..foreign.notes import NOTES_KEY
from ..foreign.safetensors import MAX_HEADER_BYTES, TYPES
from ..foreign.shards import SAFETENSORS_NAME
from ..storage.outputs import FileOutput, Output
from .job import Entry, Job
from .model_folder import split_into_shards, write_model_folder

_TYPE_NAMES = {ours: theirs for theirs, ours in TYPES.items()}


def _plan(job: Job, max_shard_size: int | None) -> tuple[list[list[Entry]], dict[str, str], dict[str, str]]:
    """The shards, the metadata of each, and what the first has besides."""
    job.check_types(_TYPE_NAMES)
    job.check_names(lambda name: name != "__metadata__")
    for entry in job.entries:
        if math.prod(entry.shape) * entry.dtype.bits % 8:
            raise job.refusal(f"{entry.name!r}, whose {entry.dtype.name} elements end inside a byte", "Pad or cast it.")
    job.flatten()
    job.copy_ties()
    job.make_dense()
    # The format allows no padding, so only the widest type first keeps every tensor aligned.
    shards = split_into_shards(job.entries, max_shard_size, keep_ties=False)
    shards = [sorted(shard, key=lambda entry: -entry.dtype.itemsize) for shard in shards]
    metadata = job.text_metadata()
    notes = job.notes({entry.name: entry.tensor for shard in shards for entry in shard})
    return shards, metadata, {NOTES_KEY: notes.decode()} if notes else {}


def _write_file(job: Job, entries: list[Entry], metadata: dict[str, str], output: Output) -> None:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for entry in entries:
        offsets = (position, position := position + entry.nbytes)
        header[entry.name] = {"dtype": _TYPE_NAMES[entry.dtype.name], "shape": entry.shape, "data_offsets": offsets}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise job.refusal(f"a header of {len(text):,} bytes", "Leave out some metadata or plain values.")
    output.write(len(text).to_bytes(8, "little") + text)
    for entry in entries:
        for block in job.packed_blocks(entry):
            output.write(block)


def write(job: Job) -> None:
    (entries,), metadata, notes = _plan(job, None)
    with job.output() as output:
        _write_file(job, entries, metadata | notes, output)


def write_folder(job: Job, max_shard_size: int | None) -> None:
    files = job.take_model_files()
    shards, metadata, notes = _plan(job, max_shard_size)
    metadata.setdefault("format", "pt")  # transformers 4 refuses metadata that lacks it.

    def write_shard(entries: list[Entry], path: str) -> None:
        with contextlib.closing(FileOutput(path)) as output:
            _write_file(job, entries, metadata | notes if entries is shards[0] else metadata, output)
            output.finish(flush=False)

    write_model_folder(job, SAFETENSORS_NAME, shards, write_shard, files)
