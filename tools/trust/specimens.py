"""Small checkpoints of every make, for the campaigns that damage them."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tensorstore_ckpt as tc
from tensorstore_ckpt.writing import small_tensors

from .states import CODECS, SUFFIXES, save_sharded, state

_CHUNK_BYTES = 2000


class Specimen(NamedTuple):
    case: str
    path: Path
    # The file or directory to damage: the checkpoint itself, or a base of it.
    victim: Path
    state: dict[str, Any]


def flat_state(version: int, small: int = 0) -> dict[str, Any]:
    nested = state(version, 1200, small)
    tensors = nested.pop("model")
    narrow = {"bf16": tensors["frozen"].astype(ml_dtypes.bfloat16), "int4": np.arange(7).astype(ml_dtypes.int4)}
    return tensors | narrow | {"tied": tensors["moved"], "empty": np.ones((0, 2))} | nested


def specimens(folder: Path) -> Iterator[Specimen]:
    new = flat_state(2)
    for container, suffix in SUFFIXES.items():
        for codec in CODECS:
            path = folder / f"{codec}{suffix}"
            tc.save(new, path, codec=codec, chunk_size=_CHUNK_BYTES)
            yield Specimen(container, path, path, new)
        path, many = folder / f"many{suffix}", flat_state(2, small_tensors.LEAST_TENSORS)
        if container != "directory":  # Which is never read in batches.
            tc.save(many, path)
            yield Specimen("small tensors", path, path, many)
        chain = [folder / f"link{version}{suffix}" for version in range(3)]
        for version, path in enumerate(chain):
            tc.save(flat_state(version), path, chunk_size=_CHUNK_BYTES, base=chain[version - 1] if version else None)
        yield Specimen("delta", chain[2], chain[2], new)
        yield from (Specimen("base of a delta", chain[2], base, new) for base in chain[:2])
    foreign, delta = folder / "base.safetensors", folder / "on-foreign.tsckpt"
    tc.convert(tc.dumps({name: flat_state(0)[name] for name in ("moved", "frozen", "bf16")}), foreign)
    tc.save(new, delta, chunk_size=_CHUNK_BYTES, base=foreign)
    yield Specimen("base of a delta", delta, foreign, new)
    old, delta = _sharded(0, folder / "sharded"), _sharded(2, folder / "sharded-delta", base=folder / "sharded")
    yield Specimen("sharded", old, old, flat_state(0))
    yield from (Specimen("sharded", delta, victim, new) for victim in (delta, old))
    yield _published(folder / "published")
    yield from (Specimen("without a locator", path, path, new) for path in _without_locators(folder))


def _sharded(version: int, path: Path, **options: Any) -> Path:
    save_sharded(flat_state(version), path, chunk_size=_CHUNK_BYTES, **options)
    return path


def _published(folder: Path) -> Specimen:
    """A Publisher writes a delta only between states with the same names."""
    states = [{name: value for name, value in flat_state(n).items() if "only in" not in name} for n in range(3)]
    with tc.Publisher(folder, chunk_size=_CHUNK_BYTES) as publisher:
        for each in states:
            publisher.publish(each)
    path = folder / "delta-00000003.tsckpt"
    return Specimen("sparse delta", path, path, states[-1])


def _without_locators(folder: Path) -> Iterator[Path]:
    """These are read through ZIP's directory and through the HDF5 library."""
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(folder / f"rezipped{method}.zip", "w", method) as archive:
            for file in files_of(folder / "auto.zarr"):
                archive.write(file, file.relative_to(folder / "auto.zarr"))
        yield Path(archive.filename)
    for name in ("auto", "link2"):
        data, path = (folder / f"{name}.h5").read_bytes(), folder / f"{name}-repacked.h5"
        path.write_bytes(data[: data.rindex(b"tsckpt1")])
        yield path


def files_of(path: Path) -> list[Path]:
    return [file for file in sorted((path, *path.rglob("*"))) if file.is_file()]
