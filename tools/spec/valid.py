"""Files that a reader must read."""

from __future__ import annotations

import argparse
import collections
import math
import shutil
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
import torch

import tensorstore_ckpt as tc
from tensorstore_ckpt.containers import hdf5_writer, zip_records
from tensorstore_ckpt.format import layout
from tensorstore_ckpt.format.dtypes import DTYPES

from .cases import Cases, forged_manifest, noise

CONTAINERS = (".tsckpt", ".zarr", ".h5")


def _every_type(count: int, seed: str, sub_byte: bool = True) -> dict[str, Any]:
    """`count` bytes of each type."""
    return {
        name: noise(
            dtype.numpy, (count // dtype.itemsize,), seed + name, 2 if name == "bool" else 1 << min(8, dtype.bits)
        )
        for name, dtype in DTYPES.items()
        if sub_byte or dtype.bits >= 8
    }


def _weights(shape: tuple[int, ...], seed: str, dtype: str = "float32") -> Any:
    return (noise("i2", shape, seed) / 2**18).astype(DTYPES[dtype].numpy)


def _add_unknown_fields(manifest: dict[str, Any]) -> None:
    for node in (
        manifest,
        *manifest["layouts"],
        *manifest["kinds"],
        *map(manifest.get, ("tensors", "arrays", "table")),
    ):
        node["colour"] = ["red"]


def _write_values(cases: Cases) -> None:
    cases.valid("tiny.tsckpt", "The file that FORMAT.md takes apart", {"w": np.array([1, 2, 3], "f2"), "step": 7})
    cases.valid("no-tensors.tsckpt", "An empty chunk table", {"step": 1})
    cases.valid("bare-tensor.tsckpt", "A tensor at the root, named by the empty string", np.arange(3))
    types = _every_type(48, "types") | {"odd count": noise(DTYPES["float6_e2m3fn"].numpy, (3, 3), "odd", 64)}
    cases.valid("types.tsckpt", "Every type, with any bit patterns; packed sub-byte types", types)
    shapes = {
        "scalar": np.array(1.5),
        "empty": np.ones((2, 0, 3), "f4"),
        "five axes": noise("u1", (2, 1, 3, 2, 2), "5"),
    }
    for suffix in CONTAINERS:
        cases.valid(f"shapes{suffix}", "No axes, no elements, many axes", shapes)
    names = [
        "a",
        "A",
        "a/b",
        "",
        "..",
        "zarr.json",
        "__tsckpt__",
        "größe 大",
        "\ud800",
        "\U0001f600",
        "\uffff",
        "$tensor",
        "7",
    ]
    cases.valid(
        "names.tsckpt", "Names that are no safe paths", {name: np.array([n], "u1") for n, name in enumerate(names)}
    )

    shared = np.arange(4, dtype="i2")
    ordered: Any = collections.OrderedDict(weight=shared)
    ordered._metadata = {"": {"version": 1}}
    tree = {
        "tied": [shared, (ordered, collections.namedtuple("Pair", "mean count")(np.ones(1), 3))],
        "numbers": [0, -1, 2**53, 2**53 + 1, -(2**127), 1.0, -0.0, 1e300, math.inf, math.nan, 1 - 2j, np.float16(0.5)],
        "others": [None, True, "text", "\udc80", b"\x00\x01", {1, 2}, frozenset("a"), Path("a/b")],
        "keys": {2: "two", 1: "one", (1, "a"): None, None: collections.Counter("aab"), "$": argparse.Namespace(lr=0.1)},
    }
    cases.valid("tree.tsckpt", "Every tagged node; tied tensors; metadata", tree, {"loss": -math.inf, "tags": ["a"]})
    indices, values = torch.tensor([[2, 0, 2]]), torch.tensor([[1.0, 2], [3, 4], [0.5, 0.25]])
    encodings = {
        "repeats": torch.sparse_coo_tensor(indices, values, (4, 2), check_invariants=True),
        "coalesced": torch.eye(3, dtype=torch.int32).to_sparse(),
        "key": jax.random.wrap_key_data(np.array([[1, 2], [3, 4]], "u4"), impl="threefry2x32"),
    }
    cases.valid("encodings.tsckpt", "Sparse tensors and random keys", encodings)
    lossy = {"8": _weights((5, 30), "8"), "4": _weights((3, 7), "4", "bfloat16"), "2": _weights((9,), "2", "float64")}
    lossy["clamped"] = np.array([65504, -30000, 1], "f2")
    rules = [tc.Rule("8", bits=8), tc.Rule("4", bits=4, group_size="channel"), tc.Rule("*", bits=2, group_size=4)]
    cases.valid("quantized.tsckpt", "Each width of code; short last groups; a clamped value", lossy, rules=rules)
    cases.listing["valid"][-1]["optional"] = "quantized"
    with forged_manifest(_add_unknown_fields):
        cases.valid("unknown-fields.tsckpt", "Fields that a reader must ignore", {"x": np.arange(3)})


def _write_storage(cases: Cases) -> None:
    state = {"rows": _weights((37, 20), "rows"), "group": {"tiles": noise("u2", (25, 30), "tiles", 3)}}
    rules = [tc.Rule("*tiles", chunks=(16, 16))]
    for codec in ("auto", "lz4", "zstd", "gzip", "none"):
        for suffix in CONTAINERS:
            about = f"The codec {codec}, with padded edges; a grid of rows and one of tiles"
            cases.valid(f"codec-{codec}{suffix}", about, state, codec=codec, chunk_size=1200, rules=rules)
    frames = {
        "copied": noise("u4", (200,), "copied"),
        "too short to split": np.zeros(100, "f4"),
        "blocks and a short last one": (np.arange(131_075) // 5000).astype("u2"),
        "sixteen planes": noise("c16", (130,), "wide", 2),
    }
    for codec in ("auto", "lz4"):
        cases.valid(f"frames-{codec}.tsckpt", "Each form of Blosc frame", frames, codec=codec)
    cases.valid(
        "pages.tsckpt", "Two pages in the chunk table", [noise("u1", (300,), "pages")], codec="none", chunk_size=1
    )
    with mock.patch.object(layout, "_SHARD_CHUNKS", 4):
        cases.valid("shards.zarr", "Several shards, some part empty", state, rules=[tc.Rule("*", chunks=(15, 4))])
    with mock.patch.object(zip_records, "ZIP64_SIZE", 2000):
        cases.valid("zip64.tsckpt", "zip64 records", state, codec="none", chunk_size=1200)

    unzipped = cases.valid("unzipped", "A single file, unpacked: one object per chunk", state, chunk_size=1200)
    archive = unzipped.rename(unzipped.with_suffix(".zip"))
    shutil.unpack_archive(archive, unzipped)
    archive.unlink()
    rezipped = cases.valid(
        "rezipped.zip", "A directory zipped by another tool", state, container="directory", chunk_size=1200
    )
    cases.listing["valid"][-1]["optional"] = "no locator"
    folder = rezipped.rename(rezipped.with_suffix(""))
    with zipfile.ZipFile(rezipped, "w") as output:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            output.writestr(zipfile.ZipInfo(file.relative_to(folder).as_posix()), file.read_bytes())
    shutil.rmtree(folder)


def moved(array: Any, stride: int, seed: str) -> Any:
    """A copy with one low bit flipped in each `stride`-th element, and the sign of one."""
    data = array.copy().reshape(-1).view("u1").reshape(-1, array.itemsize)
    data[::stride, 0] ^= noise("u1", data[::stride, 0].shape, seed, 2)
    if array.dtype != bool:
        data[3, -1] ^= 0x80
    return data.view(array.dtype).reshape(array.shape)


def _write_deltas(cases: Cases) -> None:
    # Few exponents, so that the groups are worth coding in so small a file.
    old = {
        name: array.view("u1") & (1 if name == "bool" else 0x41)
        for name, array in _every_type(1024, "d", False).items()
    }
    old = {name: data.view(DTYPES[name].numpy) for name, data in old.items()}
    base = cases.valid("base-types.tsckpt", "A base", old, codec="none")
    new = {name: moved(array, 9, name) for name, array in old.items()}
    cases.valid("delta-types.tsckpt", "Residuals of every type", new, base=base, codec="none")

    old = {
        "same": _weights((30, 20), "same"),
        "dense": _weights((40, 30), "dense", "bfloat16"),
        "sparse": np.full(6000, 1.5, "f2") + noise("u1", (6000,), "sparse", 128) / np.float16(512),
        "rows": _weights((31, 65), "rows"),
        "upcast": _weights((900,), "upcast", "bfloat16").astype("f4"),
        "grown": _weights((25, 20), "grown"),
        "mixed": _weights((900,), "mixed"),
        "removed": np.ones(2),
    }
    new = {f"model/{name}": array.copy() for name, array in old.items() if name != "removed"}
    new["model/dense"] = moved(old["dense"], 1, "dense")
    new["model/sparse"] = moved(old["sparse"], 700, "sparse")
    new["model/rows"][10:20] *= np.float32(1.001)
    new["model/rows"][-1, -1] = 0
    new["model/upcast"] = moved(old["upcast"].astype(DTYPES["bfloat16"].numpy), 1, "upcast").astype("f4")
    new["model/grown"] = np.concatenate([old["grown"], _weights((3, 20), "more")])
    new["model/mixed"][:300] = 0
    new["model/mixed"][300:600] = moved(old["mixed"][300:600], 2, "mixed")
    new["added"] = np.arange(3)
    rules = [tc.Rule("*mixed", chunks=[300]), tc.Rule("*grown", chunks=[10, 20])]
    base = cases.valid("base.tsckpt", "A base", old, rules=rules)
    about = "Same, residual and whole chunks; a cell mask, a shift, deep bitmaps; grown, renamed and added tensors"
    for suffix in CONTAINERS:
        delta = cases.valid(f"delta{suffix}", about, new, base=base)
    newer = {name: moved(array, 5, "newer") if array.size > 3 else array.copy() for name, array in new.items()}
    cases.valid(
        "chain.tsckpt", "A delta on a delta, with other grids", newer, base=delta.with_suffix(".zarr"), chunk_size=1500
    )

    foreign = cases.folder / "valid/foreign-base.safetensors"
    safetensors.numpy.save_file({"dense": old["dense"]}, foreign)
    cases.valid("delta-foreign.tsckpt", "A base with no id", {"dense": new["model/dense"]}, base=foreign)
    cases.listing["valid"][-1]["optional"] = "safetensors"


def _write_unusual_blobs(cases: Cases) -> None:
    sparse = torch.tensor(_weights((10, 40), "coo")).to_sparse()
    old = {"coo": sparse, "packed": noise(DTYPES["int4"].numpy, (1201,), "packed", 16), "scalar": np.array(0.5)}
    old["tiles"] = _weights((30, 50), "tiles")
    new = {"coo": sparse * 1.001, "packed": old["packed"].copy(), "scalar": np.array(0.5)}
    new["tiles"] = np.concatenate([old["tiles"][:16] * np.float32(1.001), np.zeros((14, 50), "f4")])
    base = cases.valid("base-encodings.tsckpt", "A base", old)
    for codec in ("zstd", "gzip", "lz4", "none"):
        about = f"Blobs of encoded tensors, of no axes, and of tiles; whole chunks with the codec {codec}"
        cases.valid(f"delta-{codec}.tsckpt", about, new, base=base, codec=codec, rules=[tc.Rule("*", chunks=(16, 16))])
    with mock.patch.object(hdf5_writer, "_BLOB_PIECE_BYTES", 1000):
        cases.valid("delta-pieces.h5", "A blob in several datasets", new, base=base, chunk_size=1000)


def write(cases: Cases) -> None:
    _write_values(cases)
    _write_storage(cases)
    _write_deltas(cases)
    _write_unusual_blobs(cases)
