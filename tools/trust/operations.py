"""The operations that change a disk, each with what may be found there if it stops half-way."""

from __future__ import annotations

import contextlib
import shutil
import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import tensorstore_ckpt as tc
from tensorstore_ckpt.format.index import INDEX_NAME
from tensorstore_ckpt.run.cleanup import collect_garbage, find_run

from .states import SUFFIXES, save_sharded, state, whole_version
from .tally import Fault, require

# Small, for several chunks in a tensor, yet large enough to be handed to threads.
_CHUNK_BYTES = 64 << 10


class Operation(ABC):
    name: str

    def __init__(self, elements: int, small: int = 0) -> None:
        self._elements, self._small = elements, small

    @abstractmethod
    def prepare(self, folder: Path) -> None: ...

    @abstractmethod
    def act(self, folder: Path) -> None: ...

    @abstractmethod
    def outcome(self, folder: Path) -> str:
        """One of "old", "new" and, for a run, "between". Anything that is not whole raises."""

    def fresh(self, parent: Path) -> Path:
        """A folder as it is before the operation."""
        template, folder = parent / self.name, parent / "trial"
        if not template.exists():
            template.mkdir()
            self.prepare(template)
        shutil.rmtree(folder, ignore_errors=True)
        return shutil.copytree(template, folder)

    def _state(self, version: int) -> dict[str, object]:
        return state(version, self._elements, self._small)


class Save(Operation):
    """`kind` is "save" into folders that do not exist yet, "overwrite", or an overwrite by a "delta"."""

    def __init__(self, kind: str, container: str, elements: int, small: int = 0) -> None:
        super().__init__(elements, small)
        self.name, self._kind = f"{kind}, {container}{' of small tensors' if small else ''}", kind
        self._target, self._base = (f"deep/er/{stem}{SUFFIXES.get(container, '')}" for stem in ("x", "base"))
        self._save = save_sharded if container == "sharded" else tc.save
        # What a first save makes last.
        self._commit = f"{self._target}/{INDEX_NAME}" if container == "sharded" else self._target

    def prepare(self, folder: Path) -> None:
        if self._kind != "save":
            self._save(self._state(1), folder / self._target, chunk_size=_CHUNK_BYTES)
        if self._kind == "delta":
            self._save(self._state(0), folder / self._base, chunk_size=_CHUNK_BYTES)

    def act(self, folder: Path) -> None:
        base = folder / self._base if self._kind == "delta" else None
        report = self._save(self._state(2), folder / self._target, chunk_size=_CHUNK_BYTES, base=base)
        require(base is None or (report.same_bytes and report.residual_bytes), "the save was no delta")

    def outcome(self, folder: Path) -> str:
        target = folder / self._target
        if self._kind == "save" and not (folder / self._commit).exists():
            with contextlib.suppress(tc.CheckpointError):
                raise Fault(f"what was never committed opens as {tc.open(target)}")
            return "old"
        require(tc.verify(target).ok, "verify finds damage")
        if self._kind == "delta":
            require(whole_version(tc.load(folder / self._base)) == 0, "the base changed")
        return {1: "old", 2: "new"}[whole_version(tc.load(target))]


class _RunOperation(Operation):
    """Steps 1 to 3 are one full step and two deltas of it, and steps 4 and 5 another with one."""

    _after: list[int]

    def prepare(self, folder: Path) -> None:
        for step in range(1, 6):
            with tc.CheckpointManager(folder, keep_last=None, delta=step != 4) as run:
                run.save(step, self._state(step))
        require([record.base for record in run.history] == [None, 1, 1, None, 4], "the run has other deltas")

    def outcome(self, folder: Path) -> str:
        follower = tc.CheckpointManager(folder, readonly=True)
        steps, before = follower.steps, [1, 2, 3, 4, 5]
        on_disk = [path for path in folder.iterdir() if path.suffix == ".tsckpt"]
        require(len(on_disk) == len(steps), "a step's file does not open")
        require(steps == before or set(steps) >= set(self._after), f"only the steps {steps} are left")
        for step in steps:
            require(whole_version(follower.load(step)) == step, f"step {step} holds another")
        # The lock died with its process, and the next writer tidies up and has nothing to set aside.
        with warnings.catch_warnings(action="error"), tc.CheckpointManager(folder) as run:
            require(run.steps == steps and not leftovers(folder), "the next writer finds another run")
        return "old" if steps == before else "new" if steps == self._after else "between"


class ManagerSave(_RunOperation):
    def __init__(self, delta: bool, background: bool, elements: int) -> None:
        super().__init__(elements)
        self.name = f"manager, {'delta' if delta else 'full'}{' in the background' * background}"
        self._options = {"delta": delta, "background": background}
        self._after = [4, 6] if delta else [6]

    def act(self, folder: Path) -> None:
        with tc.CheckpointManager(folder, keep_last=1, **self._options) as run:
            run.save(6, self._state(6))


class Collect(_RunOperation):
    name = "gc"

    def __init__(self, elements: int) -> None:
        super().__init__(elements)
        self._after = [4, 5]

    def act(self, folder: Path) -> None:
        collect_garbage(find_run(str(folder), None), lambda policy: replace(policy, keep_last=1), dry_run=False)


def operations(elements: int, background: bool = True) -> list[Operation]:
    kinds, containers = ("save", "overwrite", "delta"), (*SUFFIXES, "sharded")
    saves = [Save(kind, container, elements) for kind in kinds for container in containers]
    saves.append(Save("overwrite", "file", elements, small=200))
    return [*saves, ManagerSave(False, False, elements), ManagerSave(True, background, elements), Collect(elements)]


def leftovers(folder: Path) -> list[str]:
    return [path.name for path in folder.rglob(".*.tmp")]
