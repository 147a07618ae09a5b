"""Steps that the ranks of a process group take together, so that the failure of one is an error on all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from ..errors import CheckpointError, StorageError, UsageError

T = TypeVar("T")
R = TypeVar("R")

# By their parent. They are used again and never destroyed, since torch would give the next one the same name and keys.
_spare_groups: dict[Any, list[Any]] = {}


class Failure(NamedTuple):
    """An error in a form that can be sent to another rank."""

    kind: type[CheckpointError]
    errno: int | None
    message: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        if isinstance(error, CheckpointError):
            return cls(type(error), getattr(error, "errno", None), str(error))
        return cls(CheckpointError, None, f"{type(error).__name__}: {error}")

    def on(self, rank: int) -> Failure:
        return self._replace(message=f"Rank {rank} failed. {self.message}")

    def error(self) -> CheckpointError:
        return StorageError(self.errno, self.message) if self.kind is StorageError else self.kind(self.message)


def first_failure(outcomes: Sequence[object]) -> Failure | None:
    return next((outcome.on(rank) for rank, outcome in enumerate(outcomes) if isinstance(outcome, Failure)), None)


class Group:
    """The ranks of a process group; with None, of the default one, or this process alone if there is none.

    Its first rank coordinates. Every rank must make the same calls in the same order, and no other thread may use the
    process group meanwhile.
    """

    def __init__(self, process_group: Any = None) -> None:
        self._group = process_group
        self._dist: Any = sys.modules.get("torch.distributed")
        self.rank, self.size = 0, 1
        self._lost: str | None = None
        self._spare: list[Any] | None = None
        if self._dist is not None and self._dist.is_available() and self._dist.is_initialized():
            if not (process_group is None or isinstance(process_group, self._dist.ProcessGroup)):
                raise UsageError(f"Pass a process group that this rank is a member of, not {process_group!r}.")
            self.rank, self.size = self._dist.get_rank(process_group), self._dist.get_world_size(process_group)
        elif process_group is not None:
            raise UsageError("torch.distributed is not initialised. Call init_process_group first.")

    @classmethod
    def alone(cls) -> Group:
        """This process, whatever group it is in."""
        group = cls()
        group.rank, group.size = 0, 1
        return group

    def for_another_thread(self) -> Group:
        """The same ranks on a gloo group of their own, which no collective of training can meet. Close it."""
        if self.size == 1:
            return self
        parent = self._group or self._dist.group.WORLD
        spare = _spare_groups.setdefault(parent, [])
        if not spare:
            ranks, is_part = self._dist.get_process_group_ranks(parent), self.size < self._dist.get_world_size()
            spare.append(self._dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part))
        group = Group(spare.pop())
        group._spare = spare
        return group

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None and not self.is_lost:
            spare.append(self._group)

    @property
    def is_lost(self) -> bool:
        """Once contact is lost every call fails at once, since the ranks are no longer in step."""
        return self._lost is not None

    def exchange(
        self,
        local: Callable[[], T],
        central: Callable[[list[T]], Sequence[R]],
        give_up: Callable[[], object] = lambda: None,
    ) -> R:
        """Each rank runs `local`. The coordinator runs `central` on all their results, and each gets its reply.

        If a rank fails or dies before that, the coordinator runs `give_up` instead.
        """
        own_error: Exception | None = None
        outcome: T | Failure
        try:
            outcome = local()
        except Exception as error:
            outcome, own_error = Failure.of(error), error
        try:
            outcomes = self._gather(outcome)
        except CheckpointError:
            if self.rank == 0:
                give_up()
            raise
        replies: Sequence[R | Failure] = []
        if self.rank == 0:
            try:
                if failure := first_failure(outcomes):
                    give_up()
                replies = [failure] * self.size if failure else central(outcomes)
            except Exception as error:
                replies, own_error = [Failure.of(error)] * self.size, error
        reply: R | Failure = self._scatter(replies)
        if isinstance(reply, Failure):
            if isinstance(own_error, CheckpointError):
                raise own_error
            raise reply.error() from own_error
        return reply

    def from_all(self, job: Callable[[], T]) -> list[T]:
        """What `job` returns on each rank."""
        return self.exchange(job, lambda results: [results] * self.size)

    def announce(self, value: Any) -> Any:
        """The coordinator's `value`, on every rank."""
        box = [value]
        if self.size > 1:
            with self._contact():
                self._dist.broadcast_object_list(box, self._first(), self._group)
        return value if self.rank == 0 else box[0]

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._contact():
                self._dist.gather_object(value, None if self.rank else values, self._first(), self._group)
        return values

    def _scatter(self, values: Sequence[Any]) -> Any:
        if self.size == 1:
            return values[0]
        received = [None]
        with self._contact():
            self._dist.scatter_object_list(received, None if self.rank else list(values), self._first(), self._group)
        return received[0]

    def _first(self) -> int:
        return int(self._dist.get_global_rank(self._group or self._dist.group.WORLD, 0))

    @contextmanager
    def _contact(self) -> Iterator[None]:
        if self._lost is not None:
            raise CheckpointError(self._lost)
        try:
            yield
        except RuntimeError as error:
            self._lost = (
                f"Lost contact with another rank, which has probably died ({str(error).strip()[:200]}). "
                "Restart the job; every checkpoint that is visible is whole."
            )
            raise CheckpointError(self._lost) from error
