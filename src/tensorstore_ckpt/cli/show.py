"""`tsckpt show`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import click
import numpy as np

from ..arrays.array import Array, MemoryArray
from ..arrays.source import lazy_data
from ..errors import UsageError
from ..foreign.gguf_blocks import as_floats, block_type
from ..lossy.rules import matching
from ..operations.statistics import histogram, statistics
from ..parallel import Workers
from ..reading.checkpoint import Checkpoint, opened
from ..reading.views import narrowed
from . import options
from .output import print_json, print_table, say, show_name

_SHOWN_VALUES = 256
_BAR_WIDTH = 40


@click.command(epilog=f"PATH is {options.SOURCES}. NAME may be a pattern, such as '*.bias'.")
@click.argument("path")
@click.argument("name", metavar="NAME[SLICE]")
@options.base
@options.as_json
def show(path: str, name: str, base: str | None, as_json: bool) -> None:
    """Print a tensor's statistics, NaN count, histogram and first values. Or a slice's, such as 'w[0, :8]'."""
    with opened(path, base) as source, Workers() as workers:
        checkpoint = Checkpoint(narrowed(source, None, skip_unknown=True), "numpy", owner=False)
        sliced = None if name in checkpoint else re.fullmatch(r"(.*)\[([^\[\]]*)\]", name, re.DOTALL)
        if sliced and _matches(checkpoint, name) and not _matches(checkpoint, sliced[1]):
            sliced = None  # The brackets are the pattern's.
        pattern, index = (sliced[1], sliced[2]) if sliced else (name, None)
        shown = (_described(checkpoint, each, index, workers) for each in _matches(checkpoint, pattern) or [pattern])
        if as_json:
            print_json(next(shown) if pattern in checkpoint else list(shown))
            return
        for position, described in enumerate(shown):
            if position:
                say()
            _print(described)


def _matches(checkpoint: Checkpoint, pattern: str) -> list[str]:
    if pattern in checkpoint:
        return [pattern]
    return [name for _, found in matching(checkpoint, [pattern]) for name in checkpoint if name in found]


def _described(checkpoint: Checkpoint, name: str, index: str | None, workers: Workers) -> dict[str, Any]:
    tensor = checkpoint[name]
    array: Array = as_floats(lazy_data(tensor)).dense()
    dtype = "float32" if block_type(lazy_data(tensor)) else None
    if index is not None:
        try:
            values = np.asarray(tensor.read(_parse_index(index), dtype=dtype))
        except (IndexError, ValueError) as error:
            raise UsageError(f"Cannot take [{index}] of {name!r}, of the shape {list(tensor.shape)}: {error}") from None
        array = MemoryArray(values.view(array.dtype.carrier), array.dtype)
    found = statistics(array, workers)
    edges, counts = histogram(array, found, workers)
    corner = array.shape if found.count <= _SHOWN_VALUES else _corner(array.shape)
    first_values = array.values(tuple(slice(0, length) for length in corner)).view(array.dtype.numpy)
    heading = {"name": name if index is None else f"{name}[{index}]", "dtype": array.dtype.name, "shape": array.shape}
    return heading | vars(found) | {"bin_edges": edges, "bin_counts": counts, "values": first_values}


def _parse_index(text: str) -> tuple[Any, ...]:
    items: list[Any] = []
    for item in map(str.strip, text.strip().removesuffix(",").split(",")):
        if item in ("...", "None"):
            items.append(... if item == "..." else None)
        elif re.fullmatch(r"-?[0-9]+", item):
            items.append(int(item))
        elif re.fullmatch(r"(-?[0-9]+)?( *: *(-?[0-9]+)?){1,2}", item):
            items.append(slice(*(int(bound) if bound.strip() else None for bound in item.split(":"))))
        else:
            raise ValueError(f"{item!r} is not an integer, a slice such as 2:8, '...' or None")
    return tuple(items)


def _corner(shape: tuple[int, ...]) -> tuple[int, ...]:
    wanted = (*(1,) * len(shape), 4, 8)[-len(shape) :]
    return tuple(map(min, shape, wanted))


def _print(found: Mapping[str, Any]) -> None:
    say(f"{show_name(found['name'])}  {found['dtype']} {list(found['shape'])}")
    labels = {"count": "elements", "nan": "NaN", "infinite": "infinite", "zero": "zero"}
    say("  ".join(f"{label} {found[key]:,}" for key, label in labels.items()))
    if counts := found["bin_counts"]:
        say("  ".join(f"{key} {found[key]:.6g}" for key in ("min", "max", "mean", "std", "norm")))
        say()
        bins = zip(found["bin_edges"], found["bin_edges"][1:], counts, strict=False)
        rows = [(f"{a:.4g}", "to", f"{b:.4g}", f"{n:,}", "#" * -(-_BAR_WIDTH * n // max(counts))) for a, b, n in bins]
        print_table(rows, "><>><")
    say()
    if found["values"].shape != found["shape"]:
        say(f"[{', '.join(f':{length}' for length in found['values'].shape)}] =")
    for line in np.array2string(found["values"], max_line_width=110, precision=5).splitlines():
        say(line)
