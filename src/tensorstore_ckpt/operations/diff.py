"""`diff`: what differs between two states, bit for bit."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.array import Array
from ..arrays.cast import convert
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData, same_values
from ..errors import UnsupportedError, UsageError
from ..foreign.folder import Content, blocks, folder_of
from ..foreign.folder_source import FolderSource
from ..foreign.gguf_blocks import as_floats, block_type
from ..foreign.model_files import FILES_KEY
from ..format.checksums import digest
from ..format.composites import Composite
from ..format.dtypes import NDArray
from ..format.encodings import RandomKey, SparseCoo
from ..format.tree import TensorRef, nodes, tensor_name
from ..format.tree_json import TreeEncoder
from ..parallel import Workers
from ..progress import Progress, ProgressArgument
from ..reading.checkpoint import open_any
from .kept_files import all_files

_TENSOR = "Tensor"


@dataclass(frozen=True)
class TensorChange:
    """`changed_fraction` and `max_difference` are None if the type or the shape differs.

    `nan` counts the changed elements that are NaN on either side. `max_difference` is over the others, or NaN if
    there are none.
    """

    name: str
    before: str
    after: str
    changed_fraction: float | None = None
    max_difference: float | None = None
    nan: int = 0


@dataclass(frozen=True)
class DiffReport:
    """What `diff` found. Test its `equal`, since the report has no truth value.

    `added` and `removed` name tensors, `changed` has a `TensorChange` for each that differs, and `unchanged` counts the
    rest. `values` names the places where plain values, keys or kinds of branch differ. `metadata` names such places
    too, and carried files, but does not count for `equal`.
    """

    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[TensorChange, ...]
    unchanged: int
    values: tuple[str, ...]
    metadata: tuple[str, ...]

    @property
    def equal(self) -> bool:
        """Whether both load as the same state.

        The order and class of dicts do not count, nor does a tensor's framework, tie or sparse layout.
        """
        return not (self.added or self.removed or self.changed or self.values)

    def __bool__(self) -> bool:
        raise UsageError("`if diff(a, b)` could mean either equal or different. Test its .equal.")


class _Node(NamedTuple):
    name: str
    # A plain value, or the kind of anything else.
    content: str
    has_children: bool


def diff(a: Any, b: Any, *, threads: int | None = None, progress: ProgressArgument = None) -> DiffReport:
    """Compare `a` with the later `b` bit for bit, and return a `DiffReport`.

    Each is anything that `open` reads, or a state in memory. Chunks whose digests agree are not read. GGUF's blocks are
    compared by type and bytes, and a change is measured in their floats. `threads` and `progress` are as in `load`, and
    so are the errors.
    """
    with open_any(a, "a") as before, open_any(b, "b") as after:
        shared = [name for name in before.names if name in after.indexes]
        pairs = {name: (before.named(name), after.named(name)) for name in shared}
        sizes = {name: old.dense().nbytes for name, (old, new) in pairs.items() if _comparable(old, new)}
        found = []
        with Workers(threads) as workers, Progress(progress, "Comparing", sum(sizes.values())) as counter:
            for name, (old, new) in pairs.items():
                compare = _compare_blocks if block_type(old) and block_type(new) else _compare
                found.append(compare(name, old, new, workers))
                if name in sizes:
                    counter.advance(sizes[name])
        changed = tuple(filter(None, found))
        return DiffReport(
            added=tuple(name for name in after.names if name not in pairs),
            removed=tuple(name for name in before.names if name not in pairs),
            changed=changed,
            unchanged=len(pairs) - len(changed),
            values=_differing_nodes(before.tree(), after.tree(), pairs),
            metadata=_differing_nodes(_metadata(before, after), _metadata(after, before)),
        )


def _comparable(old: TensorData, new: TensorData) -> bool:
    return _describe(old) == _describe(new)


def _describe(data: TensorData) -> str:
    encoding = data.kind.encoding
    return f"{encoding.identity() if isinstance(encoding, RandomKey) else data.dtype.name} {list(data.shape)}"


def _compare_blocks(name: str, old: TensorData, new: TensorData, workers: Workers) -> TensorChange | None:
    """GGUF's blocks differ if their type or bytes do. Only their floats can tell by how much."""
    before, after = (f"{data.dtype.name} {block_type(data)} {list(data.shape)}" for data in (old, new))
    change = TensorChange(name, before, after)
    if before != after:
        return change
    if same_values(old, new):
        return None
    try:
        floats = _compare(name, as_floats(old), as_floats(new), workers)
    except UnsupportedError:
        return change
    return replace(floats, before=before, after=after) if floats else TensorChange(name, before, after, 0.0, 0.0)


def _compare(name: str, old: TensorData, new: TensorData, workers: Workers) -> TensorChange | None:
    if not _comparable(old, new):
        return TensorChange(name, _describe(old), _describe(new))
    first, second = old.dense(), new.dense()
    if isinstance(old.kind.encoding, SparseCoo) and _same_entries(old, new):  # The dense form may be vast.
        return None
    grid = second.grid if second.keeps_grid else first.grid
    known = [first.grid == second.grid and _same_digest(first, second, index) for index in range(grid.count)]
    if not all(known):
        first, second = first.prepared(grid), second.prepared(grid)
    count, largest, nans = 0, math.nan, 0
    jobs = (partial(_compare_box, first, second, grid.box(index)) for index in range(grid.count) if not known[index])
    for differing, difference, undefined in workers.map((job, first.chunk_bytes) for job in jobs):
        count, largest, nans = count + differing, float(np.fmax(largest, difference)), nans + undefined
    if not count:
        return None
    return TensorChange(name, _describe(old), _describe(new), count / first.size, largest, nans)


def _same_entries(old: TensorData, new: TensorData) -> bool:
    return len(old.arrays) == len(new.arrays) and all(
        first.shape == second.shape and first.values().tobytes() == second.values().tobytes()
        for first, second in zip(old.arrays, new.arrays, strict=True)
    )


def _same_digest(first: Array, second: Array, index: int) -> bool:
    known = first.digest(index)
    return known is not None and known == second.digest(index)


def _compare_box(first: Array, second: Array, box: tuple[slice, ...]) -> tuple[int, float, int]:
    """How many elements differ, by how much at most, and how many of them are NaN on a side."""
    old, new = first.values(box).ravel(), second.values(box).ravel()
    dtype = first.dtype
    bits = np.dtype("V16") if dtype.itemsize == 16 else dtype.carrier
    differing = old.view(bits) != new.view(bits)
    if not differing.any():
        return 0, math.nan, 0
    distances = _distances(old[differing].view(dtype.numpy), new[differing].view(dtype.numpy), dtype.kind)
    return len(distances), float(np.fmax.reduce(distances)), int(np.isnan(distances).sum())


def _distances(old: NDArray, new: NDArray, kind: str) -> NDArray:
    if kind in ("int", "uint") and old.itemsize == 8:  # Beyond what a double holds exactly.
        return np.asarray(np.maximum(old, new).view(np.uint64) - np.minimum(old, new).view(np.uint64), np.float64)
    wide = np.dtype(np.complex128 if kind == "complex" else np.float64)
    # By real and imaginary parts, since an infinite one that stayed would make the difference NaN.
    old, new = (convert(values, wide).view(np.float64) for values in (old, new))
    with np.errstate(all="ignore"):
        return np.abs(np.where(old == new, 0, old - new).view(wide))


def _typed_nodes(tree: Any) -> Iterator[tuple[tuple[str, ...], _Node]]:
    """Each branch and leaf by its path of typed keys. Names would confuse 0 with "0", and "a/b" with "a" and "b"."""
    for keys, node, items in nodes(tree):
        if type(node) is Composite:
            content = _typed([node.kind, node.shape, node.context])
        elif isinstance(node, deque):
            content = f"deque of up to {node.maxlen}"
        elif items is not None:
            content = next((kind.__name__ for kind in (Mapping, list, tuple) if isinstance(node, kind)), "Namespace")
        else:
            content = _TENSOR if isinstance(node, TensorRef) else _typed(node)
        yield tuple(map(_typed, keys)), _Node(tensor_name(keys), content, bool(items))


def _typed(value: Any) -> str:
    """The encoded form, which tells 1 from 1.0 and True, and takes a NaN for itself."""
    return repr(TreeEncoder("state").encode(value))


def _differing_nodes(before: Any, after: Any, paired: Container[str] = ()) -> tuple[str, ...]:
    """A tensor that only one side has here counts if its name is `paired`. Otherwise it was added or removed."""
    old, new = dict(_typed_nodes(before)), dict(_typed_nodes(after))

    def differs(path: tuple[str, ...], node: _Node) -> bool:
        if path in old and path in new:
            return old[path].content != new[path].content
        return node.name in paired if node.content == _TENSOR else not node.has_children

    return tuple(dict.fromkeys(node.name for path, node in (old | new).items() if differs(path, node)))


def _metadata(source: Source, other: Source) -> dict[Any, Any]:
    """With a hash of each file under their key. Those of a folder are read only to compare it with a checkpoint."""
    source, metadata = source.whole, source.metadata()
    if isinstance(source, FolderSource) and (isinstance(other.whole, FolderSource) or not _files(other.whole)):
        return metadata
    hashes = {name: [digest(block) for block in blocks(content())] for name, content in _files(source).items()}
    return metadata | {FILES_KEY: {name: b"".join(parts) for name, parts in hashes.items()}} if hashes else metadata


def _files(source: Source) -> dict[str, Content]:
    return all_files(source.metadata(), folder_of(source), source.label)
