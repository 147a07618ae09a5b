"""Blosc2's .b2nd: one array, with our notes among its variable-length metadata."""

from __future__ import annotations

import numpy as np

from ..foreign.foreign import library
from ..foreign.notes import NOTES_KEY
from .job import Job


def write(job: Job) -> None:
    blosc2, entry = library("blosc2", job.path), job.only_entry()
    if len(entry.shape) > blosc2.MAX_DIM:
        raise job.refusal(f"the {len(entry.shape)} axes of {entry.name!r}", "Choose another format.")
    job.make_dense()
    job.store_as_bits()
    notes = job.notes(entry.tensor, as_bits=True)
    with job.output() as output:
        # In memory, so that the write is ours and a full disk is reported as one.
        array = blosc2.asarray(job.values(entry).view(np.dtype(entry.dtype.zarr_name)).reshape(entry.shape))
        if notes:
            array.vlmeta[NOTES_KEY] = notes.decode()
        output.write(array.to_cframe())
