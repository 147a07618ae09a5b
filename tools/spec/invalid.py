"""Files that a reader must refuse. Where it can, each has valid checksums around its one flaw."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numcodecs import zstd

from tensorstore_ckpt.codecs import residual
from tensorstore_ckpt.writing import catalog
from tensorstore_ckpt.writing import pipeline as encoder

from .cases import Cases, forged_manifest, noise
from .valid import moved

STATE = {"x": noise("u2", (400,), "x", 3)}


def _setting(*keys: Any, to: Any) -> Callable[[dict[str, Any]], None]:
    def change(node: Any) -> None:
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = to

    return change


def _resize(manifest: dict[str, Any]) -> None:
    manifest["layouts"][0] |= {"shape": [401], "chunks": [401]}


def _flip(path: Path, after: bytes, skip: int) -> None:
    data = bytearray(path.read_bytes())
    data[data.index(after) + len(after) + skip] ^= 1
    path.write_bytes(data)


def _spoiling(module: Any, function: str, spoil: Callable[[Any], Any]) -> Any:
    real = getattr(module, function)
    return mock.patch.object(module, function, lambda *arguments: spoil(real(*arguments)))


def _write_manifests(cases: Cases) -> None:
    packed = {"type": "packed", "dtype": "int4", "shape": [3]}
    for name, error, reason, change in (
        ("newer-version", "unsupported", "The version is 2", _setting("version", to=2)),
        ("unknown-feature", "unsupported", "It needs an unknown feature", _setting("features", to=["holograms"])),
        ("escaping-path", "corrupt", "A path leads outside", _setting("arrays", "path", 0, to="../x")),
        ("index-out-of-range", "corrupt", "There is no such layout", _setting("arrays", "layout", 0, to=1)),
        ("rows-out-of-range", "corrupt", "The rows lie past the table's end", _setting("arrays", "row", 0, to=1)),
        ("unequal-columns", "corrupt", "Columns differ in length", _setting("tensors", "kind", to=[0, 0])),
        ("empty-chunks", "corrupt", "A chunk has the length 0", _setting("layouts", 0, "chunks", to=[0])),
        ("wrong-size", "corrupt", "The chunk decodes to another size", _resize),
        (
            "wrong-encoding",
            "corrupt",
            "The array does not fit its encoding",
            _setting("kinds", 0, "encoding", to=packed),
        ),
        ("wrong-format", "corrupt", "The format has another name", _setting("format", to="other")),
        ("missing-field", "corrupt", "A required field is missing", lambda manifest: manifest.pop("write_id")),
        ("kind-out-of-range", "corrupt", "There is no such kind", _setting("tensors", "kind", 0, to=1)),
        ("tensor-out-of-range", "corrupt", "The tree has no such tensor", _setting("tree", "x", "$tensor", to=1)),
        ("reserved-path", "corrupt", "A path starts with two underscores", _setting("arrays", "path", 0, to="__x")),
        ("large-chunks", "corrupt", "A chunk exceeds the array", _setting("layouts", 0, "chunks", to=[401])),
        ("flat-with-codec", "corrupt", "A flat array has a codec", _setting("layouts", 0, "placement", to="flat")),
        ("page-count", "corrupt", "There are too few page checksums", _setting("table", "pages", to=[])),
        ("malformed-node", "corrupt", "A tagged node has the wrong form", _setting("tree", "y", to={"$tuple": 1})),
        ("unknown-tag", "corrupt", "The tree has an unknown tag", _setting("tree", "y", to={"$pickle": ""})),
    ):
        with forged_manifest(change):
            cases.invalid(f"{name}.tsckpt", error, reason, STATE)
    for codec in ("zstd", "gzip", "none"):
        with forged_manifest(_resize):
            cases.invalid(f"wrong-size-{codec}.tsckpt", "corrupt", "The chunk has another size", STATE, codec=codec)
    with forged_manifest(_setting("tensors", "name", 1, to="a")):
        cases.invalid(
            "repeated-name.tsckpt", "corrupt", "Two tensors have one name", {"a": np.ones(1), "b": np.ones(1)}
        )
    with forged_manifest(_setting("kinds", 0, "encoding", "shape", to=[2, 2])):
        cases.invalid("sparse-index.tsckpt", "corrupt", "A coordinate lies outside", {"x": torch.eye(3).to_sparse()})


def _write_bytes(cases: Cases) -> None:
    _flip(cases.invalid("manifest-checksum.tsckpt", "corrupt", "A bit of the manifest", STATE), b'"created":"', 3)
    _flip(cases.invalid("table-checksum.tsckpt", "corrupt", "A bit of a digest in the table", STATE), b"chunks.bin", 30)
    _flip(cases.invalid("chunk-checksum.tsckpt", "corrupt", "A bit of a chunk", STATE, codec="none"), b"x/c.0", 200)
    _flip(
        cases.invalid("chunk-checksum.h5", "corrupt", "A bit of a chunk", STATE, codec="none"),
        STATE["x"].tobytes()[:64],
        9,
    )
    _flip(cases.invalid("wrong-offset.tsckpt", "corrupt", "A bit of a start in the table", STATE), b"chunks.bin", 40)
    cut = cases.invalid("cut.tsckpt", "corrupt", "The file has lost its end", STATE)
    cut.write_bytes(cut.read_bytes()[:-400])
    (cases.invalid("missing-object.zarr", "corrupt", "An object is missing", STATE) / "x/c.0").unlink()
    shutil.rmtree(
        cases.invalid("missing-manifest.zarr", "corrupt", "Only the Zarr group is left", STATE) / "__tsckpt__"
    )
    for name, reason, spoil in (
        ("cut-frame", "The frame is shorter than its header says", lambda frame: frame[:-9]),
        (
            "block-size",
            "blocksize is no multiple of typesize",
            lambda frame: frame[:8] + struct.pack("<I", 799) + frame[12:],
        ),
    ):
        with _spoiling(encoder, "encode_chunk", spoil):
            cases.invalid(f"{name}.tsckpt", "corrupt", reason, STATE)
    for kind in (1, 3):
        with mock.patch.object(catalog, "ROW", mock.Mock(size=48, pack=_row_packer(kind))):
            cases.invalid(f"chunk-kind-{kind}.tsckpt", "corrupt", f"A chunk outside a blob has the kind {kind}", STATE)


def _row_packer(kind: int) -> Callable[..., bytes]:
    return lambda offset, length, crc, _, *rest: struct.pack("<QQII16sQ", offset, length, crc, kind, *rest)


def _with_content(spoil: Callable[[bytes], bytes], stored: bytes) -> bytes:
    content = spoil(zstd.decompress(stored[5:]))
    return struct.pack("<I", len(content)) + stored[4:5] + zstd.compress(content)


def _write_deltas(cases: Cases) -> None:
    old = {"x": noise("u2", (400,), "base")}
    new = {"x": moved(old["x"], 3, "new")}
    base, other = (cases.folder / "invalid" / name for name in ("right.base", "other.base"))
    cases.save("invalid/right.base", old)
    cases.save("invalid/other.base", {"x": moved(old["x"], 399, "other")})
    for name, error, reason, state, reference in (
        ("base-missing", "not found", "Nothing is at the hint", new, {"hint": "nowhere.base"}),
        ("base-url", "not found", "The hint is a URL", new, {"hint": "http://127.0.0.1:9/right.base"}),
        ("base-id", "base mismatch", "The base has another id", new, {"hint": other.name}),
        ("base-similar", "base mismatch", "A residual meets other values", new, {"id": None, "hint": other.name}),
        ("base-not-same", "base mismatch", "A same chunk meets other values", old, {"id": None, "hint": other.name}),
        ("base-cycle", "corrupt", "It is its own base", old, {"hint": "base-cycle.tsckpt"}),
    ):
        with forged_manifest(lambda manifest, reference=reference: manifest["base"].update(reference)):
            cases.invalid(f"{name}.tsckpt", error, reason, state, base=base)
    with forged_manifest(_setting("arrays", "base", 0, to="y")):
        cases.invalid("no-counterpart.tsckpt", "base mismatch", "The base lacks the counterpart", new, base=base)
    with mock.patch.object(catalog, "ROW", mock.Mock(size=48, pack=_row_packer(3))):
        cases.invalid("blob-kind.tsckpt", "corrupt", "A chunk in a blob has the kind 3", new, base=base)
    for name, reason, spoil in (
        ("residual-long", "A residual has a byte left over", lambda content: content + b"\0"),
        ("residual-short", "A residual's content ends early", lambda content: content[:-1]),
        ("residual-shift", "A residual's shift is the word's width", lambda content: b"\x10" + content[1:]),
        ("residual-key", "A residual's group is not the base's", lambda content: content[:3] + b"\1" + content[4:]),
    ):
        with _spoiling(residual, "encode", partial(_with_content, spoil)):
            cases.invalid(f"{name}.tsckpt", "corrupt", reason, new, base=base)
    with forged_manifest(_setting("features", to=[])):
        cases.invalid("undeclared-delta.tsckpt", "corrupt", "A delta lacks its feature", new, base=base)
    with _spoiling(residual, "encode", lambda stored: stored[:-3]):
        cases.invalid("cut-residual.tsckpt", "corrupt", "A residual's last frame is cut", new, base=base)


def write(cases: Cases) -> None:
    _write_manifests(cases)
    _write_bytes(cases)
    _write_deltas(cases)
