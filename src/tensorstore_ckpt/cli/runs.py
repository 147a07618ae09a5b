"""`tsckpt log` and `tsckpt gc`."""

from __future__ import annotations

import time
from dataclasses import replace

import click

from ..errors import UsageError, suggestion
from ..run.cleanup import collect_garbage, collect_pieces, find_run
from ..run.history import StepRecord
from . import curves, options
from .output import counted, print_json, print_table, say, share, size

_RUN = "RUN is the folder of a CheckpointManager."
_prefix = click.option("--prefix", help="The prefix of the run, if the folder has several.")


@click.command(epilog=_RUN)
@click.argument("run")
@_prefix
@click.option("--metric", multiple=True, metavar="NAME", help="Only this metric. Repeatable.")
@click.option("--all", "everything", is_flag=True, help="Also list deleted and only recorded steps.")
@click.option("--plot", metavar="FILE", help="Draw the metrics into an image.")
@options.as_json
def log(
    run: str, prefix: str | None, metric: tuple[str, ...], everything: bool, plot: str | None, as_json: bool
) -> None:
    """Show the steps of a training run: metrics, sizes, bases, and why each is kept."""
    folder = find_run(run, prefix)
    records, totals = folder.records(folder.saved_policy), folder.statistics()
    names = list(dict.fromkeys(name for record in records for name in record.metrics))
    for name in metric:
        if name not in names:
            raise UsageError(f"The run has no metric {name!r}. {suggestion(name, names, f'It has {names}.')}")
    series = {
        name: {record.step: record.metrics[name] for record in records if name in record.metrics}
        for name in metric or names
    }
    if plot is not None:
        curves.plot(series, list(folder.files), plot)
    if as_json:
        damaged = {step: str(error) for step, error in folder.corrupt.items()}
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
    for step, error in folder.corrupt.items():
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


@click.command(epilog=f"{_RUN} It may also be that of one sharded checkpoint.")
@click.argument("run")
@_prefix
@click.option("--keep-last", type=int, metavar="N", help="In place of the run's keep_last.")
@click.option("--keep-every", type=int, metavar="N", help="In place of the run's keep_every.")
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@click.option("--force", is_flag=True, help="No job writes there any more, though the last one did not say so.")
@options.as_json
def gc(
    run: str,
    prefix: str | None,
    keep_last: int | None,
    keep_every: int | None,
    dry_run: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Delete the steps that the run's policy does not keep, and what crashed saves left behind."""
    overrides = {name: n for name, n in (("keep_last", keep_last), ("keep_every", keep_every)) if n is not None}
    result = collect_pieces(run, dry_run, force) or collect_garbage(
        find_run(run, prefix),
        lambda policy: replace(policy, **overrides),  # type: ignore[arg-type]
        dry_run,
        force,
    )
    if as_json:
        print_json({"dry_run": dry_run} | vars(result))
        return
    verb = "would delete" if dry_run else "deleted"
    rows = {step: ["keep", str(step), ", ".join(reasons)] for step, reasons in result.kept.items()}
    rows |= {step: [verb, str(step), ""] for step in result.deleted}
    print_table([rows[step] for step in sorted(rows)] + [[verb, "", name] for name in result.temporary_files], "<><")
    steps = f"{counted(len(result.deleted), 'step')}, {size(result.freed_bytes)}"
    say(f"{verb.capitalize()} {steps}, and {counted(len(result.temporary_files), 'file')} of failed saves.")
