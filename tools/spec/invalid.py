"""Files that a reader must refuse. Where it can, each has valid checksums around its one flaw."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from tensorstore_ckpt.codecs import residual
from tensorstore_ckpt.writing import catalog, encoder

from .cases import Cases, forged_manifest, noise
from .valid import moved

STATE = {"x": noise("u2", (400,), "x", 3)}


def _setting(*keys: Any, to: Any) -> Callable[[dict[str, Any]], None]:
    def change(node: Any) -> None:
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = to

    return change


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
        ("wrong-size", "corrupt", "The chunk decodes to another size", _setting("layouts", 0, "dtype", to="uint32")),
        (
            "wrong-encoding",
            "corrupt",
            "The array does not fit its encoding",
            _setting("kinds", 0, "encoding", to=packed),
        ),
        ("unknown-tag", "corrupt", "The tree has an unknown tag", _setting("tree", "y", to={"$pickle": ""})),
    ):
        with forged_manifest(change):
            cases.invalid(f"{name}.tsckpt", error, reason, STATE)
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
        with mock.patch.object(catalog, "ROW", mock.Mock(size=40, pack=_row_packer(kind))):
            cases.invalid(f"chunk-kind-{kind}.tsckpt", "corrupt", f"A chunk outside a blob has the kind {kind}", STATE)


def _row_packer(kind: int) -> Callable[..., bytes]:
    return lambda offset, length, crc, _, digest: struct.pack("<QQII16s", offset, length, crc, kind, digest)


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
    with forged_manifest(_setting("features", to=[])):
        cases.invalid("undeclared-delta.tsckpt", "corrupt", "A delta lacks its feature", new, base=base)
    with _spoiling(residual, "encode", lambda stored: stored[:-3]):
        cases.invalid("cut-residual.tsckpt", "corrupt", "A residual's last frame is cut", new, base=base)


def write(cases: Cases) -> None:
    _write_manifests(cases)
    _write_bytes(cases)
    _write_deltas(cases)
