"""`tsckpt average`."""

from __future__ import annotations

from contextlib import ExitStack

import click

from ..errors import UsageError
from ..operations import average as averaging
from ..operations.convert import convert
from ..reading.checkpoint import open
from . import options
from .output import counted, print_json, say, size


@click.command(epilog=f"Each SOURCE is {options.SOURCES}.")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--output", required=True, metavar="TARGET", help="What to write, as for `tsckpt convert`.")
@click.option("--weights", metavar="W1,W2,...", help="One for each source. They are divided by their sum.")
@click.option("--format", help="Another library's format, if TARGET's suffix does not tell it.")
@options.prefix
@options.threads
@options.as_json
def average(
    sources: tuple[str, ...],
    output: str,
    weights: str | None,
    format: str | None,
    prefix: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Write the mean of several checkpoints."""
    try:
        numbers = None if weights is None else [float(weight) for weight in weights.split(",")]
    except ValueError:
        raise UsageError(f"--weights takes numbers with commas between them, such as 1,2,1, not {weights!r}.") from None
    with ExitStack() as stack:
        parts = [stack.enter_context(open(source, prefix=prefix)) for source in sources]
        mean = stack.enter_context(averaging.average(parts, numbers))
        report = convert(mean, output, format=format, threads=threads, progress=options.wants_progress())
    if as_json:
        print_json(report)
    else:
        say(
            f"Wrote {output}: {counted(report.tensors, 'tensor')}, {size(report.stored_bytes)}, {report.seconds:.2f} s."
        )
