"""NumPy's .npz, as `numpy.savez` lays it out, but a chunk at a time."""

from __future__ import annotations

import io
import zipfile

from ..foreign.numpy_files import COMMENT_PREFIX, NOTES_ENTRY
from .job import Job
from .to_npy import write_array

_LONGEST_FIELD = 0xFFFF


def _is_entry_name(name: str) -> bool:
    """ZIP must keep it as it is, and unpacking must not leave the folder."""
    outside = name.startswith("/") or ".." in name.split("/")[:-1]
    return not outside and not any(mark in name for mark in "\0\\") and len(f"{name}.npy".encode()) <= _LONGEST_FIELD


def write(job: Job) -> None:
    # Asked for "a.npy", NumPy would return the array "a".
    shadowed = {f"{entry.name}.npy" for entry in job.entries}
    job.check_names(lambda name: _is_entry_name(name) and name not in shadowed)
    job.flatten()
    job.copy_ties()
    job.make_dense()
    job.store_as_bits()
    notes = job.notes({entry.name: entry.tensor for entry in job.entries}, as_bits=True)
    with (
        job.staged() as staged,
        io.BufferedWriter(staged.create_for_library()) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for entry in job.entries:
            with archive.open(f"{entry.name}.npy", "w", force_zip64=True) as stream:
                write_array(job, entry, stream.write)
        if notes and len(COMMENT_PREFIX + notes) <= _LONGEST_FIELD:
            archive.comment = COMMENT_PREFIX + notes
        elif notes:
            archive.writestr(NOTES_ENTRY, notes)
