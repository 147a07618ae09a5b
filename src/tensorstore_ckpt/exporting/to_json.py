"""JSON, a tensor at a time."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from ..foreign.json_files import JsonTensor, from_numbers
from ..foreign.notes import NOTES_KEY, VERSION
from ..format.dtypes import DType, NDArray
from ..format.tree_json import encode_metadata
from .job import Entry, Job

# Nobody reads a longer list, and as numbers it takes several times the space.
_MOST_NUMBERS = 65_536


def _numbers(carriers: NDArray, dtype: DType) -> list[Any] | None:
    """None unless a reader with 64-bit floats gets every bit back from them."""
    if dtype.kind == "complex" or carriers.size > _MOST_NUMBERS:
        return None
    values = carriers.view(dtype.numpy)
    with np.errstate(all="ignore"):
        numbers: list[Any] = (values.astype(np.float64) if dtype.kind == "float" else values).tolist()
    if dtype.kind != "float" and any(abs(number) > 2**53 for number in numbers):
        return None
    try:
        return numbers if from_numbers(numbers, dtype).tobytes() == carriers.tobytes() else None
    except ValueError:  # NaN or infinity.
        return None


def _tensor(job: Job, entry: Entry) -> JsonTensor:
    note = entry.note()
    tensor = JsonTensor(entry.dtype.name, entry.shape, note.framework, note.key, tied_to=entry.tied_to)
    if entry.tied_to is None:
        carriers = job.values(entry)
        tensor.values = _numbers(carriers, entry.dtype)
        tensor.base64 = carriers.tobytes() if tensor.values is None else None
    return tensor


def write(job: Job) -> None:
    job.make_dense()
    head = {NOTES_KEY: VERSION, "metadata": encode_metadata(job.metadata), "state": job.node}
    with job.output() as output:
        output.write(msgspec.json.encode(head).removesuffix(b"}") + b',"tensors":[')
        for place, entry in enumerate(job.entries):
            output.write(b",\n" if place else b"\n")
            output.write(msgspec.json.encode(_tensor(job, entry)))
        output.write(b"\n]}\n")
