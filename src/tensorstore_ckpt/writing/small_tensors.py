"""Writes a long run of small tensors a batch at a time. The pipeline spends ten times as long on handing each along."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arrays.array import MemoryArray
from ..arrays.source import Source
from ..codecs.chunk import encode_chunk
from ..containers.base import ContainerWriter, SmallArrays
from ..errors import storage_errors
from ..format.checksums import crc32c, digest
from ..format.dtypes import DTYPES, NDArray
from ..format.encodings import Kind
from ..progress import Progress
from .catalog import Catalog
from .options import Choice, Chooser

# A run must wait for the chunks in flight, which a shorter one does not make up for.
LEAST_TENSORS = 64
_BATCH_TENSORS = 1024
_NUMPY = Kind("numpy")


class SmallRun(NamedTuple):
    """Consecutive tensors of a source. An object for each would keep the garbage collector busy."""

    source: Source
    start: int
    choices: list[Choice]

    @property
    def nbytes(self) -> int:
        return sum([choice.layout.nbytes for choice in self.choices])


class SmallChoices:
    """Finds the tensors that a run can take, and chooses once for each type and shape."""

    def __init__(self, source: Source, chooser: Chooser) -> None:
        self._source = source
        self._chooser = chooser
        self._choices: dict[object, Choice | None] = {}

    def choose(self, index: int) -> Choice | None:
        if (values := self._source.ordinary_array(index)) is not None:
            key: object = (values.dtype, values.shape)
        else:
            kind, (array, *_), _ = self._source.tensor(index)
            if kind.encoding is not None or type(array) is not MemoryArray or array.keeps_grid:
                return None
            key = (array.dtype, array.grid.shape)
        if key not in self._choices:
            chosen = self._chooser.choose(self._source.names[index], self._source.tensor(index).arrays[0], None, None)
            self._choices[key] = chosen if chosen.layout.is_small else None
        return self._choices[key]


def _encode(values: NDArray, choice: Choice) -> bytes:
    layout, level = choice
    return bytes(encode_chunk(layout.codec, level, values.view(DTYPES[layout.dtype].carrier), layout.chunks))


def write_run(run: SmallRun, container: ContainerWriter, catalog: Catalog, progress: Progress) -> None:
    for first in range(0, len(run.choices), _BATCH_TENSORS):
        choices = run.choices[first : first + _BATCH_TENSORS]
        start, stop = run.start + first, run.start + first + len(choices)
        ordinary = list(map(run.source.ordinary_array, range(start, stop)))
        described = [run.source.tensor(index) if found is None else None for index, found in enumerate(ordinary, start)]
        kinds = [data.kind if data else _NUMPY for data in described]
        arrays: list[Any] = [d.arrays[0].values() if d else found for d, found in zip(described, ordinary, strict=True)]
        raw = [values.tobytes() for values in arrays]
        layouts = [choice.layout for choice in choices]
        stored = [
            data if choice.layout.codec == "none" else _encode(values, choice)
            for data, values, choice in zip(raw, arrays, choices, strict=True)
        ]
        paths = catalog.add_tensors(run.source.names[start:stop], kinds)
        written = SmallArrays(paths, layouts, stored, list(map(crc32c, stored)))
        with storage_errors(f"write {container.label!r}"):
            starts = container.write_small(written)
        catalog.add_small(written, list(map(digest, raw)), starts)
        progress.advance(sum(map(len, raw)))
