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
from tensorstore_ckpt.format.manifest import STEP_KEY
from tensorstore_ckpt.format.step_names import step_name
from tensorstore_ckpt.run.cleanup import collect_garbage, find_run
from tensorstore_ckpt.run.retention import Policy
from tensorstore_ckpt.run.step_files import step_record

from .states import SUFFIXES, bits, save_sharded, state, whole_version
from .tally import Fault, require

# Small, for several chunks in a tensor, yet large enough to be handed to threads.
_CHUNK_BYTES = 64 << 10
_KEPT = ("model", "version")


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


class Trim(Operation):
    """Step 1 and its deltas 2 and 3 are trimmed: by `gc` if they are sharded, and else after the save of step 5."""

    def __init__(self, sharded: bool, elements: int) -> None:
        super().__init__(elements)
        self.name, self._sharded = f"trimming, {'sharded' if sharded else 'file'}", sharded

    def prepare(self, folder: Path) -> None:
        for step, base in {1: None, 2: 1, 3: 1, 4: None}.items():
            record = step_record({"step": step, "time": 0.0, "epoch": None, "metrics": {}}, base, Policy(1, 1), {})
            path, base_path = (number and folder / step_name("step", number) for number in (step, base))
            save = save_sharded if self._sharded else tc.save
            save(self._state(step), path, metadata={STEP_KEY: record}, base=base_path, chunk_size=_CHUNK_BYTES)
        tc.CheckpointManager(folder).close()

    def act(self, folder: Path) -> None:
        if self._sharded:
            collect_garbage(find_run(str(folder), None), lambda old: replace(old, trim_older_to=_KEPT), dry_run=False)
            return
        with tc.CheckpointManager(folder, keep_last=2, trim_older_to=_KEPT) as run:
            run.save(5, self._state(5))

    def outcome(self, folder: Path) -> str:
        follower = tc.CheckpointManager(folder, readonly=True)
        steps, trimmed = follower.steps, [record.step for record in follower.history if record.trimmed_to]
        after = [1, 2, 3, 4] + [5] * (not self._sharded)
        require(steps == after or (steps, trimmed) == ([1, 2, 3, 4], []), f"{steps} are left, and {trimmed} trimmed")
        require(trimmed in ([], [3], [2, 3], [1, 2, 3]), f"the steps {trimmed} were trimmed first")
        for step in steps:
            wanted = {key: value for key, value in self._state(step).items() if step not in trimmed or key in _KEPT}
            require(bits(follower.load(step)) == bits(wanted), f"step {step} has wrong values")
        # The next writer resumes and tidies up, and `gc` finishes the work.
        with warnings.catch_warnings(action="error"), tc.CheckpointManager(folder) as run:
            require(whole_version(run.load()) == steps[-1] and not leftovers(folder), "the next writer is not ready")
        require(len(list(folder.glob("*/piece-*"))) == 8 * self._sharded, "pieces are left that no index names")
        policy = Policy(len(steps) - 3, 1, trim_older_to=_KEPT)
        rest = collect_garbage(find_run(str(folder), None), lambda _: policy, dry_run=False).trimmed
        require(rest + trimmed == [1, 2, 3], f"gc trimmed {rest} after {trimmed}")
        return "new" if not rest else "between" if trimmed or 5 in steps else "old"


def operations(elements: int, background: bool = True) -> list[Operation]:
    """Without `background`, only those that need no thread."""
    kinds, containers = ("save", "overwrite", "delta"), (*SUFFIXES, "sharded")
    saves = [Save(kind, container, elements) for kind in kinds for container in containers]
    saves.append(Save("overwrite", "file", elements, small=200))
    runs = [ManagerSave(False, False, elements), ManagerSave(True, background, elements), Collect(elements)]
    return [*saves, *runs, *([Trim(False, elements), Trim(True, elements)] if background else [])]


def leftovers(folder: Path) -> list[str]:
    return [path.name for path in folder.rglob(".*.tmp")]
