"""`save` and `dumps`: a whole state in one call."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from ..errors import check_options
from ..lossy.rules import Rules
from ..progress import ProgressArgument
from ..storage.urls import StorageOptions
from .catalog import SaveReport
from .options import OPTION_NAMES, SaveOptions
from .session import Session
from .target import Target


def save(
    state: Any,
    path: Target,
    metadata: Mapping[Any, Any] | None = None,
    *,
    codec: str = "auto",
    level: int | None = None,
    chunk_size: int | None = None,
    base: Any = None,
    rules: Rules = (),
    container: str | None = None,
    threads: int | None = None,
    progress: ProgressArgument = None,
    storage_options: StorageOptions = None,
) -> SaveReport:
    """Save tensors and plain values, nested in dicts, lists, tuples and dataclasses.

    When it returns the checkpoint is on the disk. If it fails, whatever was at `path` is unchanged, with one exception:
    if only the last flush, that of the parent folder, fails, the error comes though the new checkpoint is in place.

    `*.zarr`, a trailing slash or an existing directory gives a Zarr directory; `*.h5` gives HDF5; any other path, or a
    binary file object, gives the single file.
    `chunk_size` is in uncompressed bytes. With `base`, a path, bytes, an open checkpoint or a state in memory, only
    what differs from it is stored, and reading needs it. The state must not change during the call.
    `storage_options` are for the paths that are s3://, gs:// or az:// addresses.
    """
    options = SaveOptions(codec, level, chunk_size, base, rules, container, threads, progress, storage_options)
    session = Session(path, metadata, options)
    report = session.save(state)
    session.warn()
    return report


def dumps(state: Any, metadata: Mapping[Any, Any] | None = None, **options: Any) -> bytes:
    """The single file that `save` would write, as bytes."""
    check_options(options, OPTION_NAMES, "dumps")
    stream = io.BytesIO()
    save(state, stream, metadata, **options)
    return stream.getvalue()
