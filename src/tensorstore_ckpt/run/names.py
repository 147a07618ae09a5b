"""The names in a run's folder."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable

from ..errors import UnsupportedError, UsageError
from ..format.step_names import HISTORY_NAME, PREFIX, parse_step_name, step_name
from ..format.temporary_names import intended_name
from ..storage import addresses
from ..storage.addresses import store_for
from ..storage.urls import StorageOptions

_ASIDE = re.compile(r"(.+)\.damaged(-\d+)?")
# A temporary name may cut the suffix.
_CUT_STEP = re.compile(r"(.+-\d{8,})\.[tsckp]*")


def run_directory(directory: object, storage_options: StorageOptions = None) -> str:
    if not isinstance(directory, str | os.PathLike):
        raise UsageError(f"directory must be a path, not a {type(directory).__name__}.")
    path = addresses.real(addresses.resolve(directory, storage_options))
    if not store_for(path).can_list:
        scheme = path.partition("://")[0]
        raise UnsupportedError(
            f"{scheme}:// has no listings, so it cannot hold a run. Use a folder or a bucket, or load one step."
        )
    return path


def prefixes_among(names: Collection[str]) -> set[str]:
    of_steps = {step[0] for step in map(parse_step_name, names) if step}
    return of_steps | {found[1] for found in map(HISTORY_NAME.fullmatch, names) if found}


class Names:
    def __init__(self, directory: str, prefix: str) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(PREFIX, prefix):
            raise UsageError(f"prefix must be 1 to 32 letters, digits, '_', '.' or '-', not {prefix!r}.")
        self.directory, self.prefix, self.store = directory, prefix, store_for(directory)

    def name(self, step: int) -> str:
        return step_name(self.prefix, step)

    def at(self, name: str) -> str:
        return self.store.join(self.directory, name)

    def path(self, step: int) -> str:
        return self.at(self.name(step))

    def step_of(self, name: str) -> int | None:
        found = parse_step_name(name)
        return found[1] if found and found[0] == self.prefix else None

    def step_set_aside(self, name: str) -> int | None:
        found = _ASIDE.fullmatch(name)
        return self.step_of(found[1]) if found else None

    def is_temporary(self, name: str) -> bool:
        found = _CUT_STEP.fullmatch(intended_name(name))
        return found is not None and self.step_of(f"{found[1]}.tsckpt") is not None

    def unused_aside(self, step: int) -> str:
        taken, name, number = self.store.names(self.directory), f"{self.name(step)}.damaged", 1
        while name in taken:
            number += 1
            name = f"{self.name(step)}.damaged-{number}"
        return name

    def history_parts(self, names: Iterable[str]) -> list[str]:
        """The files of the history, in their order."""
        matches = filter(None, map(HISTORY_NAME.fullmatch, names))
        return [name for _, name in sorted((m[2] or "", m[0]) for m in matches if m[1] == self.prefix)]

    def first_history_part(self) -> str:
        return f"{self.prefix}.history.jsonl"

    def history_part_after(self, last: str | None) -> str:
        """The random digits keep two writers from choosing one name."""
        found = HISTORY_NAME.fullmatch(last or "")
        return f"{self.prefix}.history.{int((found and found[2]) or 0) + 1:08d}-{os.urandom(4).hex()}.jsonl"
