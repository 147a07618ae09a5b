"""Helpers that the tests share."""

import contextlib
import json
import os
import shutil
import struct
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import fastcrc
import ml_dtypes
import numpy as np
import pytest

from tensorstore_ckpt.reading.checkpoint import opened

ROOT = Path(__file__).parents[2]
SUFFIXES = {"file": ".tsckpt", "directory": ".zarr", "hdf5": ".h5"}
CODECS = ("auto", "zstd", "lz4", "gzip", "none")
MANIFEST = "__tsckpt__/manifest.json"

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"

STANDARD_TYPES = [
    np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: E501, SIM905
]
NARROW_TYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("bfloat16", "complex32", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"),
        *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
    if hasattr(ml_dtypes, name)
]
SUB_BYTE_BITS = {
    np.dtype(getattr(ml_dtypes, name)): bits
    for name, bits in dict(float4_e2m1fn=4, float6_e2m3fn=6, float6_e3m2fn=6, int4=4, uint4=4, int2=2, uint2=2).items()  # noqa: C408
}
ALL_TYPES = [*STANDARD_TYPES, *NARROW_TYPES, *SUB_BYTE_BITS]


def random_bits(dtype, shape, seed=0, most=None):
    """Any bit patterns, NaNs included. A small `most` makes them compressible."""
    dtype = np.dtype(dtype)
    limit = min(most or 256, 2 if dtype == np.bool_ else 1 << SUB_BYTE_BITS.get(dtype, 8))
    count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(seed).integers(0, limit, count, np.uint8).view(dtype).reshape(shape)


def weights(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 0.02, shape)).astype(dtype)


def assert_same(found, expected):
    """Equal in structure, order, types and bits."""
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif type(expected).__module__ == "torch" and hasattr(expected, "stride"):
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout)
        assert torch_bytes(found) == torch_bytes(expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", found.real, found.imag) == struct.pack("dd", expected.real, expected.imag)
    else:
        assert found == expected


def torch_bytes(tensor):
    if tensor.is_sparse:
        return torch_bytes(tensor._indices()) + torch_bytes(tensor._values())
    torch = sys.modules["torch"]
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes() if len(flat) else b""


def hub_weights(repo):
    """The path of a real model's safetensors file. Away from CI, a machine with no network skips the test."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repo, "model.safetensors")
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repo}: {error}")


def run_python(code, *arguments, status=0, env=None):
    """Run a script in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | (env or {}))
    assert done.returncode == status, done.stderr
    return done.stdout


@contextlib.contextmanager
def unpacked(path):
    """A checkpoint's objects as files to change. A single file is zipped again afterwards."""
    if path.is_dir():
        yield path
        return
    folder = path.with_suffix(".unpacked")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    yield folder
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*"), reverse=True):
            if file.is_file():
                archive.write(file, file.relative_to(folder))
                file.unlink()


def sealed(manifest):
    """A manifest's text, with a valid checksum."""
    body = json.dumps({key: value for key, value in manifest.items() if key != "crc32c"})[1:].encode()
    return b'{"crc32c":"%08x",%b' % (fastcrc.crc32.iscsi(body), body)


@contextlib.contextmanager
def editing_manifest(path):
    with unpacked(path) as folder:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        yield manifest
        (folder / MANIFEST).write_bytes(sealed(manifest))


def flip_bit(file, offset, bit=0):
    with open(file, "r+b") as stream:
        stream.seek(offset)
        (byte,) = stream.read(1)
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def chunk_place(path, name, chunk=0):
    """The file that holds a chunk's stored bytes, their offset there, and their length."""
    with opened(path, require_base=False) as source:
        array = source.named(name).arrays[-1]
        file, start = array._container.locate(array._entry, chunk, array.row(chunk))
        return file.label, start + array.row(chunk).offset, array.row(chunk).length


def damage_chunk(path, name, chunk=0):
    file, offset, length = chunk_place(path, name, chunk)
    flip_bit(file, offset + length // 2)


def every_stock_type():
    """A state with each type that stock tools are shown, and the shapes that they get wrong most easily."""
    state = {f"types/{dtype}": random_bits(dtype, (37, 29), most=3) for dtype in STANDARD_TYPES + NARROW_TYPES}
    state |= {"scalar": np.array(2.5), "empty": np.ones((0, 3)), "columns": weights((30, 50)), "a/b/c": weights(9)}
    return state | {"noise": random_bits("u4", 3000), "a/d/e": weights((5, 2000))}


def as_stored(array):
    return array if array.dtype in STANDARD_TYPES else array.view(f"u{array.itemsize}")


def program(name):
    """The path of a program that `make test` does not install. Away from CI, a machine without it skips the test."""
    found = shutil.which(name)
    if found is None and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")
    return found or name
