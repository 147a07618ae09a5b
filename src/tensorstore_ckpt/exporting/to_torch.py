"""`torch.save`, which needs a whole file's tensors in memory."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

from ..errors import CheckpointError
from ..foreign.foreign import library, listed
from ..foreign.shards import TORCH_NAME
from ..foreign.torch_pickle import load_weights
from ..format.tree import Keys, children, is_named_tuple, leaves, location, rebuild
from ..frameworks.registry import framework_named
from ..reading.engine import Request, read_tensors
from ..reading.tensor import Tensor, recipe_for
from ..storage.files import LocalFile
from .job import Entry, Job
from .model_folder import split_into_shards, write_model_folder


def _prepare(job: Job) -> None:
    library("torch", job.path)
    for entry in job.entries:  # Refuses a type that torch lacks.
        recipe_for(entry.name, entry.tensor._data, framework_named("torch"), None)
    job.leave_out_metadata()
    others = [entry.name for entry in job.entries if entry.note().framework != "torch"]
    if 0 < len(others) < len(job.entries):
        job.warn(f"NumPy and JAX arrays become torch tensors: {listed(others)}")


def _read(job: Job, entries: list[Entry]) -> dict[str, Any]:
    torch = framework_named("torch")
    requests = [Request(e.name, recipe_for(e.name, e.tensor._data, torch, None)) for e in entries if e.tied_to is None]
    values = dict(read_tensors(requests, job.workers.threads, None, "Converting"))
    job.progress.advance(sum(entry.nbytes for entry in entries if entry.tied_to is None))
    return {e.name: values[e.name if e.tied_to is None else job.entries[e.tied_to].name] for e in entries}


def _filled(node: Any, keys: Keys, values: dict[str, Any], records: list[str]) -> Any:
    items = children(node)
    if items is None:
        return values[node.name] if isinstance(node, Tensor) else node
    items = [(key, _filled(child, (*keys, key), values, records)) for key, child in items]
    if is_named_tuple(node):  # We know only its name, and a pickle needs its class.
        records.append(location("state", keys))
        return dict(items)
    return rebuild(node, items)


def _save(job: Job, state: Any, output: io.FileIO) -> None:
    torch = library("torch", job.path)
    with io.BufferedWriter(output) as file:  # Given a path, torch would put the temporary name into the archive.
        try:
            torch.save(state, file)
        except pickle.PicklingError as error:
            raise job.refusal(f"one of the plain values ({error})", "Choose another format.") from None
        except RuntimeError as error:  # torch hides a failed write behind its attempt to end the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    if any(not isinstance(leaf, torch.Tensor) for _, leaf in leaves(state)):
        _check_loadable(job, str(output.name))


def _check_loadable(job: Job, path: str) -> None:
    try:
        with contextlib.closing(LocalFile(path, job.path)) as written:
            load_weights(written, mapped=True, trusted=True)
    except CheckpointError as error:
        raise job.refusal("one of the plain values in a form that loads safely", "Choose another format.") from error
    if needed := library("torch", job.path).serialization.get_unsafe_globals_in_checkpoint(path):
        job.warn(f"some plain values need torch.serialization.safe_globals to load: {listed(sorted(needed))}")


def write(job: Job) -> None:
    _prepare(job)
    with job.staged() as staged:
        records: list[str] = []
        state = _filled(job.tree, (), _read(job, job.entries), records)
        if records:
            job.warn(f"each named tuple becomes a dict: {listed(records)}")
        _save(job, state, staged.create_for_library())


def write_folder(job: Job, max_shard_size: int | None) -> None:
    if places := job.not_flat():
        raise job.refusal(f"{listed(places)} in a folder, only a flat state dict", "Pick one with prefix=.")
    files = job.take_model_files()
    _prepare(job)
    shards = split_into_shards(job.entries, max_shard_size, keep_ties=True)
    write_model_folder(
        job, TORCH_NAME, shards, lambda entries, path: _save(job, _read(job, entries), io.FileIO(path, "x")), files
    )
