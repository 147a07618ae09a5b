"""`tsckpt log` and `tsckpt gc`."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Annotated, TypeAlias

import typer

from ..errors import UsageError, suggestion
from ..training.history import StepRecord
from ..training.housekeeping import collect_garbage, find_run
from ..training.statistics import statistics_of
from . import curves
from .options import AsJson
from .output import counted, print_json, print_table, say, share, size

RunPath: TypeAlias = Annotated[str, typer.Argument(metavar="RUN", help="The folder of a CheckpointManager.")]
RunPrefix: TypeAlias = Annotated[str | None, typer.Option(help="The prefix of the run, if the folder has several.")]


def log(
    run: RunPath,
    prefix: RunPrefix = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this metric. Repeatable.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also list deleted and only recorded steps.")] = False,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the metrics into an image.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the steps of a training run: metrics, sizes, bases, and why each is kept."""
    folder = find_run(run, prefix)
    records, totals = folder.records(folder.saved_policy), statistics_of(folder)
    names = list(dict.fromkeys(name for record in records for name in record.metrics))
    for name in metric or ():
        if name not in names:
            raise UsageError(f"The run has no metric {name!r}. {suggestion(name, names, f'It has {names}.')}")
    series = {
        name: {record.step: record.metrics[name] for record in records if name in record.metrics}
        for name in metric or names
    }
    if plot is not None:
        curves.plot(series, list(folder.files), plot)
    if as_json:
        damaged = {step: str(error) for step, error in folder.broken.items()}
        print_json({"steps": list(folder.files), "damaged": damaged, "history": records, "statistics": totals})
        return
    shown = [record for record in records if everything or record.step in folder.files]
    print_table(
        (_row(record, list(series), record.step in folder.files) for record in shown),
        "><>" + ">" * len(series) + ">><",
        ["step", "time (UTC)", "epoch", *series, "size", "base", "kept"],
    )
    if series:
        say()
    values = {name: list(curve.values()) for name, curve in series.items()}
    print_table(
        ([name, curves.sparkline(line), f"{line[0]:.5g} -> {line[-1]:.5g}"] for name, line in values.items()), "<<<"
    )
    say()
    for step, error in folder.broken.items():
        say(f"Step {step} does not open. {error}")
    say(
        f"{counted(totals.steps, 'step')} on disk of {totals.saves:,} saved: {size(totals.stored_bytes)}, "
        f"{share(totals.stored_bytes, totals.raw_bytes)} of raw. "
        f"Saving took {totals.seconds:.1f} s, and stalled training for {totals.stalled_seconds:.1f} s."
    )


def _row(record: StepRecord, metrics: list[str], on_disk: bool) -> list[str]:
    fate = "no: gc would delete it" if on_disk else "deleted" if record.id else ""
    return [
        str(record.step),
        time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(record.time)),
        "" if record.epoch is None else str(record.epoch),
        *(f"{record.metrics[name]:.5g}" if name in record.metrics else "" for name in metrics),
        size(record.stored_bytes) if record.id else "",
        "" if record.base is None else str(record.base),
        ", ".join(record.kept) or fate,
    ]


def gc(
    run: RunPath,
    prefix: RunPrefix = None,
    keep_last: Annotated[int | None, typer.Option(metavar="N", help="In place of the run's keep_last.")] = None,
    keep_every: Annotated[int | None, typer.Option(metavar="N", help="In place of the run's keep_every.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the steps that the run's policy does not keep, and the temporary files of crashed saves."""
    overrides = {name: n for name, n in (("keep_last", keep_last), ("keep_every", keep_every)) if n is not None}
    result = collect_garbage(find_run(run, prefix), lambda policy: replace(policy, **overrides), dry_run)  # type: ignore[arg-type]
    if as_json:
        print_json({"dry_run": dry_run} | vars(result))
        return
    verb = "would delete" if dry_run else "deleted"
    rows = {step: ["keep", str(step), ", ".join(reasons)] for step, reasons in result.kept.items()}
    rows |= {step: [verb, str(step), ""] for step in result.deleted}
    print_table([rows[step] for step in sorted(rows)] + [[verb, "", name] for name in result.temporary_files], "<><")
    say(f"{verb.capitalize()} {counted(len(result.deleted), 'step')}, {size(result.freed_bytes)}.")
