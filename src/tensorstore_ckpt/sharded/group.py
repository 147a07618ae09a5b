"""Steps that the ranks of a process group take together, so that the failure of one is an error on all."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from ..errors import CheckpointError, StorageError
from ..frameworks.registry import framework_named
from .torch_link import TorchLink

T = TypeVar("T")
R = TypeVar("R")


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


class Link(Protocol):
    """Carries values to and from the first rank. It raises a `RuntimeError` when contact is lost."""

    rank: int
    size: int

    def gather(self, value: Any) -> list[Any]: ...
    def scatter(self, values: Sequence[Any]) -> Any: ...
    def broadcast(self, value: Any) -> Any: ...
    def for_another_thread(self) -> Link: ...
    def close(self) -> None: ...


def _link(process_group: Any) -> Link:
    if not (isinstance(process_group, str) and process_group == "jax"):
        return TorchLink(process_group)
    framework_named("jax")  # Says what to install.
    from .jax_link import JaxLink

    return JaxLink()


class Group:
    """The ranks of a torch process group, or with "jax" the processes of `jax.distributed`.

    None is torch's default group, or this process alone if there is none. The first rank coordinates. Every rank must
    make the same calls in the same order, and no other thread may use the process group meanwhile.
    """

    def __init__(self, process_group: Any = None) -> None:
        self._link = _link(process_group)
        self.rank, self.size = self._link.rank, self._link.size
        self._lost: str | None = None

    @classmethod
    def alone(cls) -> Group:
        """This process, whatever group it is in."""
        group = cls()
        group.rank, group.size = 0, 1
        return group

    def for_another_thread(self) -> Group:
        """The same ranks on a link of their own, which no collective of training can meet. Close it."""
        group = copy.copy(self)
        if self.size > 1:
            group._link = self._link.for_another_thread()
        return group

    def close(self) -> None:
        if not self.is_lost:
            self._link.close()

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
        with self._contact():
            return self._link.broadcast(value) if self.size > 1 else value

    def _gather(self, value: Any) -> list[Any]:
        with self._contact():
            return self._link.gather(value) if self.size > 1 else [value]

    def _scatter(self, values: Sequence[Any]) -> Any:
        with self._contact():
            return self._link.scatter(values) if self.size > 1 else values[0]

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
