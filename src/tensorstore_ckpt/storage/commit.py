"""Other names for what is in `local.commit`."""

import contextlib
from collections.abc import Iterator

from ..errors import storage_errors
from .local.commit import TemporaryFile, TemporaryFolder
from .local.commit import remove_quietly as remove_quietly

StagedFile = TemporaryFile
StagedDirectory = TemporaryFolder


@contextlib.contextmanager
def in_place_of_link(path: str) -> Iterator[str]:
    with TemporaryFile(path, follow_link=False).publishing() as staged:
        with storage_errors(f"write {path!r}"):  # What is written over it keeps its mode.
            staged.create_for_library().close()
        yield staged.temporary
