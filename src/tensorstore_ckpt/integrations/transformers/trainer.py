"""`TensorstoreTrainer`: a `Trainer` whose checkpoints are the steps of a `CheckpointManager`."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import is_sagemaker_mp_enabled

from ...errors import CheckpointWarning, UnsupportedError, UsageError
from ...run.manager import CheckpointManager
from ...run.retention import Best
from ..random_state import set_global_state
from ..training_state import capture, restore
from .batches import EpochBatches
from .model import config_metadata

# The fields of `TrainerState` that training changes. The others come from the arguments.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", "best_metric", "best_global_step"),
)
# Were one of these missing, the Trainer would pass over its override, and save or resume wrongly in silence.
_OVERRIDDEN = (
    *("_init_training_state", "_prepare_for_training", "_run_epoch", "get_resumed_dataloader", "_load_rng_state"),
    *("_evaluate", "_save_checkpoint", "_finalize_training"),
)
_SET_BY_ARGUMENTS = {"directory": "output_dir", "keep_last": "save_total_limit", "keep_best": "metric_for_best_model"}


class TensorstoreTrainer(transformers.Trainer):  # type: ignore[misc]
    """A `Trainer` that saves each checkpoint as one file in `output_dir`, and resumes exactly.

    `checkpoint_options` are those of `CheckpointManager`, such as `{"background": True, "delta": True}`.
    """

    def __init__(self, *arguments: Any, checkpoint_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        if not isinstance(checkpoint_options, Mapping | None):
            raise UsageError(
                f"checkpoint_options must be a dict such as {{'delta': True}}, not {checkpoint_options!r}."
            )
        self._checkpoint_options = dict(checkpoint_options or {})
        for name in self._checkpoint_options.keys() & _SET_BY_ARGUMENTS:
            raise UsageError(f"Set {_SET_BY_ARGUMENTS[name]} in the TrainingArguments, in place of {name}.")
        # The step being resumed. Each hook takes its part out, so that no second copy of the weights stays.
        self._resuming: dict[str, Any] = {}
        super().__init__(*arguments, **options)
        _refuse_unsupported(self)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any) -> Any:
        """With `resume_from_checkpoint=True`, it goes on from the latest step in `output_dir`, if there is one."""
        _refuse_unsupported(self, trial)
        if not isinstance(resume_from_checkpoint, bool | None):
            raise UsageError(
                f"resume_from_checkpoint must be True or False, not {resume_from_checkpoint!r}. To resume from an "
                "earlier step, copy its file into a new output_dir, or call CheckpointManager.rewind."
            )
        with self._open_run() as self._run:
            try:
                self._resuming = self._step_to_resume(bool(resume_from_checkpoint))
                self.add_callback(_ManagerFlow(self))
                return super().train(None, None, *arguments, **options)
            finally:
                self._resuming = {}
                self.pop_callback(_ManagerFlow)

    def _open_run(self) -> CheckpointManager:
        args, best = self.args, None
        if metric := args.metric_for_best_model:
            best = Best(f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
        keep_last = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        # The Trainer has its own schedule, so the manager's is silent unless the caller sets it.
        options = dict(self._checkpoint_options)
        options["every"] = options.get("every") or sys.maxsize
        return CheckpointManager(args.output_dir, keep_last=keep_last, keep_best=best, **options)

    def _step_to_resume(self, resume: bool) -> dict[str, Any]:
        folder, latest = self.args.output_dir, self._run.latest_step
        if latest is None:
            if resume and (stock := get_last_checkpoint(folder)):
                raise UnsupportedError(
                    f"{stock!r} is a checkpoint of the stock Trainer. Finish that run with it, or use a new output_dir."
                )
            return {}
        if not resume:
            raise UsageError(
                f"{folder!r} holds a run that has reached step {latest}. To go on, pass resume_from_checkpoint=True. "
                "To start over, use a new output_dir."
            )
        state = self._run.load()
        if not isinstance(state, dict) or not {"trainer", "optimizer"} <= state.keys():
            raise UsageError(
                f"Cannot resume step {latest} of {folder!r}: it was saved with save_only_model, or not by this "
                "Trainer. Load its weights with from_pretrained, and train in a new output_dir."
            )
        if self.args.dataloader_persistent_workers:
            message = "With dataloader_persistent_workers, a resumed run draws other random numbers than the first."
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        return state

    def _bare_model(self) -> Any:
        return getattr(self.model, "_orig_mod", self.model)  # torch.compile would add to each name.

    def _stateful(self) -> dict[str, Any]:
        objects = {"model": self._bare_model(), "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        scaler = getattr(self.accelerator, "scaler", None)
        return objects if scaler is None else objects | {"scaler": scaler}

    def _exportable_callbacks(self) -> list[Any]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        if self.args.save_only_model:
            state = capture(model=self._bare_model(), global_rng=False)
        else:
            state = capture(**self._stateful())
            state["trainer"] = {
                "progress": {name: getattr(self.state, name) for name in _PROGRESS},
                "callbacks": [(type(callback).__name__, callback.state()) for callback in self._exportable_callbacks()],
                "unlogged_loss": (self._tr_loss.item(), self._globalstep_last_logged),
                "batching": self._batching,
                "position": self._batches.position,
            }
        epoch = self._batches.position["epoch"]
        self._run.save(self.state.global_step, state, epoch=epoch, metadata=config_metadata(self._bare_model()))
        if self._run.should_stop:
            self.control.should_training_stop = True

    def _init_training_state(
        self, max_steps: int, updates_per_epoch: int, epochs: int, *arguments: Any
    ) -> tuple[int, int]:
        """Returns the epoch to start in, and how many of its batches are done."""
        super()._init_training_state(max_steps, updates_per_epoch, epochs, *arguments)
        args = self.args
        self._batching = {
            "batch size": self._train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "steps in an epoch": updates_per_epoch if hasattr(self.train_dataset, "__len__") else None,
            "data seed": args.seed if args.data_seed is None else args.data_seed,
            "train_sampling_strategy": args.train_sampling_strategy,
        }
        if not self._resuming:
            return 0, 0
        saved = self._resuming["trainer"]
        for name, value in saved["progress"].items():
            setattr(self.state, name, value)
        if args.ignore_data_skip:
            saved["position"] = {"epoch": self.state.global_step // updates_per_epoch - 1, "ended": True}
        elif changed := [name for name, value in saved["batching"].items() if self._batching.get(name) != value]:
            changes = "; ".join(f"{name} from {saved['batching'][name]} to {self._batching[name]}" for name in changed)
            raise UsageError(
                f"Cannot find the place of step {self.state.global_step} in the data, since this changed: {changes}. "
                "Undo that, or pass ignore_data_skip=True to go on from the start of an epoch."
            )
        position = saved["position"]
        if not position["ended"]:
            return position["epoch"], position["batches"]
        return (position["epoch"] + 1 if self.state.global_step < max_steps else epochs), 0

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments, **options)
        if self._resuming:
            _refuse_other_types(self._bare_model(), self._resuming["model"])
            restore(self._resuming, **self._stateful())
            self._resuming = {name: self._resuming[name] for name in ("trainer", "global_rng")}
        return prepared

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        # Only eval_on_start comes this early. The run has had it, and early stopping would count another.
        if self._resuming:
            return {}
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        self._record(metrics)  # A subclass may add the metric that ranks the steps after the others were logged.
        return metrics

    def _record(self, logs: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real) and name != "epoch"}
        self._run.record(self.state.global_step, numbers)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **options: Any) -> None:
        position, self._batches_per_epoch = None, options["steps_in_epoch"]
        if self._resuming:
            if not self._resuming["trainer"]["position"]["ended"]:
                position = self._resuming["trainer"]["position"]
                self._undo_repeated_callbacks()  # This epoch had begun before.
            self._resuming = {}
            options["resume_from_checkpoint"] = self.args.output_dir  # Makes it count from the batches that are done.
        self._batches = EpochBatches(train_dataloader, epoch, super().get_resumed_dataloader, position)
        if self.state.global_step >= self.state.max_steps:  # The Trainer checks only after it has taken a step.
            self._batches.stopped = self.control.should_training_stop = True
        super()._run_epoch(epoch=epoch, train_dataloader=self._batches, **options)

    def _undo_repeated_callbacks(self) -> None:
        """The Trainer begins a resumed run like a new one, which resets its loss and lets callbacks change state."""
        saved = self._resuming["trainer"]
        set_global_state(self._resuming["global_rng"])
        loss, self._globalstep_last_logged = saved["unlogged_loss"]
        self._tr_loss.fill_(loss)
        self._total_loss_scalar = -loss if math.isfinite(loss) else 0.0  # train_loss is over this call's steps alone.
        callbacks = self._exportable_callbacks()
        for name, state in saved["callbacks"]:
            if (callback := next((found for found in callbacks if type(found).__name__ == name), None)) is not None:
                callbacks.remove(callback)
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """`EpochBatches` finds its own place."""
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`_run_epoch` has done it. The Trainer would, too late for a collator that draws random numbers."""

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._run.wait()
        best = self._run.best_step if self.args.metric_for_best_model else None
        if self.args.load_best_model_at_end and best is not None:
            restore({"model": self._run.load(best, prefix="model")}, model=self._bare_model(), global_rng=False)
        elif self.args.load_best_model_at_end and self._run.steps:
            message = f"No saved step has the metric {self.args.metric_for_best_model!r}, so the last model is kept."
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        output = super()._finalize_training(*arguments, **options)
        # Set any earlier, the Trainer would take it for a folder of its own.
        self.state.best_model_checkpoint = None if best is None else str(self._run.path(best))
        return output


class _ManagerFlow(transformers.TrainerCallback):  # type: ignore[misc]
    """Tells the manager what is logged, and the Trainer when the manager wants a save. It is the last callback."""

    def __init__(self, trainer: TensorstoreTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._resuming:
            self._trainer._undo_repeated_callbacks()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self._trainer._record(logs)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer._run.should_save(state.global_step, self._trainer._batches.position["epoch"]):
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, position = self._trainer, self._trainer._batches.position
        if trainer._run.should_stop:  # The resumed run will reach the end of this epoch.
            control.should_log = control.should_evaluate = control.should_save = False
        else:
            position["ended"] = not control.should_training_stop or position["batches"] >= trainer._batches_per_epoch


def _refuse_other_types(model: Any, saved: Mapping[str, Any]) -> None:
    """torch would cast the weights, and the optimizer's moments with them."""
    for name, weight in model.named_parameters():
        if (dtype := getattr(saved.get(name), "dtype", weight.dtype)) != weight.dtype:
            raise UsageError(
                f"Cannot resume: {name} is {weight.dtype} in the model, but {dtype} was saved. "
                "Build the model with the dtype that it had."
            )


def _refuse_unsupported(trainer: TensorstoreTrainer, trial: Any = None) -> None:
    if absent := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} lacks {', '.join(absent)}. "
            "Run `pip install 'transformers==5.27.*'`."
        )
    args = trainer.args
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model sharded over processes": trainer.is_distributed_loading_by_transformers or is_sagemaker_mp_enabled(),
        "several processes": args.world_size > 1,
        f"the random state of {args.device.type!r} devices": args.device.type not in ("cpu", "cuda"),
        "a model with a quantization_config": getattr(trainer.model, "hf_quantizer", None) is not None,
        "a layerwise or LOMO optimizer, which hides its state": "layerwise" in args.optim or "lomo" in args.optim,
        "a hyperparameter search": trial is not None,
        "auto_find_batch_size, which restarts the run": args.auto_find_batch_size,
        "enable_jit_checkpoint (checkpoint_options={'handle_sigterm': True} replaces it)": args.enable_jit_checkpoint,
        "pushing checkpoints to the Hub (hub_strategy='end' works)": args.push_to_hub and args.hub_strategy != "end",
    }
    if found := [setup for setup, present in setups.items() if present]:
        raise UnsupportedError(
            f"TensorstoreTrainer does not handle {' or '.join(found)}. Train without it, or with the stock Trainer."
        )
