"""`tsckpt info` and `tsckpt ls`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

import click

from ..operations.summary import TensorSummary, checkpoint_summary, tensor_summaries
from ..reading.checkpoint import opened
from ..reading.views import narrowed
from . import options
from .output import counted, plain, print_json, print_table, say, share, show_name, size

_LONGEST_VALUE = 200
_DEEPEST = 100
_FORMATS = {
    "file": "single file (Zarr v3 in ZIP)",
    "directory": "Zarr v3 directory",
    "hdf5": "HDF5",
    "sharded": "sharded (an index, and a single file from each rank)",
    "dcp": "torch.distributed.checkpoint",
}


@click.command(epilog=f"PATH is {options.SOURCES}.")
@click.argument("path")
@options.base
@options.as_json
def info(path: str, base: str | None, as_json: bool) -> None:
    """Summarise a checkpoint.

    Its id, parameter count, sizes, chain of bases, files and metadata."""
    with opened(path, base, require_base=False) as source:
        summary = checkpoint_summary(source)
    if as_json:
        print_json(summary)
        return
    stored, raw = summary["stored_bytes"], summary["raw_bytes"]
    rows = [("path", summary["path"]), ("format", _FORMATS.get(summary["format"], summary["format"]))]
    rows += [(key, str(summary[key])) for key in ("version", "id", "created", "writer", "pieces") if summary.get(key)]
    rows += [
        ("tensors", f"{summary['tensors']:,}" + (f" ({summary['tied']:,} tied)" if summary["tied"] else "")),
        ("parameters", f"{summary['parameters']:,}"),
        ("types", ", ".join(f"{name} ({count:,})" for name, count in summary["parameters_by_dtype"].items())),
        ("codecs", ", ".join(f"{name} ({counted(n, 'tensor')})" for name, n in summary["tensors_by_codec"].items())),
        ("raw size", size(raw)),
        ("stored size", f"{size(stored)} ({share(stored, raw + sum(summary.get('files', {}).values()))} of raw)"),
    ]
    rows += [("lossy", f"{steps} ({counted(n, 'tensor')})") for steps, n in summary["tensors_by_lossy_steps"].items()]
    for kind, sizes in summary.get("delta", {}).items():
        raw_part = f"{size(sizes['raw_bytes'])} ({share(sizes['raw_bytes'], raw)})"
        rows.append((kind, f"{raw_part} stored in {size(sizes['stored_bytes'])}"))
    for number, link in enumerate(summary.get("chain", ())):
        found = f"{link['path']} (id {link['id']})" if link["id"] else link["path"]
        rows.append(("its base" if number else "base", f"UNUSABLE: {link['error']}" if link["error"] else found))
    for number, (name, nbytes) in enumerate(summary.get("files", {}).items()):
        rows.append(("" if number else "files", f"{show_name(name)} ({size(nbytes)})"))
    for number, (key, value) in enumerate(plain(summary["metadata"]).items()):
        text = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        rows.append(("" if number else "metadata", text[:_LONGEST_VALUE] + " ..." * (len(text) > _LONGEST_VALUE)))
    print_table(rows, "<<")


@click.command(epilog=f"PATH is {options.SOURCES}.")
@click.argument("path")
@options.prefix
@options.select
@click.option("--tree", is_flag=True, help="Group the names at each '/' and '.', with totals.")
@click.option("--depth", type=click.IntRange(min=1), help="Show the tree down to this level.")
@click.option("--sparsity", is_flag=True, help="Read the tensors, and show their share of zeros.")
@options.base
@options.as_json
def ls(
    path: str,
    prefix: str | None,
    select: Sequence[str],
    tree: bool,
    depth: int | None,
    sparsity: bool,
    base: str | None,
    as_json: bool,
) -> None:
    """List the tensors with their types, shapes and sizes."""
    with opened(path, base, require_base=sparsity) as source:
        tensors = tensor_summaries(narrowed(source, prefix, select or None, skip_unknown=True), sparsity)
    if as_json:
        print_json(tensors)
        return
    if tree or depth:
        rows = list(_tree_rows([(tensor.name, tensor) for tensor in tensors], 0, depth or _DEEPEST))
    else:
        rows = [_tensor_row(show_name(tensor.name), tensor) for tensor in tensors]
    columns = 7 if sparsity else 6
    heading = ("name", "type", "shape", "parameters", "raw", "stored", "zeros")
    print_table([row[:columns] for row in rows], "<<<>>>>"[:columns], heading[:columns])
    parameters, raw, stored, zeros = _totals(tensors)
    totals = f"{counted(len(tensors), 'tensor')}, {parameters} parameters, {raw} raw, {stored} stored"
    say(f"{totals}, {zeros} zeros" if sparsity else totals)


def _totals(tensors: Sequence[TensorSummary]) -> tuple[str, str, str, str]:
    distinct = [tensor for tensor in tensors if tensor.tied_to is None]
    return (
        f"{sum(tensor.parameters for tensor in distinct):,}",
        size(sum(tensor.raw_bytes for tensor in distinct)),
        size(sum(tensor.stored_bytes for tensor in distinct)),
        share(sum((t.sparsity or 0) * t.parameters for t in distinct), sum(t.parameters for t in distinct)),
    )


def _tensor_row(label: str, tensor: TensorSummary) -> tuple[str, ...]:
    dtype = tensor.dtype + {"plain": "", "packed": "", "coo": " sparse"}.get(tensor.encoding, f" {tensor.encoding}")
    if tensor.tied_to is not None:
        return f"{label} -> {tensor.tied_to}", dtype, str(list(tensor.shape)), "", "", "tied", ""
    return label, dtype, str(list(tensor.shape)), *_totals([tensor])


def _tree_rows(tensors: list[tuple[str, TensorSummary]], level: int, depth: int) -> Iterator[tuple[str, ...]]:
    """`tensors` pairs each with what is left of its name."""
    groups: dict[str, list[tuple[str, TensorSummary]]] = {}
    for rest, tensor in tensors:
        head, *tail = re.split(r"(?<=[/.])", rest, maxsplit=1)
        groups.setdefault(head, []).append(("".join(tail), tensor))
    for head in sorted(groups, key=lambda text: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text)):
        members, indent = groups[head], "  " * level
        if len(members) == 1:
            yield _tensor_row(indent + show_name(head + members[0][0]), members[0][1])
            continue
        yield indent + head, "", counted(len(members), "tensor"), *_totals([tensor for _, tensor in members])
        if level + 1 < depth:
            yield from _tree_rows(members, level + 1, depth)
