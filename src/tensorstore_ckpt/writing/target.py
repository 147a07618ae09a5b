"""Where a save goes: the container for its `path`, unless that would replace files that the state is read from."""

from __future__ import annotations

import io
import os
from typing import IO, TypeAlias

from ..arrays.source import Source
from ..containers.base import ContainerWriter
from ..containers.directory_writer import DirectoryWriter
from ..containers.zip_writer import ZipWriter
from ..errors import UnsupportedError, UsageError
from ..foreign.folder import home_of
from ..foreign.formats import SUFFIXES, UNWRITTEN_SUFFIXES
from ..storage import addresses

Target: TypeAlias = str | os.PathLike[str] | IO[bytes]

CONTAINERS = ("file", "directory", "hdf5")


def container_for(target: Target, container: str | None, write_id: str) -> ContainerWriter:
    if container is not None and container not in CONTAINERS:
        raise UsageError(f"container must be one of {CONTAINERS}, not {container!r}.")
    if not isinstance(target, str | os.PathLike):
        if not hasattr(target, "write") or isinstance(target, io.TextIOBase):
            raise UsageError(
                f"Cannot save to a {type(target).__name__}. Pass the state, then a path or a file opened with 'wb'."
            )
        if container not in (None, "file"):
            raise UsageError(f"A file object cannot hold the container {container!r}. Pass a path.")
        if getattr(target, "closed", False):
            raise UsageError("The file object is closed. Pass an open one.")
        return ZipWriter("<stream>", target)
    path = addresses.resolve(target)
    container = container or _container_of(path)
    if container == "directory":
        return DirectoryWriter(path, write_id)
    if container == "hdf5":
        if addresses.store_for(path).is_remote:
            raise UnsupportedError(
                f"Cannot write {path!r}: HDF5 needs a file that it can seek in. Save a *.tsckpt, or upload one."
            )
        from ..containers.hdf5_writer import Hdf5Writer

        return Hdf5Writer(path, write_id)
    return ZipWriter(str(path), addresses.store_for(path).stage(path, write_id))


def _container_of(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".zarr" or path.endswith(("/", os.sep)) or os.path.isdir(path):
        return "directory"
    if suffix in (".h5", ".hdf5"):
        return "hdf5"
    if suffix in SUFFIXES or suffix in UNWRITTEN_SUFFIXES:
        raise UsageError(
            f"{path!r} has the suffix of another format, but would hold ours. Name it *.tsckpt, or pass "
            "container='file' to keep the name. To write another library's format, save and then use `convert`."
        )
    return "file"


def protect_source(
    source: Source, target: str, as_ours: bool, needed_because: str | None = None, home: str | None = None
) -> bool:
    """Refuse a target that is one of the source's own files, unless the copy can stand in for it.

    `as_ours` says that the copy is in our format. With `needed_because`, no copy can stand in. A folder with files
    of the source may be the target only if it holds `home`, which is by default the source's own.
    Returns whether the copy will replace the source.
    """
    real_target, own = addresses.real(target), set(map(addresses.real, source.paths()))
    home = home or home_of(source) or ""
    if needed_because and any(holds(real_target, path) or holds(path, real_target) for path in own):
        cause = needed_because
    elif any(holds(real_target, path) for path in own - {real_target}) and not holds(real_target, home):
        cause = "it holds a base or another part of the source"
    elif real_target not in own:
        return False
    elif real_target != (source.address or "").rstrip("/"):
        cause = "it is a base, a shard or another part of the source"
    elif source.format == "onnx":
        cause = "its graph would be lost"
    elif as_ours and source.id is None:
        cause = "it is not ours, and may hold more than we read"
    else:
        return True
    raise UsageError(f"Cannot convert {target!r} in place: {cause}. Choose another name.")


def holds(folder: str, path: str) -> bool:
    return path == folder or path.startswith((f"{folder}/", os.path.join(folder, "")))
