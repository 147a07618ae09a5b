"""`tsckpt show`."""

from __future__ import annotations

import re
from typing import Any

import click
import numpy as np

from ..arrays.array import Array, MemoryArray
from ..arrays.source import lazy_data
from ..errors import UsageError
from ..operations.statistics import Statistics, statistics
from ..reading.checkpoint import open
from . import options
from .output import print_json, print_table, say, show_name

_SHOWN_VALUES = 256
_BAR_WIDTH = 40


@click.command(epilog=f"PATH is {options.SOURCES}.")
@click.argument("path")
@click.argument("name", metavar="NAME[SLICE]")
@options.base
@options.as_json
def show(path: str, name: str, base: str | None, as_json: bool) -> None:
    """Print a tensor's statistics, NaN count, histogram and first values. Or a slice's, such as 'w[0, :8]'."""
    with open(path, base=base) as checkpoint:
        sliced = None if name in checkpoint else re.fullmatch(r"(.*)\[([^\[\]]*)\]", name, re.DOTALL)
        tensor = checkpoint[sliced[1] if sliced else name]
        array: Array = lazy_data(tensor).dense()
        if sliced:
            try:
                values = np.asarray(tensor[_parse_index(sliced[2])])
            except (IndexError, ValueError) as error:
                raise UsageError(f"Cannot take [{sliced[2]}] of the shape {list(tensor.shape)}: {error}") from None
            array = MemoryArray(values.view(array.dtype.carrier), array.dtype)
        found = statistics(array)
        corner = array.shape if found.count <= _SHOWN_VALUES else _corner(array.shape)
        first_values = array.values(tuple(slice(0, length) for length in corner)).view(array.dtype.numpy)
    if as_json:
        heading = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
        print_json(heading | vars(found) | {"values": first_values})
        return
    say(f"{show_name(name)}  {array.dtype.name} {list(array.shape)}")
    _print_statistics(found)
    say()
    if corner != array.shape:
        say(f"[{', '.join(f':{length}' for length in corner)}] =")
    for line in np.array2string(first_values, max_line_width=110, precision=5).splitlines():
        say(line)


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


def _print_statistics(found: Statistics) -> None:
    spread = [(key, getattr(found, key)) for key in ("min", "max", "mean", "std")]
    counts = [("elements", found.count), ("NaN", found.nan), ("infinite", found.infinite), ("zero", found.zero)]
    say("  ".join(f"{label} {count:,}" for label, count in counts))
    if found.bin_counts:
        say("  ".join(f"{label} {value:.6g}" for label, value in spread))
        say()
        tallest = max(found.bin_counts)
        bins = zip(found.bin_edges, found.bin_edges[1:], found.bin_counts, strict=False)
        rows = [(f"{a:.4g}", "to", f"{b:.4g}", f"{n:,}", "#" * -(-_BAR_WIDTH * n // tallest)) for a, b, n in bins]
        print_table(rows, "><>><")
