"""`convert(skip_damaged=True)`: the part of a damaged checkpoint that is still whole."""

from __future__ import annotations

import warnings

from ..arrays.source import Source, SourceView
from ..errors import CheckpointWarning, CorruptError
from ..format.tree import TensorRef, tensor_name, tensor_refs, without_tensors
from ..progress import ProgressArgument
from ..reading.checkpoint import Checkpoint
from .verify import verify


def without_damage(source: Source, threads: int | None, progress: ProgressArgument) -> Source:
    """A view that lacks the tensors which `verify` names. It warns of them."""
    tree, problems = (
        source.tree(),
        verify(Checkpoint(source, None, owner=False), threads=threads, progress=progress).problems,
    )
    by_name = {problem.tensor: problem.message for problem in problems}
    stored_names = (source.whole.names[source.index_in_whole(index)] for index in range(len(source.names)))
    causes = {index: by_name[name] for index, name in enumerate(stored_names) if name in by_name}
    lost = {tensor_name(keys): causes[ref.index] for keys, ref in tensor_refs(tree) if ref.index in causes}
    if not lost:
        return source
    cause = next(iter(lost.values()))
    if isinstance(tree, TensorRef):
        raise CorruptError(f"Nothing can be rescued, since the state is one tensor. {cause}")
    message = f"The copy of {source.label!r} lacks the damaged tensors {list(lost)}. {cause}"
    warnings.warn(message, CheckpointWarning, stacklevel=3)
    return SourceView(source, without_tensors(tree, causes, keep_emptied=True))
