"""MessagePack as `flax.serialization.to_bytes` lays it out, a tensor at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from msgspec.msgpack import Ext, encode

from ..foreign.foreign import listed
from ..foreign.msgpack_files import ARRAY, CHUNKED, COMPLEX, NOTES, SCALAR
from ..format.dtypes import NDArray, as_bytes
from ..format.tree import Keys, children, key_text, location
from ..reading.tensor import Tensor
from ..storage.outputs import Output
from .job import Entry, Job, is_text

# Flax's own limit.
_MOST_ARRAY_BYTES = 1 << 30


def _is_held(value: Any) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    return value is None or is_text(value) or isinstance(value, Tensor | float | complex | bytes | np.generic)


def _as_flax(job: Job, node: Any, keys: Keys, unheld: list[str]) -> Any:
    """Every branch becomes a map with string keys."""
    items = children(node)
    if items is None:
        if _is_held(node):
            return node
        unheld.append(location("state", keys))
        return None
    branch = {}
    for key, child in items:
        text = key_text(key)
        if text in branch or text == CHUNKED or not is_text(text):
            raise job.refusal(f"the key of {location('state', (*keys, key))} as a string of its own", "Rename it.")
        branch[text] = _as_flax(job, child, (*keys, key), unheld)
    return branch


def _extension(code: int, shape: tuple[int, ...], type_name: str, values: NDArray) -> Ext:
    return Ext(code, encode((shape, type_name, as_bytes(values).data)))


def _tensor(job: Job, entry: Entry) -> Any:
    values, name = job.values(entry), entry.dtype.name
    if values.nbytes <= _MOST_ARRAY_BYTES:
        return _extension(ARRAY, entry.shape, name, values)
    step = _MOST_ARRAY_BYTES // values.itemsize
    pieces = [values[start : start + step] for start in range(0, values.size, step)]
    return {
        CHUNKED: True,
        "shape": {str(axis): length for axis, length in enumerate(entry.shape)},
        "chunks": {str(place): _extension(ARRAY, piece.shape, name, piece) for place, piece in enumerate(pieces)},
    }


def _write_map(job: Job, items: list[tuple[str, Any]], entries: dict[str, Entry], output: Output) -> None:
    count = len(items)
    output.write(bytes([0x80 | count]) if count < 16 else b"\xdf" + count.to_bytes(4, "big"))
    for key, value in items:
        output.write(encode(key))
        if isinstance(value, dict):
            _write_map(job, list(value.items()), entries, output)
        elif isinstance(value, Tensor):
            output.write(encode(_tensor(job, entries[value.name])))
        elif isinstance(value, np.generic):
            output.write(encode(_extension(SCALAR, (), value.dtype.name, np.asarray(value))))
        else:
            output.write(
                encode(Ext(COMPLEX, encode((value.real, value.imag))) if isinstance(value, complex) else value)
            )


def write(job: Job) -> None:
    unheld: list[str] = []
    root = _as_flax(job, job.tree, (), unheld)
    if not isinstance(root, dict) or not root:
        job.warn("other readers see the state under the key 'state', since it has no keys of its own")
        root = {"state": root}
    if unheld:
        job.warn(f"other readers see None for {listed(unheld)}")
    job.copy_ties()
    job.make_dense()
    items = list(root.items())
    if notes := job.notes(root):
        # Flax refuses a key that it does not expect. It keeps the last value of a repeated key, so it never sees this.
        items.insert(0, (items[0][0], Ext(NOTES, notes)))
    with job.output() as output:
        _write_map(job, items, {entry.name: entry for entry in job.entries}, output)
