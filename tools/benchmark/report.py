"""Results as Markdown, ready for the docs."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence


def table(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [list(heading), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)


def timings(title: str, times: Mapping[str, Sequence[float]]) -> None:
    table(title, ["", "Median"], ([name, median_milliseconds(found)] for name, found in times.items()))


def targets(rows: Iterable[tuple[str, float, float]], at_least: bool = False) -> None:
    """Each row has what was measured, its value, and the most that it should be, or the least."""
    print()
    for what, value, limit in rows:
        bound, met = ("least", value >= limit) if at_least else ("most", value <= limit)
        print(f"- {what}: {value:.4g} (target: at {bound} {limit:.3g}){'' if met else ' MISSED'}", flush=True)


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.0f} MB"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 0.01 else 0}f} ms"


def median_milliseconds(times: Sequence[float]) -> str:
    return milliseconds(statistics.median(times))
