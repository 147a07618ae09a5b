"""The flags that make a lossy rule."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import typer

from ..errors import UsageError
from ..rules import Rule, Rules

RulesFile: TypeAlias = Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file of [[rule]] tables.")]
Dtype: TypeAlias = Annotated[str | None, typer.Option(help="Lossy: cast to bf16, fp16, fp8 or another floating type.")]
Bits: TypeAlias = Annotated[int | None, typer.Option(help="Lossy: quantize to 8, 4 or 2 bits.")]
GroupSize: TypeAlias = Annotated[
    str | None, typer.Option(help="Elements for each scale (64 by default), or 'channel'.")
]
Prune: TypeAlias = Annotated[float | None, typer.Option(help="Lossy: zero this fraction, smallest first.")]
PruneScope: TypeAlias = Annotated[str | None, typer.Option(help="Of each 'tensor' (the default), or of the 'model'.")]
PruneBelow: TypeAlias = Annotated[float | None, typer.Option(help="Lossy: zero each smaller magnitude.")]
Pattern: TypeAlias = Annotated[
    str | None, typer.Option(help="The tensors that the lossy flags apply to; all by default.")
]
Exclude: TypeAlias = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Tensors to spare. Repeatable.")]


def rules_from(file: str | None, **flags: Any) -> Rules:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if file is not None and given:
        raise UsageError("--rules cannot go with the lossy flags. Put those in the file.")
    if not given:
        return file or ()
    if str(given.get("group_size")).isdecimal():
        given["group_size"] = int(given["group_size"])
    rule = Rule(given.pop("pattern", "*"), **given)
    if not rule.lossy:
        raise UsageError("--pattern and --exclude need --dtype, --bits, --prune or --prune-below. See also --select.")
    return [rule]
