"""The options of `save`, as every way to save passes them on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import check_options
from ..lossy.rules import Rules
from ..progress import ProgressArgument
from ..storage.urls import StorageOptions


@dataclass(frozen=True)
class SaveOptions:
    codec: str = "auto"
    level: int | None = None
    chunk_size: int | None = None
    base: Any = None
    rules: Rules = ()
    container: str | None = None
    threads: int | None = None
    progress: ProgressArgument = None
    storage_options: StorageOptions = None

    @classmethod
    def of(cls, given: Mapping[str, Any], caller: str) -> SaveOptions:
        """From the `**options` of a public call."""
        check_options(given, OPTION_NAMES, caller)
        return cls(**given)


OPTION_NAMES = [field.name for field in fields(SaveOptions)]
