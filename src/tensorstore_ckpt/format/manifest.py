"""The manifest. Tensors and arrays are listed in columns, so that parsing builds no object for each."""

from __future__ import annotations

import base64
from typing import Annotated, Literal, TypeAlias

import msgspec

from ..errors import UnsupportedError, damaged
from .encodings import Count, Kind
from .features import TREE_FEATURES
from .grid import ceil_div
from .layout import Layout
from .limits import MAX_MANIFEST_BYTES, MAX_TENSORS
from .paths import name_bytes
from .sealing import seal, unseal
from .table import PAGE_ROWS

DELTA_FEATURE = "delta"
QUANTIZED_FEATURE = "quantized"
SPARSE_FEATURE = "sparse_residual"
KNOWN_FEATURES = frozenset({DELTA_FEATURE, QUANTIZED_FEATURE, SPARSE_FEATURE, *TREE_FEATURES})

# The key of the metadata under which the checkpoint manager keeps a step's record.
STEP_KEY = "tensorstore_ckpt.step"

Identifier: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}$")]


class EscapedText(msgspec.Struct):
    """A string with a lone surrogate, which strict JSON cannot hold."""

    base64: str = msgspec.field(name="$str")


def escape_text(text: str) -> str | EscapedText:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return EscapedText(base64.b64encode(name_bytes(text)).decode())
    return text


def unescape_text(encoded: str) -> str:
    return base64.b64decode(encoded, validate=True).decode("utf-8", "surrogatepass")


class TensorColumns(msgspec.Struct):
    name: list[str | EscapedText]
    kind: list[Count]
    # The first of the tensor's consecutive stored arrays. Tied tensors have the same one.
    array: list[Count]


class ArrayColumns(msgspec.Struct, omit_defaults=True):
    path: list[str]
    layout: list[Count]
    # The first of the array's consecutive rows in the chunk table.
    row: list[Count]
    # In a delta, the name of each blob's counterpart.
    base: list[str | EscapedText | None] | None = None


class BaseReference(msgspec.Struct):
    # None for a base that is no checkpoint of ours.
    id: Identifier | None = None
    # A path relative to the delta's folder, or a Hub address.
    hint: str | None = None


class FolderReference(msgspec.Struct):
    """Where a model's folder lies: in a stored array of bytes that belongs to no tensor."""

    array: Count
    # The size of the listing with which that starts.
    listing: Count


class TableSummary(msgspec.Struct):
    rows: Count
    pages: list[Count]


class _Preamble(msgspec.Struct):
    """What every version of the manifest has."""

    format: Literal["tensorstore_ckpt"]
    version: Annotated[int, msgspec.Meta(ge=1)]
    features: list[str]


class Manifest(_Preamble, omit_defaults=True):
    id: Identifier
    write_id: Identifier
    created: str
    writer: str
    metadata: msgspec.Raw
    tree: msgspec.Raw
    kinds: list[Kind]
    layouts: list[Layout]
    tensors: TensorColumns
    arrays: ArrayColumns
    table: TableSummary
    base: BaseReference | None = None
    folder: FolderReference | None = None


def plain_text(text: str | EscapedText, label: str) -> str:
    try:
        return text if isinstance(text, str) else unescape_text(text.base64)
    except ValueError:
        raise damaged(label, "its manifest has an invalid name") from None


def encode_manifest(manifest: Manifest) -> bytes:
    if len(manifest.tensors.name) > MAX_TENSORS:
        raise UnsupportedError(f"A checkpoint may have {MAX_TENSORS:,} tensors at most. Stack the small ones.")
    data = seal(manifest)
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnsupportedError("The manifest would exceed 1 GiB. Store large lists and bytes as arrays.")
    return data


def decode_manifest(data: bytes, label: str) -> Manifest:
    manifest = unseal(data, Manifest, _Preamble, KNOWN_FEATURES, label, "manifest")
    if flaw := _flaw(manifest):
        raise damaged(label, f"its manifest has {flaw}")
    return manifest


def _flaw(manifest: Manifest) -> str | None:
    tensors, arrays = manifest.tensors, manifest.arrays
    if len(tensors.name) > MAX_TENSORS:
        return f"more than {MAX_TENSORS:,} tensors"
    if not (len(tensors.name) == len(tensors.kind) == len(tensors.array)) or not (
        len(arrays.path) == len(arrays.layout) == len(arrays.row)
    ):
        return "columns of unequal length"
    for column, target in (
        (tensors.kind, manifest.kinds),
        (tensors.array, arrays.path),
        (arrays.layout, manifest.layouts),
    ):
        if max(column, default=-1) >= len(target):
            return "an index past the end of a list"
    is_delta = DELTA_FEATURE in manifest.features
    if is_delta != (manifest.base is not None) or is_delta != (len(arrays.base or ()) == len(arrays.path) > 0):
        return "only a part of what a delta needs"
    if SPARSE_FEATURE not in manifest.features and any(layout.residual == "sparse" for layout in manifest.layouts):
        return f"sparse residuals without the feature {SPARSE_FEATURE!r}"
    if len(manifest.table.pages) != ceil_div(manifest.table.rows, PAGE_ROWS):
        return "a wrong number of page checksums"
    if flaw := next(filter(None, map(Layout.flaw, manifest.layouts)), None):
        return flaw
    # Arrays that shared rows would let a small file ask for any amount of work.
    counts = [layout.grid.count for layout in manifest.layouts]
    if sum(map(counts.__getitem__, arrays.layout)) > manifest.table.rows:
        return "more chunks than its chunk table has rows"
    # The "$" of a pattern lets a final line feed pass.
    words = [kind.encoding.identity() for kind in manifest.kinds if kind.encoding]
    if any("\n" in word for word in (manifest.id, manifest.write_id, *words)):
        return "a line feed in an id or an encoding"
    return None
