"""One call of `train`: it joins the Trainer's events to a manager."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
import transformers

from ...errors import CheckpointWarning
from ...run.manager import CheckpointManager, group_of, is_committed
from ...run.retention import Best
from ...sharded.collective import load_sharded
from ...sharded.group import Group
from ...sharded.rank_state import RankState
from ..random_state import set_loader_states
from ..rank_objects import together
from .batches import EpochBatches
from .origin import find_origin
from .steps import Resumption, StepContents, position_at


def open_manager(trainer: Any, options: Mapping[str, Any]) -> CheckpointManager:
    args, best = trainer.args, None
    if metric := _ranking_metric(args):
        best = Best(metric, "max" if args.greater_is_better else "min")
    keep_last = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
    # The Trainer has its own schedule, so the manager's is silent unless the caller sets it.
    given = {**options, "every": options.get("every") or sys.maxsize}
    if args.world_size > 1 or trainer.is_fsdp_enabled:
        given.setdefault("process_group", torch.distributed.group.WORLD)
    return CheckpointManager(args.output_dir, keep_last=keep_last, keep_best=best, **given)


def _ranking_metric(args: Any) -> str | None:
    return f"eval_{args.metric_for_best_model.removeprefix('eval_')}" if args.metric_for_best_model else None


class TrainingRun:
    """Every rank makes the same calls of it, except `note_metrics`."""

    def __init__(self, trainer: Any, manager: CheckpointManager, options: Mapping[str, Any], resume: Any) -> None:
        self._trainer, self._args, self._manager, self._group = trainer, trainer.args, manager, group_of(manager)
        self._may_save = self._args.save_strategy != "no" or options.get("every") or options.get("handle_sigterm")
        self._is_in_background = bool(options.get("background"))
        origin = together(self._group, partial(find_origin, resume, manager, self._args.output_dir, options))
        self.stock_checkpoint = origin.stock
        self._resumption: Resumption | None = None
        if origin.step is not None:
            self._resumption = Resumption(lambda read: manager.load(into=read), self._group)
        elif origin.path is not None:
            load = partial(load_sharded, path=origin.path, group=self._group or Group.alone())
            self._resumption = Resumption(partial(load, storage_options=options.get("storage_options")), self._group)
        # Where the first epoch goes on, if that is not at its start.
        self._first_position: dict[str, Any] | None = None
        # The states of the loader's generators at the end of the epoch before it.
        self._first_generators: list[Any] = []
        self._batches = EpochBatches(None, 0, trainer.get_resumed_dataloader)
        self._unrecorded: list[tuple[int, dict[str, Any]]] = []
        # The Trainer's state at the background save whose `on_save` is still to come.
        self._unannounced: Any = None
        self._is_due = False  # Whether the manager asks for a save.

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with ExitStack() as stack:
            for callback, place in ((_FirstCallback(self), 0), (_LastCallback(self), sys.maxsize)):
                handler.callbacks.insert(place, callback)
                stack.callback(handler.remove_callback, callback)
            stack.enter_context(_replaced(trainer, "_evaluate", partial(self._evaluate, trainer._evaluate)))
            rank = partial(self._rank, trainer._determine_best_metric)
            stack.enter_context(_replaced(trainer, "_determine_best_metric", rank))
            stack.enter_context(_replaced(handler, "on_save", partial(self._on_save, handler.on_save)))
            yield

    def first_batch(self, updates_per_epoch: int, stock: tuple[int, int], epochs: int) -> tuple[int, int]:
        """The epoch to start in, and how many of its batches are done. `stock` is the stock Trainer's answer."""
        trainer, args = self._trainer, self._args
        self._batching = {
            "batch size": trainer.state.train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "steps in an epoch": updates_per_epoch if hasattr(trainer.train_dataset, "__len__") else None,
            "data seed": args.seed if args.data_seed is None else args.data_seed,
            "train_sampling_strategy": args.train_sampling_strategy,
        }
        position = position_at(*stock)
        if self._resumption:
            position = self._resumption.restore_progress(trainer, self._batching, updates_per_epoch)
        if not position["ended"]:
            self._first_position = position
            return position["epoch"], position["batches"]
        self._first_generators = position.get("generators", [])
        is_finished = trainer.state.global_step >= max(1, trainer.state.max_steps)
        return epochs if is_finished else position["epoch"] + 1, 0

    def begin(self) -> None:
        self._contents = StepContents(self._trainer, self._group)
        if self._resumption:
            self._contents.restore(self._resumption.load)
            self._resumption.restore_callbacks(self._trainer, self._args.restore_callback_states_from_checkpoint)
        self._first_step = self._trainer.state.global_step + 1
        self._check_saving()

    def _check_saving(self) -> None:
        """What cannot be stored is refused now, and not hours later."""
        if self._may_save:
            together(self._group, lambda: (RankState(self._capture()), self._contents.metadata()))

    def undo_repeated_callbacks(self) -> None:
        if self._resumption:
            self._resumption.undo_repeated_callbacks(self._trainer)

    def begin_epoch(self, loader: Any, epoch: int, length: int, skip: Any) -> EpochBatches:
        position, self._first_position = self._first_position, None
        if position:  # This epoch had begun before.
            self.undo_repeated_callbacks()
        set_loader_states(self._first_generators, loader)
        self._resumption, self._epoch_length, self._first_generators = None, length, []
        self._batches, state = EpochBatches(loader, epoch, skip, position), self._trainer.state
        self._trained_position = dict(self._batches.position)
        if state.global_step >= state.max_steps:  # The Trainer checks only after it has taken a step.
            self._batches.stopped = self._trainer.control.should_training_stop = True
        return self._batches

    def end_step(self, control: Any) -> None:
        step, self._trained_position = self._trainer.state.global_step, dict(self._batches.position)
        if step == self._first_step:  # Only now has the optimizer any state.
            self._check_saving()
        if control.should_log:
            self._record()
        self._is_due = self._manager.should_save(step, self._batches.position["epoch"])
        if self._is_due:
            control.should_save = True

    def end_epoch(self, control: Any) -> None:
        # A callback may stop within an accumulation, whose batches are drawn but have not reached the weights.
        position = self._batches.position = self._trained_position
        if self._manager.should_stop:  # The resumed run will reach the end of this epoch.
            control.should_log = control.should_evaluate = control.should_save = False
        else:
            # The Trainer takes `max_steps` for the length of a stream, which a longer run must go on with.
            is_last = hasattr(self._trainer.train_dataset, "__len__") and position["batches"] >= self._epoch_length
            position["ended"] = not control.should_training_stop or is_last

    def _evaluate(self, evaluate: Any, *arguments: Any, **options: Any) -> Any:
        # A resumed run has had its eval_on_start, and early stopping would count another.
        if self._resumption and self._args.eval_on_start:
            return {}
        return evaluate(*arguments, **options)

    def _rank(self, determine_best: Any, metrics: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        self.note_metrics(metrics or {}, is_scheduled=True)  # A subclass may add to them after it has logged.
        is_best = determine_best(metrics, *arguments, **options)
        # Under this strategy the answer replaces `should_save`.
        return is_best or (self._is_due and self._args.save_strategy == "best")

    def note_metrics(self, logs: Mapping[str, Any], is_scheduled: bool = False) -> None:
        """One rank alone may log, so a group records later, where its ranks are known to be together."""
        # If the Trainer ranks the steps, a callback's evaluation of other data must not, though its name is the same.
        may_rank = is_scheduled or (self._args.eval_strategy == "no" and self._trainer.state.best_metric is None)
        left_out = ("epoch", None if may_rank else _ranking_metric(self._args))
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real) and name not in left_out}
        self._unrecorded.append((self._trainer.state.global_step, numbers))
        if self._group is None:
            self._record()

    def _record(self) -> None:
        entries, self._unrecorded = self._unrecorded, []
        for step, numbers in entries if self._group is None else self._group.announce(entries):
            self._manager.record(step, numbers)

    def _capture(self) -> dict[str, Any]:
        return self._contents.capture(self._batching, self._batches.position)

    def save(self) -> None:
        trainer, manager = self._trainer, self._manager
        self._record()
        self._finish_save()  # Before this save may delete that step.
        self._is_due = False
        self._contents.keep_changes()
        trainer.store_flos()
        state = trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = None  # It was the stock Trainer's.
        contents, metadata = together(self._group, lambda: (self._capture(), self._contents.metadata()))
        manager.save(state.global_step, contents, epoch=self._batches.position["epoch"], metadata=metadata)
        if manager.should_stop:
            trainer.control.should_training_stop = True
        elif self._is_in_background:
            self._unannounced = copy.copy(state)
            self._unannounced.log_history = list(state.log_history)

    def _on_save(self, on_save: Any, args: Any, state: Any, control: Any) -> Any:
        if self._unannounced is None:
            return on_save(args, state, control)
        control.should_save = False
        return control

    def poll_save(self) -> None:
        if self._unannounced is not None and is_committed(self._manager, self._unannounced.global_step):
            self._finish_save()

    def _finish_save(self) -> None:
        """Callbacks hear of a background save only once its step exists."""
        state, self._unannounced = self._unannounced, None
        if state is not None:
            self._manager.wait()
            self._trainer.callback_handler.call_event("on_save", self._args, state, self._trainer.control)

    def end(self) -> None:
        args, state, manager = self._args, self._trainer.state, self._manager
        self._resumption = None
        self._record()
        self._finish_save()
        if state.best_model_checkpoint is not None:  # The stock Trainer's, and it has loaded that.
            return
        best = manager.best_step if args.metric_for_best_model else None
        if args.load_best_model_at_end and best is not None:
            self._contents.restore(lambda read: manager.load(best, into=read), weights_only=True)
        elif args.load_best_model_at_end and manager.steps:
            message = f"No saved step has the metric {args.metric_for_best_model!r}, so the last model is kept."
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        if args.load_best_model_at_end and args.process_index == 0:
            self._warn_if_best_is_elsewhere()
        # Set any earlier, the Trainer would take it for a folder of its own.
        state.best_model_checkpoint = None if best is None else str(manager.path(best))

    def _warn_if_best_is_elsewhere(self) -> None:
        step = self._trainer.state.best_global_step
        if step is not None and all(record.step != step for record in self._manager.history):
            message = (
                f"Step {step} had the best {self._args.metric_for_best_model!r}, but belongs to the run that this one "
                "went on from, so it was not loaded. Load it from there with from_pretrained."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)


class _Callback(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, run: TrainingRun) -> None:
        self._run = run


class _FirstCallback(_Callback):
    """The other callbacks find the weights loaded."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._run.begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # Any later, an `on_save` that logs or evaluates would cancel the log and the evaluation that are due.
        self._run.poll_save()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._run.end()


class _LastCallback(_Callback):
    """It sees what the others have decided."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._run.undo_repeated_callbacks()

    def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
        self._run.note_metrics(logs)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.end_step(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.end_epoch(control)


@contextmanager
def _replaced(owner: Any, name: str, method: Any) -> Iterator[None]:
    """On the instance, so that it stands in front of every subclass."""
    before = {key: value for key, value in vars(owner).items() if key == name}
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(before)
