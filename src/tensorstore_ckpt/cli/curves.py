"""The metrics of a run, drawn in a line of text or into an image file."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence

from ..errors import UnsupportedError, UsageError, storage_errors

_WIDTH = 40


def sparkline(values: Sequence[float]) -> str:
    """Each mark is the mean of a stretch of values, or "!" if one of them is not finite."""
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    marks, count = "▁▂▃▄▅▆▇█" if unicode else "_.-=+*#@", min(_WIDTH, len(values))
    stretches = [values[len(values) * mark // count : len(values) * (mark + 1) // count] for mark in range(count)]
    # Halved, so that the difference of two cannot overflow.
    means = [sum(value / len(stretch) for value in stretch) / 2 for stretch in stretches]
    finite = list(filter(math.isfinite, means)) or [0.0]
    low, span = min(finite), (max(finite) - min(finite)) or 1.0
    return "".join(
        marks[round((mean - low) / span * (len(marks) - 1))] if math.isfinite(mean) else "!" for mean in means
    )


def plot(curves: Mapping[str, Mapping[int, float]], kept: Sequence[int], path: str) -> None:
    if not curves:
        raise UsageError("The run has no metrics to plot. Pass metrics= to save, or call record.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError("--plot needs matplotlib. Run `pip install matplotlib`.") from None
    figure = Figure(figsize=(8, 0.6 + 2 * len(curves)), layout="constrained")
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for panel, (name, curve) in zip(panels, curves.items(), strict=True):
        marked = [step for step in kept if step in curve]
        panel.plot(list(curve), list(curve.values()), marker="." if len(curve) == 1 else None)
        panel.plot(marked, [curve[step] for step in marked], "o", label="on disk")
        panel.set_ylabel(name, parse_math=False)
    panels[0].legend()
    panels[-1].set_xlabel("step")
    formats = figure.canvas.get_supported_filetypes()
    if path.rpartition(".")[2].lower() not in formats:
        raise UsageError(f"Cannot tell an image format from {path!r}. End it in .png, .svg or .pdf.")
    with storage_errors(f"write {path!r}"):
        figure.savefig(path)
