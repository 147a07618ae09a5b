"""Which tensors of a PEFT model have changed since this process first trained it, as far as a sample shows."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...format.checksums import digest
from ...frameworks.torch_distributed import is_distributed

# By the base model, since a program may merge into it and wrap it anew between two calls of `train`.
_FIRST_SAMPLES: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
# By the PEFT model: the names that `from_pretrained` filled from a checkpoint, and not from the named base.
LOADED_NAMES: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()


def note_trained_whole(model: Any) -> None:
    """Should it get an adapter later, all its tensors count as new, though it still has its folder's name."""
    _FIRST_SAMPLES[model] = {}


class FrozenBase:
    def __init__(self, base: Any, entries: Mapping[str, Any]) -> None:
        if base not in _FIRST_SAMPLES:
            _FIRST_SAMPLES[base] = {name: _sample(tensor) for name, tensor in entries.items()}
        self._first = _FIRST_SAMPLES[base]

    def __contains__(self, name: str) -> bool:
        return name in self._first

    def changed(self, entries: Mapping[str, Any], saved: Container[str]) -> list[str]:
        """Those that are new or have other values on this rank, and are not `saved`."""
        names = (name for name in entries if name not in saved)
        return [name for name in names if name not in self or self._first[name] != _sample(entries[name])]


def local_values(tensor: Any) -> Any:
    """This rank's, as a plain tensor. None if it has no such values."""
    local = tensor.to_local() if is_distributed(tensor) else tensor
    is_plain = isinstance(local, torch.Tensor) and type(local.data) is torch.Tensor and not local.is_meta
    return local.data if is_plain and local.layout is torch.strided and local.numel() else None


def _sample(tensor: Any) -> Any:
    """A row and a column, which show a merge as well as a change of one token's embedding."""
    if (values := local_values(tensor)) is None:
        return None
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    column = rows[:: 1 + len(rows) // 2**20, 0]  # A packed matrix is a single column.
    return values.shape, digest(torch.cat([rows[0], column]).cpu().view(torch.uint8).numpy().tobytes())
