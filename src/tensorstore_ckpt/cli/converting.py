"""`tsckpt convert`."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from ..errors import UsageError
from ..exporting.formats import FORMATS
from ..operations import convert as converting
from ..reading.checkpoint import open
from ..rules import CODEC_NAMES
from ..writing.target import CONTAINERS
from .options import AsJson, BasePath, Prefix, Select, Threads, wants_progress
from .output import counted, print_json, say, share, size


def convert(
    source: Annotated[str, typer.Argument(help="A file in any format, a model's folder, or hf://owner/model.")],
    target: Annotated[
        str, typer.Argument(help="*.tsckpt for one file, *.zarr for a directory, *.h5 for HDF5, or a foreign suffix.")
    ],
    format: Annotated[str | None, typer.Option(help=f"One of {', '.join(FORMATS)}, whatever the suffix.")] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Split a safetensors or torch folder into shards, such as 5GB.")
    ] = None,
    codec: Annotated[str, typer.Option(help=f"One of {', '.join(CODEC_NAMES)}. 'none' can be mapped.")] = "auto",
    level: Annotated[int | None, typer.Option(help="The codec's level.")] = None,
    chunk_size: Annotated[str | None, typer.Option(help="Uncompressed bytes per chunk, such as 256KiB.")] = None,
    container: Annotated[str | None, typer.Option(help=f"One of {', '.join(CONTAINERS)}, whatever the suffix.")] = None,
    base: Annotated[str | None, typer.Option(metavar="PATH", help="Write a delta against this checkpoint.")] = None,
    source_base: BasePath = None,
    prefix: Prefix = None,
    select: Select = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Copy a checkpoint or a model into our format, out of it, or between two others."""
    with open(source, base=source_base) as checkpoint:
        report = converting.convert(
            checkpoint,
            target,
            format=format,
            max_shard_size=None if max_shard_size is None else _parse_size(max_shard_size),
            prefix=prefix,
            select=select or None,
            codec=codec,
            level=level,
            chunk_size=None if chunk_size is None else _parse_size(chunk_size),
            base=base,
            container=container,
            threads=threads,
            progress=wants_progress(),
        )
    if as_json:
        print_json(report)
        return
    sizes = f"{size(report.raw_bytes)} in {size(report.stored_bytes)} ({share(report.stored_bytes, report.raw_bytes)})"
    say(f"Wrote {target}: {counted(report.tensors, 'tensor')}, {sizes}, {report.seconds:.2f} s.")


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise UsageError(f"{text!r} is not a size. Write it as 65536, 256KiB or 4MB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
