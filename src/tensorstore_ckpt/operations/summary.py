"""What `tsckpt info` and `ls` report, with no read of a tensor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..arrays.joined import stored_parts
from ..arrays.source import Source, originals, tied_names
from ..arrays.stored import StoredArray
from ..errors import CheckpointError
from ..foreign.gguf_blocks import block_type, parameter_count
from ..foreign.model_files import FILES_KEY
from ..format.table import RESIDUAL, SAME, WHOLE
from ..reading.sharded_source import OwnSource, ShardedSource
from ..reading.stored_source import StoredSource
from ..reading.tensor import Tensor


@dataclass(frozen=True)
class TensorSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    parameters: int
    raw_bytes: int
    stored_bytes: int
    codec: str
    chunks: tuple[int, ...]
    framework: str
    encoding: str
    # The first name of the same tensor. Totals count only that one.
    tied_to: str | None
    lossy: tuple[str, ...]
    # The fraction of zeros, if it was asked for.
    sparsity: float | None


def tensor_summaries(source: Source, sparsity: bool = False) -> list[TensorSummary]:
    summaries = []
    tensors = {name: source.tensor(index) for name, index in source.indexes.items()}
    tied_to = originals(tensors.items())
    for index, (name, data) in enumerate(tensors.items()):
        main = max(data.arrays, key=lambda array: array.nbytes)
        stored = next(stored_parts(data))
        coded, encoding = max(stored.arrays, key=lambda array: array.nbytes), stored.kind.encoding
        summaries.append(
            TensorSummary(
                name=name,
                dtype=data.dtype.name,
                shape=data.shape,
                parameters=parameter_count(data),
                raw_bytes=data.raw_bytes,
                stored_bytes=sum(array.stored_bytes() for array in data.arrays),
                codec=coded.layout.codec if isinstance(coded, StoredArray) else "none",
                chunks=main.grid.chunks,
                framework=data.kind.framework,
                encoding=str(encoding.__struct_config__.tag) if encoding else block_type(data) or "plain",
                tied_to=tied_to.get(name),
                lossy=data.kind.lossy,
                sparsity=Tensor(source, index, "numpy").sparsity() if sparsity else None,
            )
        )
    return summaries


def checkpoint_summary(source: Source) -> dict[str, Any]:
    distinct = [tensor for tensor in tensor_summaries(source) if tensor.tied_to is None]
    by_type: Counter[str] = Counter()
    for tensor in distinct:
        blocks = block_type(source.named(tensor.name)) if tensor.lossy else None
        by_type[blocks or tensor.dtype] += tensor.parameters
    summary: dict[str, Any] = {"path": source.label, "format": source.format, "id": source.id}
    if isinstance(source, OwnSource):
        manifest = source.manifest if isinstance(source, StoredSource) else source.index
        summary |= {"version": manifest.version, "created": manifest.created, "writer": manifest.writer}
        if source.link is not None:
            summary |= {"chain": _chain(source), "delta": _delta_bytes(source)}
    if isinstance(source, ShardedSource):
        summary["pieces"] = len(source.piece_ids)
    if isinstance(source, StoredSource) and source.manifest.folder:
        summary["files"] = {name: content().nbytes for name, content in source.folder().files.items()}
    return summary | {
        "tensors": len(source.names),
        "tied": len(source.names) - len(distinct),
        "parameters": by_type.total(),
        "parameters_by_dtype": dict(by_type.most_common()),
        "tensors_by_codec": dict(Counter(tensor.codec for tensor in distinct).most_common()),
        "tensors_by_lossy_steps": dict(Counter(", then ".join(t.lossy) for t in distinct if t.lossy).most_common()),
        "raw_bytes": sum(tensor.raw_bytes for tensor in distinct),
        "stored_bytes": source.stored_bytes(),
        # A tokenizer would fill the screen.
        "metadata": {
            key: list(value) if key == FILES_KEY and isinstance(value, dict) else value
            for key, value in source.metadata().items()
        },
    }


def _chain(source: Source) -> list[dict[str, Any]]:
    """The bases of a delta, nearest first."""
    if not isinstance(source, OwnSource) or source.link is None:
        return []
    base, reference = source.link.base, source.link.reference
    entry = {"id": reference.id, "hint": reference.hint}
    if isinstance(base, CheckpointError):
        return [entry | {"path": None, "error": str(base)}]
    return [entry | {"path": base.label, "error": None}, *_chain(base)]


def _delta_bytes(source: Source) -> dict[str, dict[str, int]]:
    totals = {kind: {"raw_bytes": 0, "stored_bytes": 0} for kind in (SAME, RESIDUAL, WHOLE)}
    for data in (part for _, whole in tied_names(source) for part in stored_parts(whole)):
        for array in data.arrays:
            assert isinstance(array, StoredArray)
            for index in range(array.grid.count):
                row = array.row(index)
                total = totals.get(row.kind, totals[WHOLE])
                total["raw_bytes"] += array.bytes_of(index)
                total["stored_bytes"] += row.length
    return dict(zip(("same", "residual", "whole"), totals.values(), strict=True))
