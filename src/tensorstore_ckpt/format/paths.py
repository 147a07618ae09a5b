"""Where objects lie in a checkpoint. Any string names a tensor, but only some are safe as paths."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from .checksums import digest
from .grid import Shape
from .limits import MAX_PATH_LENGTH

# Zarr reserves names that start with two underscores, so no array can lie here.
OWN_FOLDER = "__tsckpt__"
MANIFEST_KEY = f"{OWN_FOLDER}/manifest.json"
TABLE_KEY = f"{OWN_FOLDER}/chunks.bin"
BLOB_FOLDER = f"{OWN_FOLDER}/blobs"
ZARR_JSON = "zarr.json"

_SEGMENT = re.compile(r"(?!__|\.|(?i:zarr\.json)$)[A-Za-z0-9_.-]{1,255}(?<!\.__lock)")
_PATH_LETTERS = b"abcdefghijklmnopqrstuvwxyz0123456789_.-/"
# The longest suffix that `_claim` adds to tell two paths apart.
_SUFFIX_ROOM = 8


def name_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


def is_safe_path(path: str) -> bool:
    return len(path) <= MAX_PATH_LENGTH and all(map(_SEGMENT.fullmatch, path.split("/")))


def are_safe_paths(paths: Sequence[str]) -> bool:
    """A quick test of many. It may take safe paths for unsafe, but never the reverse."""
    text = f"/{'/'.join(paths)}/".encode("ascii", "replace").lower()
    return (
        not text.translate(None, _PATH_LETTERS)
        and max(map(len, paths), default=0) <= 255
        and not any(part in text for part in (b"//", b"/.", b"/__", b"/zarr.json/", b".__lock/"))
    )


def is_path_hint(hint: str) -> bool:
    """Whether a delta's hint is a relative path on every system: no URL, drive or network share."""
    return re.fullmatch(r"[^/:\\\0]+(?:/[^\\\0]*)?", hint) is not None


def chunk_key(path: str, coords: Shape) -> str:
    return ".".join([f"{path}/c", *map(str, coords)])


def chunk_keys(path: str, counts: Shape) -> list[str]:
    """Those of a whole grid, in C order."""
    return list(map(".".join, itertools.product([f"{path}/c"], *[map(str, range(count)) for count in counts])))


def _derived(segment: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", segment).lstrip("_.")[:64]
    return f"{readable or 'x'}-{digest(name_bytes(segment)).hex()[:8]}"


class PathAllocator:
    """Gives each array a path that is safe, unique under case folding and below no other array."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._groups: dict[tuple[str, str], str] = {}
        self._unchanged_folders: set[str] = set()

    def allocate_many(self, names: Sequence[str]) -> list[str]:
        """As `allocate` would, one after another."""
        if not are_safe_paths(names):
            return list(map(self.allocate, names))
        paths, taken, lowered = [], self._taken, set(map(str.lower, names))
        if len(lowered) == len(names) and taken.isdisjoint(lowered) and "/" not in "".join(names):
            taken |= lowered
            return list(names)
        for name in names:
            folder, slash, _ = name.rpartition("/")
            if (not slash or folder in self._unchanged_folders) and (folded := name.lower()) not in taken:
                taken.add(folded)
                paths.append(name)
            else:
                paths.append(self.allocate(name))
                if paths[-1] == name:
                    self._unchanged_folders.add(folder)
        return paths

    def allocate(self, name: str) -> str:
        *folders, leaf = name.split("/")
        parent = ""
        for folder in folders:
            if not self._fits(parent, folder):
                return self._claim("", name)
            if (parent, folder) not in self._groups:
                self._groups[parent, folder] = self._claim(parent, folder) + "/"
            parent = self._groups[parent, folder]
        return self._claim(parent, leaf) if self._fits(parent, leaf) else self._claim("", name)

    @staticmethod
    def _fits(parent: str, segment: str) -> bool:
        longest = min(len(segment), 255) + len("x-12345678") + _SUFFIX_ROOM
        return len(parent) + longest <= MAX_PATH_LENGTH

    def _claim(self, parent: str, segment: str) -> str:
        path = parent + segment
        if not _SEGMENT.fullmatch(segment) or path.lower() in self._taken:
            path = stem = parent + _derived(segment)
            attempt = 1
            while path.lower() in self._taken:
                attempt += 1
                path = f"{stem}-{attempt}"
        self._taken.add(path.lower())
        return path
