"""From a path, an address or bytes to a source. It goes by content, never by suffix."""

from __future__ import annotations

import os
import re
from typing import IO, TypeAlias

from ..containers.directory_reader import DirectoryReader, is_ours
from ..containers.zip_reader import open_zip
from ..errors import MissingFileError, ReplacedError, UnsupportedError, UsageError, storage_errors, suggestion
from ..sources import hub, safetensors
from ..sources.base import Source
from ..sources.foreign import unreadable
from ..storage.files import File, LocalFile, MemoryFile
from .native import NativeSource

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# An open that meets the replacement of a directory tries the new one.
_ATTEMPTS = 5


def local_path(location: str | os.PathLike[str], remedy: str) -> str:
    path = os.fsdecode(location)
    if _URL.match(path):
        # Only the scheme is shown: the rest may hold credentials.
        raise UnsupportedError(f"Cannot use a {path.partition(':')[0]}:// address here. {remedy}")
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a valid path. Name a file or a directory.")
    return os.path.expanduser(path)


def open_source(location: Location) -> Source:
    if hasattr(location, "read"):
        with storage_errors("read the file object"):
            location = location.read()
        if isinstance(location, str):
            raise UsageError("The file object is in text mode. Open it with 'rb'.")
    source: Source
    lasting: str | bytes
    if isinstance(location, bytes | bytearray | memoryview):
        lasting = bytes(location)
        source = _open_file(MemoryFile(lasting), None)
    elif not isinstance(location, str | os.PathLike):
        raise UsageError(f"Cannot read a checkpoint from a {type(location).__name__}. Pass a path or bytes.")
    elif isinstance(location, str) and location.startswith(hub.SCHEME):
        path, lasting = hub.download(location)
        source = _open_path(path, location)
    else:
        path = local_path(location, "Download the checkpoint and pass its path.")
        source, lasting = _open_path(path, path), os.path.realpath(path) if os.path.isdir(path) else _absolute(path)
    source.reopen = (_reopen, (lasting, source.version))
    return source


def _absolute(path: str) -> str:
    """Keeps a last link unresolved, since the shards of an index lie beside the link."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _reopen(location: str | bytes, version: object) -> Source:
    source = open_source(location)
    if source.version != version:
        source.close()
        raise ReplacedError(f"{source.label!r} was replaced after it was opened. Open it again.")
    return source


def _open_path(path: str, label: str) -> Source:
    if os.path.isdir(path):
        return _open_directory(path)
    try:
        file = LocalFile(path, label)
    except MissingFileError:
        raise MissingFileError(f"{label!r} does not exist. {_similar_paths(path)}") from None
    return _open_file(file, path)


def _similar_paths(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        return suggestion(name, os.listdir(folder or os.curdir), "Check the path.")
    except OSError:
        return "Check the path."


def _open_file(file: File, path: str | None) -> Source:
    try:
        head = file.head()
        # First, because the last tensor of a safetensors file may hold any bytes, even a locator.
        if safetensors.is_safetensors(head) and not head.startswith(b"PK\x03\x04"):
            return safetensors.SafetensorsSource(file.label, [file])
        if container := open_zip(file):
            return NativeSource(container)
        if path is not None and path.endswith(".index.json"):
            return safetensors.open_index(file.label, path)
        raise unreadable(file)
    except BaseException:
        file.close()
        raise


def _open_directory(path: str) -> Source:
    with storage_errors(f"read {path!r}"):
        names = os.listdir(path)
    if is_ours(path):
        for _ in range(_ATTEMPTS - 1):
            try:
                return NativeSource(DirectoryReader(path))
            except ReplacedError:
                pass
        return NativeSource(DirectoryReader(path))
    weights = safetensors.pick_weights(path, names)
    if weights is None:
        raise UnsupportedError(f"{path!r} is a folder with no checkpoint of ours or safetensors file. Name one in it.")
    weights = os.path.join(path, weights)
    return _open_file(LocalFile(weights), weights)
