"""Small files with valid checksums, which pass a limit or promise more than they hold."""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tensorstore_ckpt as tc
from tensorstore_ckpt.containers.locator import Locator
from tensorstore_ckpt.format import limits
from tensorstore_ckpt.format.index import INDEX_NAME
from tensorstore_ckpt.format.paths import MANIFEST_KEY
from tensorstore_ckpt.format.sealing import SEAL_START
from tensorstore_ckpt.format.table import PAGE_ROWS
from tensorstore_ckpt.format.tiling import MAX_BOXES, MAX_LISTED_BOXES

from .forging import CONFORMANCE_FILES, Forge, sealed, text_of, unsealed
from .states import save_sharded, state


def _forge(path: Path, layout: dict[str, Any] | None = None, rows: int = 1, **fields: Any) -> None:
    forge = Forge(tc.dumps({"x": np.zeros(1000, np.uint8)}))
    document = forge.document() | fields
    document["layouts"][0] |= layout or {}
    if rows > 1:
        document["table"] = {"rows": rows, "pages": [0] * (rows // PAGE_ROWS)}
    path.write_bytes(forge.with_manifest(text_of(document)))


def a_tensor_of_a_petabyte(path: Path) -> None:
    _forge(path, {"shape": [1 << 50], "chunks": [1 << 30]}, rows=1 << 20)


def a_chunk_of_a_gigabyte_in_a_few_bytes(path: Path) -> None:
    _forge(path, {"shape": [1 << 30], "chunks": [1 << 30]})


def a_chunk_past_the_limit(path: Path) -> None:
    _forge(path, {"shape": [limits.MAX_CHUNK_BYTES + 1], "chunks": [limits.MAX_CHUNK_BYTES + 1]})


def millions_of_chunks_with_no_table(path: Path) -> None:
    _forge(path, {"shape": [1 << 26], "chunks": [1]}, rows=1 << 26)


def arrays_that_share_their_rows(path: Path) -> None:
    count = 20_000
    names = list(map(str, range(count)))
    _forge(
        path,
        tree={name: {"$tensor": int(name)} for name in names},
        tensors={"name": names, "kind": [0] * count, "array": list(range(count))},
        arrays={"path": names, "layout": [0] * count, "row": [0] * count},
    )


def a_shape_past_the_limit(path: Path) -> None:
    _forge(path, {"shape": [0, 1 << 53, 2], "chunks": [1, 1, 1]})


def too_many_axes(path: Path) -> None:
    shape = [1000] + [1] * limits.MAX_AXES
    _forge(path, {"shape": shape, "chunks": shape})


def a_vast_shard(path: Path) -> None:
    tc.save({"x": np.zeros(1000)}, path, container="directory", chunk_size=4000)
    text = (path / MANIFEST_KEY).read_bytes().replace(b'"shard":[2]', b'"shard":[%d]' % 2**50)
    (path / MANIFEST_KEY).write_bytes(sealed(unsealed(text)))


def a_vast_sparse_shape(path: Path) -> None:
    forge = Forge((CONFORMANCE_FILES / "encodings.tsckpt").read_bytes())
    document = forge.document()
    for kind in document["kinds"]:
        kind["framework"] = "numpy"
        if kind.get("encoding", {}).get("type") == "coo":
            kind["encoding"]["shape"][0] = 1 << 45
    path.write_bytes(forge.with_manifest(text_of(document)))


def too_many_tensors(path: Path) -> None:
    _forge(path, tensors={"name": [""] * (limits.MAX_TENSORS + 1), "kind": [], "array": []})


def _nest(path: Path, depth: int) -> None:
    forge = Forge(tc.dumps("inside"))
    path.write_bytes(forge.with_manifest(forge.manifest.replace(b'"inside"', b"[" * depth + b"]" * depth)))


def nesting_past_the_limit(path: Path) -> None:
    _nest(path, limits.MAX_NESTING + 3)


def nesting_a_million_deep(path: Path) -> None:
    _nest(path, 1_000_000)


def a_manifest_past_the_limit(path: Path) -> None:
    start, size = tc.dumps({}), limits.MAX_MANIFEST_BYTES + 1
    with path.open("wb") as file:
        file.write(start + SEAL_START)
        end = file.seek(len(start) + size)  # A hole, which takes no room.
        file.write(Locator(b"zip", 0, len(start), size).encode(end))


def a_zip_bomb_for_a_manifest(path: Path) -> None:
    archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open(MANIFEST_KEY, "w") as entry:
        entry.writelines([SEAL_START, *[b" " * (1 << 20)] * 150])


def chain(path: Path, deltas: int) -> Any:
    links = [path.with_name(f"link{depth}.tsckpt") for depth in range(deltas)]
    for depth, link in enumerate(links):
        if not link.exists():
            tc.save(state(depth, 1000), link, base=links[depth - 1] if depth else None)
    tc.save(last := state(deltas, 1000), path, base=links[-1])
    return last


def a_chain_past_the_limit(path: Path) -> None:
    with mock.patch("tensorstore_ckpt.delta.base.MAX_CHAIN", 99):
        chain(path, limits.MAX_CHAIN + 1)


def _forge_index(path: Path, length: int, boxes: int, chunk: int, tensors: int = 1) -> None:
    save_sharded({f"x{number}": np.zeros((6, 1), np.uint8) for number in range(tensors)}, path)
    document = json.loads(unsealed((path / INDEX_NAME).read_bytes()))
    spans = [[[length // boxes, boxes]], [[1, 1]]]
    document["tilings"] = [{"shape": [length, 1], "spans": spans, "ranks": [[0, 0, boxes]]}] * tensors
    document["tensors"]["tiling"] = list(range(tensors))
    document["kinds"][0]["chunks"] = [chunk, 1]
    (path / INDEX_NAME).write_bytes(sealed(text_of(document)))


def boxes_past_the_limit(path: Path) -> None:
    _forge_index(path, 2 * MAX_BOXES, 2 * MAX_BOXES, 1)


def millions_of_boxes_that_no_piece_has(path: Path) -> None:
    _forge_index(path, MAX_BOXES, MAX_BOXES, 1, MAX_LISTED_BOXES // MAX_BOXES)


def boxes_of_a_petabyte(path: Path) -> None:
    _forge_index(path, 1 << 50, 2, 1 << 20)


def boxes_of_millions_of_chunks(path: Path) -> None:
    _forge_index(path, 1 << 26, 2, 1)


def an_index_past_the_limit(path: Path) -> None:
    _forge_index(path, 6, 2, 1)
    os.truncate(path / INDEX_NAME, limits.MAX_MANIFEST_BYTES + 1)


HOSTILE = (
    *(a_tensor_of_a_petabyte, a_chunk_of_a_gigabyte_in_a_few_bytes, a_chunk_past_the_limit),
    *(millions_of_chunks_with_no_table, arrays_that_share_their_rows, a_shape_past_the_limit, too_many_axes),
    *(a_vast_shard, a_vast_sparse_shape, too_many_tensors, nesting_past_the_limit, nesting_a_million_deep),
    *(a_manifest_past_the_limit, a_zip_bomb_for_a_manifest, a_chain_past_the_limit),
    *(boxes_past_the_limit, millions_of_boxes_that_no_piece_has, boxes_of_a_petabyte, boxes_of_millions_of_chunks),
    an_index_past_the_limit,
)
