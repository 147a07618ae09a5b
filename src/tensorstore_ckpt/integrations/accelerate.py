"""Hugging Face accelerate: an `Accelerator` whose `save_state` and `load_state` go through the manager."""

from __future__ import annotations

import glob
import os
import warnings
from collections.abc import Mapping
from typing import Any

try:
    import accelerate
    import torch
except ImportError as error:
    raise ImportError(f"This module needs accelerate and torch ({error}). Run `pip install accelerate`.") from error

from ..arrays.source import Source
from ..errors import CheckpointWarning, NotFoundError, UnsupportedError, UsageError
from ..format.tree import leaves
from ..frameworks.torch_distributed import is_distributed
from ..reading.latest_step import step_paths
from ..run.manager import CheckpointManager, group_of, is_committed
from ..run.step_files import refuse_trimmed
from ..sharded.collective import ReadWith, load_sharded
from ..sharded.group import Group
from ..state.modules import entries_of
from ..storage.addresses import join
from .random_state import loader_generators
from .rank_objects import RankObjects, together
from .training_state import stateful_objects

__all__ = ["TensorstoreAccelerator"]

# gloo needs the GIL to free our last message. DDP holds the GIL as it frees a group, so it must not be the last owner.
_ENDED_GROUPS: list[Any] = []
_STOCK_FILE = "random_states_0.pkl"


class TensorstoreAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `Accelerator` that saves its state as a step of a run, on one process, DDP or FSDP2.

    `checkpoint_options` are those of `CheckpointManager`, and the other `arguments` and `options` those of
    `Accelerator`. Other backends, and devices other than the CPU and CUDA, raise `UnsupportedError`.

    With `{"background": True}`, end the job with `end_training()`, which waits for the last save. On several processes
    a save is committed in a later `backward`, so all must call that equally often.
    """

    def __init__(self, *arguments: Any, checkpoint_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        kind = self.distributed_type.value
        if not (kind in ("NO", "MULTI_CPU", "MULTI_GPU") or self.is_fsdp2) or self.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(
                f"TensorstoreAccelerator handles DDP and FSDP2 on the CPU and CUDA, but not {kind} on "
                f"{self.device.type!r}. Use the stock Accelerator."
            )
        self._checkpoint_options = dict(checkpoint_options or {})
        if self.num_processes > 1 or self.is_fsdp2:
            self._checkpoint_options.setdefault("process_group", torch.distributed.group.WORLD)
        # The folder that was last saved into, its manager, and the step that may still be in flight.
        self._run: tuple[str, CheckpointManager] | None = None
        self._saving: int | None = None

    def _automatic_folder(self) -> str | None:
        if not self.project_configuration.automatic_checkpoint_naming:
            return None
        if self._save_model_state_pre_hook or self._load_model_state_pre_hook:
            raise UnsupportedError(
                "With automatic_checkpoint_naming a checkpoint has no folder of its own for the files of a hook. "
                "Pass a folder to save_state, or use register_for_checkpointing."
            )
        return join(os.fspath(self.project_dir), "checkpoints")

    def _manager(self, folder: str) -> CheckpointManager:
        if self._run is None or self._run[0] != folder:
            self._close()
            keep_last = self.project_configuration.total_limit if self._automatic_folder() else 1
            options: dict[str, Any] = {"keep_last": keep_last, **self._checkpoint_options}
            self._run = folder, CheckpointManager(folder, **options)
        return self._run[1]

    def _close(self) -> None:
        run, self._run, self._saving = self._run, None, None
        if run is not None:
            run[1].close()

    def _objects(self, models: list[Any], group: Group | None) -> RankObjects:
        # A lone model lies where every reader of a training state looks for it.
        weights = {"model": models[0]} if len(models) == 1 else {"models": models} if models else {}
        others = {
            "optimizers": self._optimizers,
            "schedulers": self._schedulers,
            "registered": self._custom_objects,
            "scaler": self.scaler,
            "epochs": [_LoaderEpoch(loader) for loader in self._dataloaders],
            "generators": [loader_generators(loader) for loader in self._dataloaders],
            "dataloaders": [each for each in self._dataloaders if getattr(each, "use_stateful_dataloader", False)],
        }
        present = {name: value for name, value in others.items() if any(stateful_objects(value))}
        return RankObjects(group, weights | present)

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, safe_serialization: bool = True) -> Any:
        """Save the prepared and registered objects and each rank's random state, and return the step's path.

        Every process calls it. With automatic naming it adds a step to the run in "checkpoints". Otherwise it makes
        `output_dir` a run of one step; a new folder each time makes a background save stall for longer.
        `safe_serialization` makes no difference. Gradients are not saved, so a save during their accumulation warns.
        The files of a pre-hook are no part of the atomic step.
        """
        automatic = self._automatic_folder()
        if automatic is None and output_dir is None:
            raise UsageError("Pass a folder to save_state, or set automatic_checkpoint_naming.")
        folder = automatic or os.fspath(output_dir or "")
        if not self.sync_gradients:
            message = (
                "Gradients are being accumulated, and a step does not hold them, so a resumed run would lose those "
                "batches. Call save_state only when accelerator.sync_gradients is true."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        manager = self._manager(folder)
        manager.wait()
        step = self.save_iteration if automatic else (manager.latest_step or 0) + 1
        if automatic and manager.latest_step is not None and step <= manager.latest_step:
            raise UsageError(
                f"{folder!r} holds a run that has reached checkpoint {manager.latest_step}. To go on, call "
                "load_state() first. To start over, use a new project_dir."
            )
        models = [self.unwrap_model(model, keep_torch_compile=False) for model in self._models]
        if hooks := list(self._save_model_state_pre_hook.values()):
            models = [model.state_dict() for model in models]
            for hook in hooks:  # It may change the weights, or take out what it has saved itself.
                hook(self._models, models, folder)
            # Many hooks act on the main process alone, and the others would put back what it took out.
            if not self.is_main_process and not any(is_distributed(leaf) for _, leaf in leaves(models)):
                models = []
        group = group_of(manager)
        counts = {"accelerator": {"step": self.step, "iteration": self.save_iteration + 1}}
        own = {"sampler_seeds": [getattr(_sampler(loader), "initial_seed", None) for loader in self._dataloaders]}
        manager.save(step, together(group, lambda: self._objects(models, group).capture(counts, own)))
        self._saving = step if self._checkpoint_options.get("background") else None
        self.project_configuration.iteration += 1
        if self._saving is None and automatic is None:
            self._close()  # The caller may move or delete the folder.
        return manager.path(step)

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, *, strict: bool = True) -> None:
        """Restore what `save_state` saved. Every process calls it.

        `input_dir` is a step or a run's folder. With automatic naming it defaults to the newest whole step, and
        `save_iteration` moves past that. It raises `NotFoundError` if there is none, and refuses a trimmed step and a
        stock checkpoint. On another number of processes the random states do not return, and there is a warning.
        With `strict=False`, the models keep the weights that a save hook left out, and pass over those that it added.
        """
        automatic = self._automatic_folder()
        if automatic is None and input_dir is None:
            raise UsageError("Pass a folder to load_state, or set automatic_checkpoint_naming.")
        options, folder = self._checkpoint_options, os.path.expanduser(input_dir or automatic or "")
        if self._run is not None:
            self._run[1].wait()
        path = _last_saved(folder)
        _refuse_stock(path)
        models = list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, folder)
        group = Group(options["process_group"]) if "process_group" in options else None
        objects = self._objects(models, group)

        @ReadWith
        def read(source: Source) -> Any:
            refuse_trimmed(source)
            return objects.read(source)

        if input_dir is not None:
            state = load_sharded(read, path, group or Group.alone(), storage_options=options.get("storage_options"))
        elif self._manager(folder).latest_step is None:
            # The caller would start afresh beside the stock Accelerator's folders. The error names the newest.
            for name in sorted(glob.glob("checkpoint_*", root_dir=folder), key=lambda n: (len(n), n), reverse=True):
                _refuse_stock(os.path.join(folder, name))
            raise NotFoundError(f"{folder!r} has no checkpoint yet. Start training without load_state.")
        else:
            state = self._manager(folder).load(into=read)
        if not isinstance(state, Mapping) or "accelerator" not in state:
            raise UsageError(f"{folder!r} was not saved by save_state. Load its weights with load_into.")
        if (saved := len(state.get("registered", ()))) > len(self._custom_objects):
            raise UsageError(
                f"{folder!r} holds {saved} registered objects, but this job has {len(self._custom_objects)}. Call "
                "register_for_checkpointing for each before load_state."
            )
        if not strict:
            for model, saved in zip(models, state.get("models") or [state.get("model", {})], strict=False):
                _complete(saved, self.unwrap_model(model, keep_torch_compile=False))
        objects.restore(state)
        for sampler, seed in zip(map(_sampler, self._dataloaders), state.get("sampler_seeds", ()), strict=False):
            if sampler is not None and seed is not None:
                sampler.initial_seed = seed
        self.step = state["accelerator"]["step"]
        if automatic:
            iteration = max(self.save_iteration, state["accelerator"]["iteration"])
            self.project_configuration.iteration = iteration

    def backward(self, *arguments: Any, **options: Any) -> Any:
        """It also commits a background save that has been written, and raises its error."""
        if self._run is not None and self._saving is not None and is_committed(self._run[1], self._saving):
            self._saving = None
        return super().backward(*arguments, **options)

    def end_training(self) -> None:
        """It also waits for the last save."""
        self._close()
        _ENDED_GROUPS.append(self._checkpoint_options.get("process_group"))
        super().end_training()


def _complete(saved: dict[str, Any], model: Any) -> None:
    """Gives `saved` the model's names. A weight that it lacks is its saved twin, if tied, or else the model's own."""
    entries, weights = entries_of(model), model.state_dict()
    twins = {id(value): saved[name] for name, value in entries.items() if name in saved and torch.is_tensor(value)}
    for name, own in list(weights.items()):
        weights[name] = saved.get(name, twins.get(id(entries.get(name)), own))
    saved.clear()
    saved.update(weights)


def _last_saved(folder: str) -> str:
    """The folder's latest step, also if a model's weights or an earlier stock checkpoint lie beside it."""
    steps, stock = step_paths(folder) if os.path.isdir(folder) else {}, os.path.join(folder, _STOCK_FILE)
    if not steps or (os.path.isfile(stock) and os.path.getmtime(stock) > os.path.getmtime(steps[max(steps)])):
        return folder
    return steps[max(steps)]


def _refuse_stock(folder: str) -> None:
    if os.path.isfile(os.path.join(folder, _STOCK_FILE)):
        raise UnsupportedError(
            f"{folder!r} is a checkpoint of the stock Accelerator, with pickles in it. If you trust it, call "
            "accelerate.Accelerator.load_state(accelerator, folder)."
        )


def _sampler(loader: Any) -> Any:
    return loader.get_sampler() if hasattr(loader, "get_sampler") else None


class _LoaderEpoch:
    """The epoch that a prepared loader shuffles by, which is the same on every rank."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        return {"iteration": getattr(self._loader, "iteration", 0)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if hasattr(self._loader, "iteration"):
            self._loader.set_epoch(state["iteration"])
