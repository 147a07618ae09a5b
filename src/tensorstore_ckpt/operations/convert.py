"""`convert`: from any source to a checkpoint, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..reading.checkpoint import AnySource, open, picked
from ..writing.save import save
from ..writing.session import SaveReport
from ..writing.target import Target


def convert(
    source: AnySource,
    target: Target,
    *,
    prefix: str | None = None,
    select: str | Iterable[str] | None = None,
    metadata: Mapping[Any, Any] | None = None,
    **options: Any,
) -> SaveReport:
    """Copy a checkpoint or a safetensors model, with the options of `save`. `target` may be `source` itself.

    The copy keeps the source's metadata unless `metadata` is given, and its chunk shapes unless `chunk_size` or a
    rule sets them. `prefix` and `select` pick a part, as in `load`. A delta becomes a full checkpoint, or with `base`
    a delta against that; if its own base must be given, pass it opened as `source`.
    """
    with open(source) as whole:
        return save(picked(whole, prefix, select), target, whole.metadata if metadata is None else metadata, **options)
