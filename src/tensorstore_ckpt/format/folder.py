"""The listing of a carried folder: its files, and which files held its weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import accumulate

import msgspec

from ..errors import damaged
from .encodings import Count

# The path of the stored array, which belongs to no tensor.
FOLDER_PATH = "tensorstore_ckpt.folder"
MAX_LISTING_BYTES = 256 << 20
_LONGEST_NAME, _LONGEST_SEGMENT = 4096, 255
_FORBIDDEN = re.compile(r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Weights(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the tensors of one model lay in files."""

    # The subfolder, which is also their key in the state. "" is the folder itself, and the whole state.
    component: str
    # Of the one file, or of the index.
    name: str
    format: str
    # A hash of the tensors' names, types and shapes.
    outline: str
    # With an index: the names in each model shard.
    shards: dict[str, list[str]] = {}
    # A component's own, for which the checkpoint's has no place.
    metadata: dict[str, str] = {}

    def path(self, name: str) -> str:
        return f"{self.component}/{name}" if self.component else name


class Listing(msgspec.Struct):
    # Names and sizes, in the order of their bytes. A name that ends in "/" is an empty folder.
    files: list[tuple[str, Count]]
    weights: list[Weights]


def is_safe_name(name: str) -> bool:
    """Whether a name stays inside its folder. Git would run what it finds in a ".git"."""
    return len(name) <= _LONGEST_NAME and all(
        segment not in ("", ".", "..")
        and segment.lower().rstrip(". ") not in (".git", "git~1")
        and not _FORBIDDEN.search(segment)
        and len(segment.encode()) <= _LONGEST_SEGMENT
        for segment in name.removesuffix("/").split("/")
    )


def folders_of(name: str) -> Iterator[str]:
    """Each with its "/". An empty folder is among its own."""
    return accumulate(f"{part}/" for part in name.split("/")[:-1])


def clash(names: Collection[str]) -> str | None:
    """A name that occurs twice, or as both a file and a folder."""
    taken = {folder[:-1] for name in names for folder in folders_of(name)}
    for name in names:
        if name in taken:
            return name
        taken.add(name)
    return None


def decode_listing(data: bytes, file_bytes: int, label: str) -> Listing:
    try:
        listing = msgspec.json.decode(data, type=Listing)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(label, f"the listing of its folder is invalid ({error})") from None
    names = [name for name, _ in listing.files]
    of_weights = [weights.path(name) for weights in listing.weights for name in (weights.name, *weights.shards)]
    for name in names + of_weights:
        if not is_safe_name(name):
            raise damaged(label, f"its folder has the forbidden name {name!r}")
    components = [weights.component for weights in listing.weights]
    if (twice := clash(names) or clash(of_weights)) is not None:
        raise damaged(label, f"its folder has the name {twice!r} twice")
    if (
        sum(size for name, size in listing.files if not name.endswith("/")) != file_bytes
        or any(size for name, size in listing.files if name.endswith("/"))
        or any(name.endswith("/") for name in of_weights)
        or len(set(components)) < len(components)
        or ("" in components and len(components) > 1)
    ):
        raise damaged(label, "the listing of its folder does not fit together")
    return listing
