"""A data loader's place in an epoch, with the random states that lead back to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher

from ..random_state import global_state, loader_states, set_global_state, set_loader_states


class EpochBatches:
    """Stands in for the loader during one epoch, and goes on from a saved `position`.

    Skipping batches is not enough. A sampler or a worker may take its seed from the global generators when the epoch
    starts, and accelerate's loader has drawn and collated the next batch by the time that it hands out one.
    """

    def __init__(
        self, loader: Any, epoch: int, skip: Callable[[Any, int], Any], position: Mapping[str, Any] | None = None
    ) -> None:
        self._loader, self._skip = loader, skip
        self.position: dict[str, Any] = dict(position or {"epoch": epoch, "batches": 0, "ended": False})
        self.stopped = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        if self.stopped:
            return iter(())
        if self.position["batches"]:
            return self._counted(self._replayed())
        self.position |= {"rng_at_start": global_state(), "generators_at_start": loader_states(self._loader)}
        return self._counted(iter(self._loader))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = global_state()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self.position |= {"batches": self.position["batches"] + 1, "rng_at_last_batch": before}
            self.position["generators"] = loader_states(self._loader)
            yield batch

    def _replayed(self) -> Iterator[Any]:
        """The loader's iterator, as it was after the last batch that was trained on."""
        now, done = global_state(), self.position["batches"]
        # A worker's generators advance with each batch, so workers must load them all again.
        # A dispatcher reads a batch for each process at a time, but accelerate would skip only one.
        loads_all = getattr(self._loader, "num_workers", 0) or isinstance(self._loader, DataLoaderDispatcher)
        skipped = 0 if loads_all else max(0, done - 2)
        loader = self._skip(self._loader, skipped) if skipped else self._loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.position["epoch"])
        set_global_state(self.position.setdefault("rng_at_start", now))
        set_loader_states(self.position.setdefault("generators_at_start", loader_states(self._loader)), self._loader)
        batches: Iterator[Any] = iter(loader)
        for _ in islice(batches, done - skipped - 1):
            pass
        set_global_state(self.position.setdefault("rng_at_last_batch", global_state()))
        next(batches, None)
        set_global_state(now)
        return batches
