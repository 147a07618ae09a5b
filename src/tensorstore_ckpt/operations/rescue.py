"""`convert(skip_damaged=True)`: the part of a damaged checkpoint that is still whole."""

from __future__ import annotations

import warnings

from ..errors import CheckpointWarning, CorruptError
from ..format.tree import TensorRef, tensor_name, tensor_refs, without_tensors
from ..progress import ProgressArgument
from ..reading.checkpoint import Checkpoint
from .verify import verify


def without_damage(checkpoint: Checkpoint, threads: int | None, progress: ProgressArgument) -> Checkpoint:
    """A view that lacks the tensors which `verify` names. It warns of them."""
    source, tree = checkpoint._source, checkpoint._refs()
    problems = verify(checkpoint, threads=threads, progress=progress).problems
    causes = {source.indexes[problem.tensor]: problem.message for problem in problems if problem.tensor is not None}
    lost = {tensor_name(keys): causes[ref.index] for keys, ref in tensor_refs(tree) if ref.index in causes}
    if not lost:
        return checkpoint
    cause = next(iter(lost.values()))
    if isinstance(tree, TensorRef):
        raise CorruptError(f"Nothing can be rescued, since the state is one tensor. {cause}")
    message = f"The copy of {source.label!r} lacks the damaged tensors {list(lost)}. {cause}"
    warnings.warn(message, CheckpointWarning, stacklevel=3)
    return Checkpoint(source, checkpoint._framework, [without_tensors(tree, causes, keep_emptied=True)], owner=False)
