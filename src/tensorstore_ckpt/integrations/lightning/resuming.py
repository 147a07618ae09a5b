"""Each rank's random state, and its place in the epoch's data. Lightning saves neither."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...errors import CheckpointWarning
from ..random_state import global_state, loader_states, set_global_state, set_loader_states

RANDOM_KEY = "tensorstore_ckpt.random"


class RandomState:
    """Of one `fit`. The order of an epoch's data follows from the random state at its start, so that is kept too."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_epoch_start: dict[str, Any] | None = None
        # This rank's part of a checkpoint, until training has gone on from it.
        self._loaded: dict[str, Any] | None = None

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Every rank calls it."""
        own = {"epoch": self._trainer.current_epoch, "now": self._capture(), "at_epoch_start": self._at_epoch_start}
        every = self._trainer.reload_dataloaders_every_n_epochs
        own["reloading"] = {"every": every, "last": self._trainer.fit_loop._last_train_dl_reload_epoch}
        validation = self._trainer.fit_loop.epoch_loop.val_loop
        own["reloading"]["last_validation"] = validation._last_val_dl_reload_epoch
        own["has_workers"] = [getattr(loader, "_iterator", None) is not None for loader in _loaders_of(validation)]
        ranks = [self._loaded or own]  # Until training has gone on, the run is where the checkpoint left it.
        if self._trainer.world_size > 1:
            # After an error the others may never come, and the first rank would not get to write.
            if self._trainer.interrupted or not torch.distributed.is_initialized():
                return
            ranks *= self._trainer.world_size
            torch.distributed.all_gather_object(ranks, ranks[0])
        checkpoint[RANDOM_KEY] = ranks

    def load(self, checkpoint: dict[str, Any]) -> None:
        ranks, size = checkpoint.get(RANDOM_KEY), self._trainer.world_size
        if ranks is not None and len(ranks) == size:
            self._loaded = ranks[self._trainer.global_rank]
        elif ranks is not None:
            message = f"The random state is of {len(ranks)} processes, but there are {size}. It is not restored."
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def start_run(self, start: Callable[[], None]) -> None:
        """In place of the start of Lightning's loop over epochs, whose hooks may draw random numbers."""
        self._mend_counts(self._trainer.fit_loop)
        start()
        if self._loaded is None:
            return
        loop = self._trainer.fit_loop
        self._start_validation_workers(self._loaded.get("has_workers", []))
        self._restore(self._loaded["now"])
        reloading = self._loaded.get("reloading")
        if reloading and 0 < reloading["every"] == self._trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch = reloading["last"]  # Lightning would count the epochs from here.
            validation = loop.epoch_loop.val_loop
            validation._last_val_dl_reload_epoch = reloading.get("last_validation", reloading["last"])
        # After an epoch's last batch, Lightning would neither count the start of the next nor call its hooks.
        if getattr(loop, "restarted_mid_epoch", False) and self._loaded["epoch"] < self._trainer.current_epoch:
            loop.reset_restart_stage()
        elif getattr(loop, "restarted_on_epoch_start", False) and self._can_repeat(loop._data_fetcher):
            loop._restarting = loop.epoch_loop.restarting = False  # The count of batches is still the last epoch's.
        elif hasattr(loop, "restarted_on_epoch_end") and loop.restarting:
            self._leave_ended_epoch(loop)

    def _mend_counts(self, loop: Any) -> None:
        """Lightning tells from its counts where a save fell. If one stays off, it misreads the later checkpoints."""
        if getattr(loop, "restarted_on_epoch_start", False):
            loop.epoch_progress.current.ready = loop.epoch_progress.current.started + 1
        batches = loop.epoch_loop.batch_progress
        if loop.restarting and batches.current.ready > batches.current.processed:  # That batch is still to be trained.
            batches.total.reset_on_restart()
            batches.current.reset_on_restart()
            batches.is_last_batch = False

    def _start_validation_workers(self, had_workers: list[bool]) -> None:
        """A loader with persistent workers draws their seed only once, and the saved run had already done so."""
        if not any(had_workers):
            return
        validation = self._trainer.fit_loop.epoch_loop.val_loop
        self._trainer.validating = True
        validation.setup_data()
        self._trainer.training = True
        for loader, had in zip(_loaders_of(validation), had_workers, strict=False):
            if had and getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is None:
                iter(loader)

    def _leave_ended_epoch(self, loop: Any) -> None:
        """With max_steps, Lightning would end that epoch again, hooks and all. Go on as it does without max_steps."""
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        has_ended = epochs.total.processed == epochs.total.ready and self._is_over(batches)
        if has_ended and self._can_repeat(loop._data_fetcher):
            if loop.restarted_on_epoch_end:
                epochs.increment_completed()
            loop.reset_restart_stage()
            loop._restarting = loop.epoch_loop.restarting = False  # The outer loop's setter insists on True.

    def _is_over(self, batches: Any) -> bool:
        return bool(batches.is_last_batch or batches.current.ready >= self._trainer.num_training_batches)

    def start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        """In place of the start of Lightning's loop over batches.

        A resumed Lightning has begun to read the data before it set the sampler's epoch, and from the first batch.
        """
        loaded, self._loaded = self._loaded, None
        progress, now = self._trainer.fit_loop.epoch_loop.batch_progress, self._capture()
        # A batch at which the module ended an epoch, by returning -1, would stay unfinished in all later checkpoints.
        progress.total.started = progress.total.completed = progress.total.processed
        if loaded and progress.is_last_batch and loaded["epoch"] < self._trainer.current_epoch:
            progress.reset_on_run()  # Of data with no length, it would go on counting the last epoch's batches.
        done = progress.current.ready
        self._at_epoch_start = loaded["at_epoch_start"] if loaded and done else now
        start(fetcher)
        if not loaded or self._at_epoch_start is None or not self._can_repeat(fetcher):
            return
        if done and self._is_over(progress):
            fetcher.done, fetcher.batches = True, []  # Or Lightning would add a batch to the epoch.
        else:
            self._restore(self._at_epoch_start)
            if self._trainer.current_epoch > 0:  # In the first, every run has begun to read by now.
                iter(fetcher)
            else:
                fetcher.fetched -= done
            for _ in range(done):
                next(fetcher, None)  # If the data has shrunk, a StopIteration would end the whole fit.
        if done:
            self._restore(now)

    def end_batch(self) -> None:
        """Lightning never counts a batch of None as started, and would then misread the epoch's later checkpoints."""
        total = self._trainer.fit_loop.epoch_loop.batch_progress.total
        total.started = total.processed

    def _can_repeat(self, fetcher: Any) -> bool:
        """A loader with a state of its own knows its place, and a step that takes the iterator keeps its own."""
        has_state = any(hasattr(loader, "load_state_dict") for loader in self._loaders())
        return not has_state and not hasattr(fetcher, "iterator_wrapper")

    def _loaders(self) -> list[Any]:
        return _loaders_of(self._trainer.fit_loop)

    def _capture(self) -> dict[str, Any]:
        return {"global": global_state(), "loaders": loader_states(*self._loaders())}

    def _restore(self, state: dict[str, Any]) -> None:
        set_global_state(state["global"])
        set_loader_states(state["loaders"], *self._loaders())


def _loaders_of(loop: Any) -> list[Any]:
    return list(getattr(loop._combined_loader, "flattened", ()))
