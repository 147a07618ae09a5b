"""The flags that make a lossy rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..errors import UsageError
from ..lossy.rules import Rule, Rules, is_lossy

Command = TypeVar("Command", bound=Callable[..., None])

_OPTIONS = (
    click.option("--rules", "file", metavar="FILE", help="A TOML file of [[rule]] tables."),
    click.option("--dtype", help="Lossy: cast to bf16, fp16, fp8 or another floating type."),
    click.option("--bits", type=int, help="Lossy: quantize to 8, 4 or 2 bits."),
    click.option("--group-size", help="Elements for each scale (64 by default), or 'channel'."),
    click.option("--prune", type=float, help="Lossy: zero this fraction, smallest first."),
    click.option("--prune-scope", help="Of each 'tensor' (the default), or of the 'model'."),
    click.option("--prune-below", type=float, help="Lossy: zero each smaller magnitude."),
    click.option("--pattern", help="The tensors that the lossy flags apply to; all by default."),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Tensors to spare. Repeatable."),
)


def rule_options(command: Command) -> Command:
    """The command gets the arguments of `rules_from`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def rules_from(file: str | None, **flags: Any) -> Rules:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    if file is not None and given:
        raise UsageError("--rules cannot go with the lossy flags. Put those in the file.")
    if not given:
        return file or ()
    if str(given.get("group_size")).isdecimal():
        given["group_size"] = int(given["group_size"])
    rule = Rule(given.pop("pattern", "*"), **given)
    if not is_lossy(rule):
        raise UsageError("--pattern and --exclude need --dtype, --bits, --prune or --prune-below. See also --select.")
    return [rule]
