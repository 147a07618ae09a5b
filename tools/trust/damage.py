"""Flipped bits and cuts: the right values or a CheckpointError, and `verify` and a rescue that agree with the reads."""

from __future__ import annotations

import io
import random
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tensorstore_ckpt as tc

from .children import Child
from .forging import overwrite
from .specimens import Specimen, files_of, specimens
from .states import bits, load_in_batches
from .tally import Effort, Fault, Tally, require

_TRIALS, _QUICK_TRIALS = 10_000, 300
_SHARE_OF_CUTS = 0.2
_TRIALS_PER_CHILD = 100
_MEMORY = 1 << 30


class Harm(NamedTuple):
    file: Path
    offset: int
    # None cuts the file at the offset.
    bit: int | None

    def done_to(self, data: bytes) -> bytes:
        rest = b"" if self.bit is None else bytes([data[self.offset] ^ 1 << self.bit]) + data[self.offset + 1 :]
        return data[: self.offset] + rest


def run(folder: Path, effort: Effort) -> Tally:
    tally, chooser, cases = Tally(), random.Random(effort.seed), list(specimens(folder))
    each = -(-(_QUICK_TRIALS if effort.quick else _TRIALS) // len(cases))
    for specimen in cases:
        files = files_of(specimen.victim)
        harms = [
            Harm(file, chooser.randrange(file.stat().st_size), None if cut else chooser.randrange(8))
            for file in chooser.choices(files, [file.stat().st_size for file in files], k=each)
            for cut in [chooser.random() < _SHARE_OF_CUTS]
        ]
        tally.add(suffer(specimen, harms))
    return tally


def suffer(specimen: Specimen, harms: list[Harm]) -> Tally:
    """Each harm by itself, in a child. If the child dies, its harms are tried again in halves."""
    tally, originals = Tally(), {harm.file: harm.file.read_bytes() for harm in harms}

    def restore() -> None:
        for file, data in originals.items():
            overwrite(file, data)

    pending = [harms[first : first + _TRIALS_PER_CHILD] for first in range(0, len(harms), _TRIALS_PER_CHILD)]
    while pending:
        batch = pending.pop()
        with tally.trial(specimen.case, batch[0]):
            try:
                tally.add(Child(partial(_try_each, specimen, batch, originals), 20, _MEMORY).result())
            except Fault:
                restore()
                if len(batch) == 1:
                    raise
                pending += [batch[::2], batch[1::2]]
    return tally


def _try_each(specimen: Specimen, harms: list[Harm], originals: dict[Path, bytes]) -> Tally:
    tally = Tally()
    for harm in harms:
        overwrite(harm.file, harm.done_to(originals[harm.file]))
        with tally.trial(specimen.case, f"{specimen.path.name} after {harm}"):
            tally.count(specimen.case, "cuts" if harm.bit is None else "flips")
            tally.count(specimen.case, judge(specimen))
        overwrite(harm.file, originals[harm.file])
    return tally


def judge(specimen: Specimen) -> str:
    path, wanted = specimen.path, specimen.state
    try:
        named = [problem.tensor for problem in tc.verify(path).problems]
    except tc.CheckpointError:
        named = [None]
    try:
        checkpoint = tc.open(path)
    except tc.CheckpointError:
        require(named, "it does not open, but verify finds nothing")
        return "does not open"
    with checkpoint:
        tensors = {name: value for name, value in wanted.items() if isinstance(value, np.ndarray)}
        require(list(checkpoint) == list(tensors), f"it opens with the tensors {list(checkpoint)}")
        lost = {name for name, values in tensors.items() if not _reads(checkpoint, name, values)}
    require(set(named) - {None} == lost, f"{sorted(lost)} do not read, but verify names {named}")
    for load in (tc.load, load_in_batches, _load_in_stretches):
        try:
            require(bits(load(path)) == bits(wanted) and not lost, f"{load.__name__} returns wrong values")
        except tc.CheckpointError:
            require(lost, f"each tensor reads, but {load.__name__} fails")
    if not lost:
        return "right, and reported" if named else "right"
    with warnings.catch_warnings(record=True, action="always") as caught:
        tc.convert(path, rescued := io.BytesIO(), skip_damaged=True)
    require(all(repr(name) in str(caught[0].message) for name in lost), "the rescue does not name what it left out")
    whole = {name: value for name, value in wanted.items() if name not in lost}
    require(bits(tc.loads(rescued.getvalue())) == bits(whole), "the rescue has other tensors than the whole ones")
    return "named and rescued"


def _load_in_stretches(path: Path) -> Any:
    """As a large checkpoint is read. A specimen is so small that each of its jobs would have one chunk."""
    with mock.patch("tensorstore_ckpt.reading.engine.stretch_length", return_value=4):
        return tc.load(path)


def _reads(checkpoint: tc.Checkpoint, name: str, values: np.ndarray) -> bool:
    try:
        require(bits(checkpoint[name][...]) == bits(values), f"{name!r} has wrong values")
    except tc.CheckpointError:
        return False
    return True
