"""The publisher's one copy of the weights, or of its rank's piece of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial

from ..arrays.array import Array, part
from ..arrays.cast import cast
from ..arrays.source import Source
from ..arrays.staging import fetch_small_ones_together
from ..arrays.tensor_data import TensorData
from ..delta.encoding import CodedChunk, OvertakenBase, advance_chunk
from ..errors import UnsupportedError
from ..format.dtypes import cast_target
from ..format.encodings import CAST_FROM, Kind, Quantized, SparseCoo
from ..format.table import WHOLE
from ..lossy.rules import ChosenRules, Rule
from ..lossy.source import can_change
from ..parallel import Workers, run_all
from ..reading.fill import Fill, FillPlan
from ..state.live import LiveSource
from ..state.snapshot import Buffers
from ..writing.options import Choice, Chooser, SaveOptions


class Overtaken(Source):
    """The version before, as the base of a save, once the copy has moved on from it."""

    format = "memory"

    def __init__(self, address: str, id: str | None, tensors: Mapping[str, TensorData]) -> None:
        self.address = self.label = address
        self.id, self.names, self._tensors = id, list(tensors), list(tensors.values())
        self.reopen = (Overtaken, (address, id, tensors))

    def tensor(self, index: int) -> TensorData:
        return self._tensors[index]

    @property
    def is_used(self) -> bool:
        arrays = (data.arrays[0] for data in self._tensors)
        return any(chunk.kind != WHOLE for a in arrays if isinstance(a, OvertakenBase) for chunk in a.chunks.values())

    def stored_bytes(self) -> int:
        return 0

    def close(self) -> None:
        pass


def outline_of(names: list[str], tensors: list[TensorData]) -> list[Hashable]:
    """All but the values. A delta needs it to be the same in both versions."""
    firsts: dict[Hashable, int] = {}
    return [
        (
            name,
            data.kind.encoding,
            data.arrays[0].dtype,
            data.arrays[0].shape,
            firsts.setdefault(data.identity or at, at),
        )
        for at, (name, data) in enumerate(zip(names, tensors, strict=True))
    ]


@lru_cache(maxsize=1024)
def _without_cast(rule: Rule | None) -> Rule | None:
    return rule and replace(rule, dtype=None)


def _as_published(name: str, data: TensorData, rule: Rule | None, overflowed: set[str]) -> TensorData:
    if isinstance(data.kind.encoding, SparseCoo | Quantized):
        raise UnsupportedError(f"Cannot publish {name!r}: a follower can update only dense tensors. Make it dense.")
    dtype = cast_target(rule.dtype) if rule else None
    if dtype is None or dtype is data.arrays[0].dtype or not can_change(data):
        return data
    kind = Kind(data.kind.framework, None, (*data.kind.lossy, CAST_FROM + data.dtype.name))
    return TensorData(kind, (cast(data.arrays[0], dtype, partial(overflowed.add, name)),), data.identity)


class PublishedCopy:
    """Use `describe`, perhaps `load`, and then `take` for each version."""

    def __init__(self, options: SaveOptions) -> None:
        self._threads = options.threads
        self._chooser = Chooser(options.codec, options.level, options.chunk_size, lambda codec: codec)
        self._buffers = Buffers()
        self._outline: list[Hashable] | None = None
        self._tensors: list[TensorData] = []
        # By the index of each distinct tensor.
        self._choices: dict[int, Choice] = {}
        # The ids of the version that the copy equals and of this rank's file of it. None while it equals none.
        self.version_id: str | None = None
        self.file_id: str | None = None
        # The tensors of the last state with values too large for their cast.
        self.overflowed: set[str] = set()

    def describe(self, source: LiveSource, rules: Mapping[str, Rule | None]) -> ChosenRules:
        """Get ready for this state, cast as its rules say. Returns the rest of the rules, for the save."""
        self._source, names = source, source.names
        self.overflowed.clear()
        self._new = [
            _as_published(name, source.tensor(at), rules[name], self.overflowed) for at, name in enumerate(names)
        ]
        chosen = {name: _without_cast(rule) for name, rule in rules.items()}
        if (outline := outline_of(names, self._new)) != self._outline:
            self.version_id = self._outline = None
            self._tensors = []  # The old memory is freed first.
            self._tensors = self._buffers.reserve(self._new)
            firsts = {data.identity: index for index, data in reversed(list(enumerate(self._tensors)))}
            self._choices = {
                index: self._chooser.choose(names[index], self._new[index].arrays[0], chosen[names[index]], None)
                for index in sorted(firsts.values())
            }
            for index, choice in self._choices.items():
                self._array(index).grid, self._array(index).keeps_grid = choice.layout.grid, True
            self._outline = outline
        return ChosenRules(chosen)

    def load(self, previous: Source, version_id: str) -> None:
        """Become this rank's file of an earlier version, if the state is still like that."""
        self.version_id = None
        tensors = [previous.tensor(index) for index in range(len(previous.names))]
        if outline_of(previous.names, tensors) == self._outline:
            self._fill(tensors)
            self.version_id, self.file_id = version_id, previous.id

    def take(self, base_id: str | None, base_address: str | None) -> Overtaken | None:
        """Become the state, which then stands for the copy. Returns the base for its delta, if the copy was that."""
        held, self.version_id = self.version_id, None
        source, new, base = vars(self).pop("_source"), vars(self).pop("_new"), None
        if held is None or held != base_id or base_address is None:
            self._fill(new)
        else:
            coded = self._advance(new)
            tensors = {
                source.names[index]: new[index]._replace(arrays=(coded[index],), identity=None) for index in coded
            }
            base = Overtaken(base_address, self.file_id, tensors)
        self._buffers.lend(
            source, [copy._replace(kind=data.kind) for copy, data in zip(self._tensors, new, strict=True)]
        )
        return base

    def _array(self, index: int) -> Array:
        return self._tensors[index].arrays[0]

    def _fill(self, tensors: list[TensorData]) -> None:
        arrays = [(tensors[index].arrays[0], self._array(index)) for index in self._choices]
        plain = Kind("numpy")
        fills = [Fill.of("", TensorData(plain, (new,)), own.values().view(own.dtype.numpy)) for new, own in arrays]
        FillPlan().write(fills, self._threads)

    def _advance(self, tensors: list[TensorData]) -> dict[int, OvertakenBase]:
        coded: dict[int, dict[int, CodedChunk]] = {index: {} for index in self._choices}

        def advance(index: int, array: Array, number: int) -> None:
            layout, level = self._choices[index]
            box = layout.grid.box(number)
            coded[index][number] = advance_chunk(
                part(self._array(index).values(), box), array.values(box), layout, level
            )

        def jobs() -> Iterator[tuple[Callable[[], None], int]]:
            for index, (layout, _) in self._choices.items():
                array = tensors[index].arrays[0].prepared(layout.grid)
                for number in range(layout.grid.count):
                    yield partial(advance, index, array, number), layout.chunk_bytes

        fetch_small_ones_together(tensors[index].arrays[0] for index in self._choices)
        with Workers(self._threads) as workers:
            run_all(workers, jobs())
        return {index: OvertakenBase(self._choices[index].layout, chunks) for index, chunks in coded.items()}
