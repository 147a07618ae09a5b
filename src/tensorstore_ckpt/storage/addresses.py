"""From what a caller names to a path and its store. A remote path is a `Url`, which `os.path` would strip of access."""

from __future__ import annotations

import os
from typing import Any

from ..errors import UsageError
from .files import File
from .local import LocalStore
from .remote import RemoteStore
from .store import Store
from .urls import BUCKET_SCHEMES, MANGLED_URL, URL, parse_url
from .urls import StorageOptions as StorageOptions
from .urls import Url as Url

_DISK, _BUCKET, _WEB = LocalStore(), RemoteStore(can_list=True), RemoteStore(can_list=False)


def store_for(path: str) -> Store:
    """`path` comes from `resolve`, or from the store itself."""
    if not isinstance(path, Url):
        return _DISK
    return _BUCKET if path.scheme in BUCKET_SCHEMES else _WEB


def is_remote(path: str | None) -> bool:
    return path is not None and store_for(path).is_remote


def resolve(location: str | os.PathLike[str], storage_options: StorageOptions = None) -> str:
    path = os.fsdecode(location)
    if isinstance(path, Url):
        return path
    if URL.match(path):
        return parse_url(path, storage_options)
    if mangled := MANGLED_URL.match(path):  # It would be saved to the local disk. The rest may hold credentials.
        raise UsageError(
            f"This {mangled[1]}:// address has lost a slash, as in a pathlib.Path, or starts with a space. "
            "Pass it as a plain string."
        )
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a valid path. Name a file or a directory.")
    return os.path.expanduser(path)


def with_options(value: Any, storage_options: StorageOptions) -> Any:
    """An address as a `Url`, and anything else as it is."""
    return resolve(value, storage_options) if isinstance(value, str) and URL.match(value) else value


def join(folder: str, *names: str) -> str:
    return store_for(folder).join(folder, *names)


def real(path: str) -> str:
    return store_for(path).real(path)


def same(first: str, second: str) -> bool:
    return store_for(first) is store_for(second) and store_for(first).same(first, second)


def open_file(path: str) -> File:
    return store_for(path).open(path)
