"""The file of one step: its name, the record inside it, and whether it is whole."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any

from ..errors import (
    BaseMismatchError,
    CheckpointError,
    CorruptError,
    MissingFileError,
    UsageError,
    damaged,
    storage_errors,
)
from ..format.manifest import STEP_KEY
from ..frameworks.base import Recipe
from ..reading.checkpoint import open_whole
from ..reading.engine import Request, read_tensors
from ..reading.native import NativeSource
from ..storage.files import LocalFile
from .retention import Policy

# Short enough that a temporary name, which is cut, still shows the whole step.
_PREFIX = r"\w[\w.-]{0,31}"
STEP_NAME = re.compile(rf"({_PREFIX})-(\d{{8,}})\.tsckpt")
HISTORY_SUFFIX = ".history.jsonl"
_ASIDE = re.compile(r"(.+)\.damaged(-\d+)?")
_TEMPORARY = re.compile(r"\.(.+-\d{8,})\.[tsckp]*\.[0-9a-f]{32}\.tmp")


class Names:
    def __init__(self, directory: str, prefix: str) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(_PREFIX, prefix):
            raise UsageError(f"prefix must be 1 to 32 letters, digits, '_', '.' or '-', not {prefix!r}.")
        self.directory, self.prefix = directory, prefix
        self.history = os.path.join(directory, prefix + HISTORY_SUFFIX)

    def name(self, step: int) -> str:
        return f"{self.prefix}-{step:08d}.tsckpt"

    def path(self, step: int) -> str:
        return os.path.join(self.directory, self.name(step))

    def step_of(self, name: str) -> int | None:
        found = STEP_NAME.fullmatch(name)
        return int(found[2]) if found and self.name(int(found[2])) == name else None

    def step_set_aside(self, name: str) -> int | None:
        found = _ASIDE.fullmatch(name)
        return self.step_of(found[1]) if found else None

    def is_temporary(self, name: str) -> bool:
        found = _TEMPORARY.fullmatch(name)
        return found is not None and self.step_of(f"{found[1]}.tsckpt") is not None

    def unused_aside(self, step: int) -> str:
        path, number = f"{self.path(step)}.damaged", 1
        while os.path.lexists(path):
            number += 1
            path = f"{self.path(step)}.damaged-{number}"
        return path


@dataclass(frozen=True)
class StepFile:
    """What the manifest of a step says."""

    # The fields of a `StepRecord`.
    event: dict[str, Any]
    policy: Policy
    # The metrics of the best steps at the time, some of which only the history knew.
    best_metrics: dict[int, dict[str, float]]
    # Whether it is a delta of something that is no step of the run.
    outside_base: bool = False

    @property
    def base(self) -> int | None:
        base: int | None = self.event["base"]
        return base

    @property
    def stored_bytes(self) -> int:
        return int(self.event["stored_bytes"])


def read_step(names: Names, step: int, path: str) -> StepFile | None:
    """None for a checkpoint that no manager saved as this step."""
    # An empty state stands in for the base, so that none is opened or downloaded.
    with open_whole(path, "numpy", {}, require_base=False) as checkpoint:
        source, metadata = checkpoint._source, checkpoint.metadata
        record = metadata.pop(STEP_KEY, None)
        if not isinstance(source, NativeSource) or not isinstance(record, dict) or record.get("step") != step:
            return None
        manifest, base = source.manifest, None
        if manifest.base is not None:
            hinted = names.step_of(manifest.base.hint or "")
            base = record["base"] if hinted is None else hinted
        event = {name: record[name] for name in ("step", "time", "epoch", "metrics")} | {
            "id": manifest.id,
            "metadata": metadata,
            "base": base,
            "raw_bytes": sum([manifest.layouts[index].nbytes for index in manifest.arrays.layout]),
            "stored_bytes": source.stored_bytes(),
        }
        outside_base = manifest.base is not None and base is None
        return StepFile(event, Policy.from_plain(record["policy"]), record["best_metrics"], outside_base)


def file_version(path: str) -> object:
    """Differs once the file has been replaced or written to."""
    with storage_errors(f"read {path!r}"):
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_recognisable(path: str) -> None:
    """A file that we saved and that now reads as foreign, such as one full of zeros, is damaged."""
    with contextlib.closing(LocalFile(path)) as file:
        if not file.head().startswith(b"PK"):
            raise damaged(path, "it no longer looks like a checkpoint") from None


def read_through(path: str, base: Any, threads: int | None) -> None:
    """Raises what a load would raise, but holds little in memory and needs no framework."""
    with open_whole(path, "numpy", base) as checkpoint:
        source = checkpoint._source
        source.tree()
        requests = [Request(name, Recipe(source.tensor(index).arrays, len)) for index, name in enumerate(source.names)]
        for _ in read_tensors(requests, threads, None, "Checking"):
            pass


def is_damage(error: CheckpointError, path: str, outside_base: bool) -> bool:
    """Whether a failed read shows that the step is lost. A refused read may pass, and an outside base can be found."""
    if outside_base:
        return isinstance(error, CorruptError) and repr(path) in str(error)
    return isinstance(error, CorruptError | BaseMismatchError | MissingFileError)
