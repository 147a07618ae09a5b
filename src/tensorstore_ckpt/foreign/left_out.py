"""The files of a folder that are no part of the source in it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial

from ..arrays.source import Source
from ..errors import CheckpointError
from ..format.folder import folders_of
from ..storage import addresses
from . import hub

_ZARR_DOCUMENTS = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata")


def among(folder: str, paths: Collection[str]) -> Callable[[str], bool]:
    """Tells whether a file of the folder is one of `paths`, or a link to one."""
    real = cache(lambda: set(map(addresses.real, paths)))  # Opening thousands of pieces must not pay for it.
    return lambda name: addresses.real(addresses.join(folder, name)) in real()


def in_zarr(arrays: Collection[str]) -> Callable[[str], bool]:
    """Tells whether a file belongs to a Zarr group with arrays at these paths. "" is an array at the root."""
    starts = {f"{path}/" for path in arrays}
    return lambda name: (
        "/" in starts or name.rpartition("/")[2] in _ZARR_DOCUMENTS or not starts.isdisjoint(folders_of(name))
    )


def others(names: Collection[str], is_used: Callable[[str], bool]) -> list[str]:
    """The names that are not used. A folder in which nothing is used stands for all that it holds."""
    used = set(filter(is_used, names))
    in_use = used.union(*map(folders_of, used))
    found = {next((part for part in (*folders_of(name), name) if part not in in_use), None) for name in names}
    return sorted(filter(None, found))


def set_folder(source: Source, folder: str, is_part: Callable[[str], bool]) -> None:
    """Say that a source was opened as a folder, and which files in it are parts of the source."""
    source.folder_left_out = partial(_left_out, folder, is_part, source.id is not None)


def _left_out(folder: str, is_part: Callable[[str], bool], ours: bool, kept: Collection[str]) -> list[str]:
    try:
        files = hub.list_files(folder) if folder.startswith(hub.SCHEME) else addresses.store_for(folder).walk(folder)
        held = set(kept).union(*map(folders_of, kept))
        names = others(files, lambda name: name in held or is_part(name))
    except CheckpointError:
        if ours:  # One of ours holds nothing else, unless someone has put it there.
            return []
        listed = ", ".join(["the weights", *map(repr, kept)])
        return [f"{str(folder)!r} cannot be listed. The copy holds {listed}, and leaves out any other file."]
    return [lacking(names, folder)] if names else []


def lacking(names: Collection[str], label: str) -> str:
    return f"The copy leaves out {', '.join(map(repr, names))} of {str(label)!r}. Keep the original if you need them."


def outdated(names: Collection[str], label: str) -> list[str]:
    """The warning for files that a checkpoint keeps when it is replaced, since there may be no other copy of them."""
    message = f"{str(label)!r} keeps {sorted(names)}, which are as before the change. convert(drop=) removes them."
    return [message] if names else []
