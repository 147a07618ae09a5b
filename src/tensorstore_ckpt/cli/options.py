"""Arguments that several commands share."""

from __future__ import annotations

import sys
from typing import Annotated, TypeAlias

import typer

SourcePath: TypeAlias = Annotated[
    str, typer.Argument(metavar="PATH", help="A file in any format, a model's folder, or hf://owner/model.")
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Prefix: TypeAlias = Annotated[str | None, typer.Option(help="Only this subtree, with the prefix cut off its names.")]
Select: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only tensors that match, such as '*.weight'. Repeatable.")
]
BasePath: TypeAlias = Annotated[
    str | None, typer.Option(metavar="PATH", help="The base of a delta, if it is not where the delta says.")
]
Threads: TypeAlias = Annotated[int | None, typer.Option(help="By default, one for each usable CPU.")]

DAMAGED_OR_DIFFERENT, USAGE, FAILURE = 1, 2, 3


def wants_progress() -> bool:
    return sys.stderr.isatty()
