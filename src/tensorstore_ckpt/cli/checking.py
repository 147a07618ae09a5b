"""`tsckpt verify` and `tsckpt diff`."""

from __future__ import annotations

import math

import click

from ..operations import diff as diffing
from ..operations import verify as verifying
from ..reading.checkpoint import opened
from ..reading.views import narrowed
from . import options
from .output import counted, print_json, print_table, say, show_name, size


@click.command(epilog=f"PATH is {options.SOURCES}.")
@click.argument("path")
@options.base
@options.threads
@options.as_json
def verify(path: str, base: str | None, threads: int | None, as_json: bool) -> None:
    """Read and check every byte. Exits with 1 if anything is damaged."""
    report = verifying.verify(path, base=base, threads=threads, progress=options.wants_progress())
    if as_json:
        print_json({"ok": report.ok} | vars(report))
    elif report.ok:
        caveat = "" if report.checksums else " This format has no checksums, so only its structure was checked."
        say(f"OK: {counted(report.tensors, 'tensor')}, {size(report.raw_bytes)}.{caveat}")
    else:
        for problem in report.problems:
            say(problem.message)
        say(f"DAMAGED: {counted(len(report.problems), 'problem')}.")
    raise SystemExit(0 if report.ok else options.DAMAGED_OR_DIFFERENT)


@click.command(epilog=f"Each is {options.SOURCES}.")
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@options.skip_unknown
@options.base
@options.threads
@options.as_json
def diff(before: str, after: str, skip_unknown: bool, base: str | None, threads: int | None, as_json: bool) -> None:
    """Compare A with the later B bit for bit. Exits with 1 if the states differ."""
    with opened(before, base) as first, opened(after, base) as second:
        states = (narrowed(source, None, skip_unknown=skip_unknown) for source in (first, second))
        report = diffing.diff(*states, threads=threads, progress=options.wants_progress())
    if as_json:
        print_json({"equal": report.equal} | vars(report))
    else:
        _print_differences(report)
    raise SystemExit(0 if report.equal else options.DAMAGED_OR_DIFFERENT)


def _detail(change: diffing.TensorChange) -> str:
    if change.changed_fraction is None or change.max_difference is None:
        return f"{change.before} -> {change.after}"
    parts = [f"{100 * change.changed_fraction:.4g}% of elements"]
    if change.nan:
        parts.append(f"{change.nan:,} to or from NaN")
    if not math.isnan(change.max_difference):
        parts.append(f"{'the rest ' if change.nan else ''}by at most {change.max_difference:.4g}")
    return ", ".join(parts)


def _print_differences(report: diffing.DiffReport) -> None:
    rows = [("added", show_name(name), "") for name in report.added]
    rows += [("removed", show_name(name), "") for name in report.removed]
    rows += [("changed", show_name(change.name), _detail(change)) for change in report.changed]
    rows += [("value", show_name(name), "") for name in report.values]
    rows += [("metadata", show_name(name), "") for name in report.metadata]
    print_table(rows, "<<<")
    if report.equal:
        caveat = " Only the metadata differs, which does not count." if report.metadata else ""
        say(f"Equal: {counted(report.unchanged, 'tensor')}.{caveat}")
    else:
        counts = f"{len(report.added):,} added, {len(report.removed):,} removed, {len(report.changed):,} changed"
        say(f"Different: {counts}, {report.unchanged:,} unchanged; {counted(len(report.values), 'plain value')}.")
