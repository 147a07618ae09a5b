"""Arguments that several commands share."""

from __future__ import annotations

import sys

import click

SOURCES = (
    "a file in any format, a model's folder, a run's folder (for its latest step), hf://owner/model, "
    "or an address in a bucket or on a server"
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prefix = click.option("--prefix", help="Only this subtree, with the prefix cut off its names.")
select = click.option(
    "--select", multiple=True, metavar="PATTERN", help="Only tensors that match, such as '*.weight'. Repeatable."
)
skip_unknown = click.option(
    "--skip-unknown", is_flag=True, help="Leave out a torch file's objects of unknown classes, and name them."
)
base = click.option("--base", metavar="PATH", help="The base of a delta, if it is not where the delta says.")
threads = click.option("--threads", type=int, help="By default, one for each usable CPU.")

DAMAGED_OR_DIFFERENT, USAGE, FAILURE = 1, 2, 3


def wants_progress() -> bool:
    return sys.stderr.isatty()
