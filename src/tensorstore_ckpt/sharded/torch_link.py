"""Messages between the ranks of a torch process group."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ..errors import UsageError

# By their parent. They are used again and never destroyed, since torch would give the next one the same name and keys.
_spare_groups: dict[Any, list[Any]] = {}


class TorchLink:
    """With None, the default group, or this process alone if there is none."""

    def __init__(self, process_group: Any) -> None:
        self._group = process_group
        self._dist: Any = sys.modules.get("torch.distributed")
        self.rank, self.size = 0, 1
        self._spare: list[Any] | None = None
        if self._dist is not None and self._dist.is_available() and self._dist.is_initialized():
            if not (process_group is None or isinstance(process_group, self._dist.ProcessGroup)):
                raise UsageError(f"Pass a process group that this rank is a member of, not {process_group!r}.")
            self.rank, self.size = self._dist.get_rank(process_group), self._dist.get_world_size(process_group)
        elif process_group is not None:
            raise UsageError(
                "torch.distributed is not initialised. Call init_process_group first, or for JAX pass "
                "process_group='jax'."
            )

    def for_another_thread(self) -> TorchLink:
        parent = self._group or self._dist.group.WORLD
        spare = _spare_groups.setdefault(parent, [])
        if not spare:
            ranks, is_part = self._dist.get_process_group_ranks(parent), self.size < self._dist.get_world_size()
            spare.append(self._dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part))
        link = TorchLink(spare.pop())
        link._spare = spare
        return link

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.append(self._group)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        self._dist.gather_object(value, None if self.rank else values, self._first(), self._group)
        return values

    def scatter(self, values: Sequence[Any]) -> Any:
        received = [None]
        self._dist.scatter_object_list(received, None if self.rank else list(values), self._first(), self._group)
        return received[0]

    def broadcast(self, value: Any) -> Any:
        box = [value]
        self._dist.broadcast_object_list(box, self._first(), self._group)
        return value if self.rank == 0 else box[0]

    def _first(self) -> int:
        return int(self._dist.get_global_rank(self._group or self._dist.group.WORLD, 0))
