"""The index of a sharded checkpoint, and the names in its folder."""

from __future__ import annotations

import os
import re
import time
from typing import Annotated, Any, Literal

import msgspec

from ..errors import UnsupportedError, damaged
from .checksums import digest
from .dtypes import DTYPES
from .encodings import Count, Dimensions, FrameworkName, dimensions_text
from .features import TREE_FEATURES, tree_features
from .limits import MAX_TENSORS
from .manifest import DELTA_FEATURE, BaseReference, EscapedText, Identifier, encode_manifest, plain_text
from .paths import name_bytes
from .sealing import unseal
from .temporary_names import intended_name
from .tiling import MAX_LISTED_BOXES, Tiling

INDEX_NAME = "tsckpt-index.json"
# Each piece is a delta of the base's piece of its rank, though the index has no id of that base.
PIECEWISE_FEATURE = "piecewise_base"

_PIECE = re.compile(r"piece-([0-9a-f]{32})-[0-9]{5,}")


def new_write_id() -> str:
    """It starts with the time, so that a listing of any storage tells how old an attempt is."""
    return f"{int(time.time()) % 2**32:08x}{os.urandom(12).hex()}"


def started_at(write_id: str) -> int:
    return int(write_id[:8], 16)


def piece_name(write_id: str, rank: int) -> str:
    return f"piece-{write_id}-{rank:05d}.tsckpt"


def attempt_of(name: str) -> str | None:
    """The `write_id` of the attempt that made a piece or its temporary file. None for any other file."""
    stem, _, suffix = name.rpartition(".")
    found = _PIECE.fullmatch(stem) if suffix == "tsckpt" else _PIECE.match(intended_name(name))
    return found[1] if found else None


class JoinedKind(msgspec.Struct, frozen=True, omit_defaults=True):
    framework: FrameworkName
    dtype: str
    # For a tensor of several boxes, a grid over the whole of it with which the boxes' own chunks line up.
    chunks: Dimensions | None = None
    lossy: tuple[str, ...] = ()


class JoinedColumns(msgspec.Struct):
    name: list[str | EscapedText]
    kind: list[Count]
    tiling: list[Count]
    # The tensor under whose name the pieces hold the values: this one, or an earlier one that it is tied to.
    stored: list[Count]


class PieceColumns(msgspec.Struct):
    rank: list[Count]
    id: list[Identifier]
    size: list[Count]


class _Preamble(msgspec.Struct):
    format: Literal["tensorstore_ckpt.sharded"]
    version: Annotated[int, msgspec.Meta(ge=1)]
    features: list[str]


class Index(_Preamble, omit_defaults=True):
    id: Identifier
    write_id: Identifier
    created: str
    writer: str
    metadata: msgspec.Raw
    tree: msgspec.Raw
    kinds: list[JoinedKind]
    tilings: list[Tiling]
    tensors: JoinedColumns
    pieces: PieceColumns
    base: BaseReference | None = None


def index_id(tilings: list[Tiling], tensors: JoinedColumns, pieces: PieceColumns) -> str:
    names = [name_bytes(plain_text(name, INDEX_NAME)) for name in tensors.name]
    records = sorted(
        (name, names[stored], dimensions_text(tilings[tiling].shape).encode())
        for name, stored, tiling in zip(names, tensors.stored, tensors.tiling, strict=True)
    )
    lines = [b"%d:%b%d:%b%b\n" % (len(name), name, len(stored), stored, shape) for name, stored, shape in records]
    lines += [f"{rank}={piece}\n".encode() for rank, piece in zip(pieces.rank, pieces.id, strict=True)]
    return digest(b"".join([b"sharded\n", *lines])).hex()


def encode_index(index: Index) -> bytes:
    if flaw := _flaw(index):
        raise UnsupportedError(f"The checkpoint's index would have {flaw}. Save fewer tensors, or shard them coarser.")
    features = sorted({*index.features, *tree_features(index.tree, index.metadata)})
    sealed_alike: Any = msgspec.structs.replace(index, features=features)
    return encode_manifest(sealed_alike)


def decode_index(data: bytes, label: str) -> Index:
    index = unseal(data, Index, _Preamble, {DELTA_FEATURE, PIECEWISE_FEATURE, *TREE_FEATURES}, label, "index")
    if flaw := _flaw(index):
        raise damaged(label, f"its index has {flaw}")
    return index


def _flaw(index: Index) -> str | None:
    tensors, pieces = index.tensors, index.pieces
    if not (len(tensors.name) == len(tensors.kind) == len(tensors.tiling) == len(tensors.stored)) or not (
        len(pieces.rank) == len(pieces.id) == len(pieces.size)
    ):
        return "columns of unequal length"
    for column, target in (
        (tensors.kind, index.kinds),
        (tensors.tiling, index.tilings),
        (tensors.stored, tensors.name),
    ):
        if max(column, default=-1) >= len(target):
            return "an index past the end of a list"
    if pieces.rank != sorted(set(pieces.rank)):
        return "pieces that are not in the order of their ranks"
    if (DELTA_FEATURE in index.features) != (index.base is not None):
        return "only a part of what a delta needs"
    if any(kind.dtype not in DTYPES for kind in index.kinds):
        return "an unknown type"
    if "\n" in index.id + index.write_id:  # The "$" of a pattern lets a final one pass.
        return "a line feed in an id"
    if len(tensors.name) > MAX_TENSORS or sum([tiling.count for tiling in index.tilings]) > MAX_LISTED_BOXES:
        return "more tensors or boxes than the format allows"
    return next(filter(None, map(Tiling.flaw, index.tilings)), None)
