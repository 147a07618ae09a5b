"""NumPy's .npy: one array, with no place for anything else."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign.foreign import listed
from ..format.dtypes import DTYPES, as_bytes
from .job import Entry, Job


def write_array(job: Job, entry: Entry, write: Callable[[Any], object]) -> None:
    header = io.BytesIO()
    description = np.lib.format.dtype_to_descr(np.dtype(entry.dtype.zarr_name))
    np.lib.format.write_array_header_1_0(header, {"descr": description, "fortran_order": False, "shape": entry.shape})
    write(header.getvalue())
    for block in job.blocks(entry):
        write(as_bytes(block).data)


def write(job: Job) -> None:
    entry = job.only_entry()
    job.check_types({name for name, dtype in DTYPES.items() if dtype.standard})
    job.make_dense()
    job.leave_out_metadata()
    if plain := job.plain_values():
        job.warn(f"there is no place for the plain values {listed(plain)}")
    with job.output() as output:
        write_array(job, entry, output.write)
