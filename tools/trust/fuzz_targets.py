"""Our parsers as functions of bytes. Each may refuse its input in the way that it documents, and in no other."""

from __future__ import annotations

import contextlib
import io
import json
import re
import shutil
import struct
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorstore_ckpt as tc
from tensorstore_ckpt.containers.locator import LOCATOR_BYTES
from tensorstore_ckpt.errors import MissingFileError
from tensorstore_ckpt.foreign import torch as torch_format
from tensorstore_ckpt.format.index import INDEX_NAME
from tensorstore_ckpt.reading import opener
from tensorstore_ckpt.reading.views import narrowed
from tensorstore_ckpt.storage.files import MemoryFile

from .forging import CONFORMANCE_FILES, Forge, overwrite, sealed, text_of, unsealed
from .fuzz_codecs import encoder, frame, residuals, sparse_residuals
from .fuzz_input import Target, Variant
from .hostile_pickles import archive_of
from .mutation import mutate_json, mutate_pickle
from .states import bits, load_in_batches
from .tally import Fault, require

_FILES = ("tiny", "shapes", "encodings", "codec-auto", "delta", "quantized")
_MOST_DENSE_BYTES = 1 << 24


def cut_off_the_network() -> None:
    """For good, in this process. A fuzzed hint may be any address, so none is followed."""

    def no_hint(*arguments: object) -> None:
        raise MissingFileError("The fuzzer follows no hint.")

    def no_socket(event: str, arguments: object) -> None:
        require(not event.startswith("socket."), f"a fuzzed file led to {event}")

    require(hasattr(opener, "follow_hint"), "hints are now followed elsewhere, so the fuzzer could reach the network")
    opener.follow_hint = no_hint
    sys.modules["obstore"] = None  # The hook cannot see its sockets.
    sys.addaudithook(no_socket)


def _file(name: str) -> bytes:
    return (CONFORMANCE_FILES / f"{name}.tsckpt").read_bytes()


def read_everything(file: Any, base: Any = None, wanted: Any = None) -> bool:
    """Whether it loads. If it does, and `wanted` is given, it must have those values."""
    verified = False
    with contextlib.suppress(tc.CheckpointError):
        verified = tc.verify(file, base=base, threads=1).ok
    try:
        with tc.open(file, base=base) as checkpoint:
            _ = checkpoint.metadata, checkpoint.tree
            for tensor in checkpoint.values():
                _ = tensor.stored_bytes, tensor.chunks, repr(tensor)
                if tensor.size:
                    tensor[(-1,) * tensor.ndim]
            # A sparse tensor or a delta may be valid at any size.
            if sum(tensor.size for tensor in checkpoint.values()) > _MOST_DENSE_BYTES:
                return False
            found = _load_both_ways(checkpoint)
            require(wanted is None or bits(found) == wanted, "it loads with wrong values")
            tc.convert(checkpoint, copy := io.BytesIO(), codec="none", threads=1)
    except tc.CheckpointError as error:
        require(not (verified and isinstance(error, tc.CorruptError)), f"verify finds nothing, but: {error}")
        return False
    tc.loads(copy.getvalue(), "numpy", threads=1)  # What was saved must open.
    return True


def _load_both_ways(checkpoint: tc.Checkpoint) -> Any:
    """The loop for small tensors must take what the usual path takes, and nothing else."""
    try:
        in_batches = load_in_batches(checkpoint, framework="numpy", threads=1)
    except tc.CheckpointError:
        tc.load(checkpoint, "numpy", threads=1)
        raise Fault("it loads, but not in batches") from None
    try:
        found = tc.load(checkpoint, "numpy", threads=1)
    except tc.CheckpointError as error:
        raise Fault(f"it loads only in batches: {error}") from None
    require(_tensors(found) == _tensors(in_batches), "it has other values in batches")
    return found


def _tensors(value: Any) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [bits(value)] if isinstance(value, np.ndarray) else [leaf for child in children for leaf in _tensors(child)]


def _forged(name: str, forging: Callable[[Forge], tuple[bytes, Callable[[bytes], bytes]]]) -> Variant:
    seed, make = forging(Forge(_file(name)))
    base = _file("base") if name == "delta" else None
    return Variant(seed, lambda data: read_everything(make(data), base))


def locator(folder: Path) -> Target:
    """The end of the file as it is given, and the locator's numbers under a valid checksum. Values stay right."""
    forge = Forge(_file("codec-auto"))
    file, wanted = forge.file, bits(tc.loads(forge.file))
    directory = file.index(b"PK\x01\x02")
    numbers = struct.pack("<3Q", *(int(word, 16) for word in file[-LOCATOR_BYTES:].split()[2:5]))

    def with_end(start: int, end: bytes) -> bool:
        return read_everything(file[:start] + end, wanted=wanted)

    def with_numbers(data: bytes) -> bool:
        return read_everything(forge.with_locator(struct.unpack_from("<3Q", data + bytes(24))), wanted=wanted)

    variants = [Variant(file[start:], partial(with_end, start)) for start in (-LOCATOR_BYTES, directory)]
    return Target([*variants, Variant(file[directory:-1] + b"?", variants[1].parse), Variant(numbers, with_numbers)])


def manifest(folder: Path) -> Target:
    return Target([_forged(name, lambda forge: (forge.manifest, forge.with_manifest)) for name in _FILES], mutate_json)


def tree(folder: Path) -> Target:
    forge = Forge(_file("tiny"))

    def with_tree(field: bytes, text: bytes) -> bool:
        return read_everything(forge.with_manifest(forge.manifest[:-1] + b',"%b":%b}' % (field, text)))

    rich = Forge(_file("tree")).document()
    branches = [json.loads(re.sub(rb'{"\$tensor":\d+}', b"0", text_of(branch))) for branch in rich["tree"].values()]
    seeds = [{"$tuple": [{"$tensor": 0}, branch]} for branch in branches]
    variants = [Variant(text_of(seed), partial(with_tree, b"tree")) for seed in seeds]
    return Target([*variants, Variant(text_of(rich["metadata"]), partial(with_tree, b"metadata"))], mutate_json)


def table(folder: Path) -> Target:
    return Target([_forged(name, lambda forge: (forge.table, forge.with_table)) for name in _FILES])


def index(folder: Path) -> Target:
    """Of a sharded checkpoint and of a delta of it. Their pieces stay as they are."""

    def with_index(path: Path, base: Path | None, text: bytes) -> bool:
        overwrite(path / INDEX_NAME, sealed(text))
        return read_everything(path, base)

    variants = []
    for name, base in (("sharded", None), ("sharded-delta", CONFORMANCE_FILES / "sharded")):
        path = shutil.copytree(CONFORMANCE_FILES / name, folder / name, dirs_exist_ok=True)
        variants.append(Variant(unsealed((path / INDEX_NAME).read_bytes()), partial(with_index, path, base)))
    return Target(variants, mutate_json)


def torch_file(folder: Path) -> Target:
    """Whole files in each layout, and the pickle of an archive whose other entries stay as they are."""
    (folder := folder / "torch").mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-m", f"{__package__}.torch_specimens", folder], check=True)

    def with_pickle(entries: dict[str, bytes], name: str, data: bytes) -> bool:
        return _read_torch(archive_of(entries | {name: data}))

    variants = [Variant(path.read_bytes(), _read_torch) for path in sorted(folder.glob("[0o]*"))]
    variants += [Variant((folder / "2.stream").read_bytes(), _read_torch)]
    for path in sorted(folder.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        name = f"{path.stem}/data.pkl"
        variants.append(Variant(entries[name], partial(with_pickle, entries, name)))
    return Target(variants, mutate_pickle)


def _read_torch(file: bytes) -> bool:
    with warnings.catch_warnings(action="ignore", category=tc.CheckpointWarning):
        try:
            source = narrowed(torch_format.read(MemoryFile(file), None), None, skip_unknown=True)
        except tc.CheckpointError as error:
            require(not isinstance(error, MemoryError), "it ran out of memory")
            return False
        return read_everything(tc.Checkpoint(source, "numpy", owner=False))


TARGETS = {
    target.__name__: target
    for target in (locator, manifest, tree, table, index, frame, encoder, residuals, sparse_residuals, torch_file)
}
