"""The options of `save` that a sharded save takes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import UnsupportedError, UsageError, check_options
from ..lossy.rules import RuleList
from ..parallel import thread_count
from ..storage import addresses
from ..writing.options import OPTION_NAMES, Chooser, SaveOptions


def sharded_options(given: Mapping[str, Any]) -> SaveOptions:
    check_options(given, [name for name in OPTION_NAMES if name != "container"], "A sharded save")
    return checked_options(SaveOptions(**given))


def checked_options(options: SaveOptions) -> SaveOptions:
    Chooser(options.codec, options.level, options.chunk_size, lambda codec: codec)
    thread_count(options.threads)
    if not isinstance(options.base, str | os.PathLike | None):
        raise UsageError(f"The base of a sharded save must be a path, not a {type(options.base).__name__}.")
    rules = RuleList(options.rules).rules
    if any(rule.prune is not None for rule in rules):
        raise UnsupportedError(
            "prune= ranks the values of a whole tensor, which no rank has. Use prune_below=, or `convert` afterwards."
        )
    return replace(options, rules=rules)


def checked_folder(path: Any, storage_options: Mapping[str, Any] | None) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A sharded checkpoint is a folder. Pass its path, not a {type(path).__name__}.")
    return addresses.real(addresses.resolve(path, storage_options))
