"""Saving and loading that every rank of a group calls together."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ..arrays.source import Source
from ..errors import ReplacedError
from ..format.tree_json import encode_metadata
from ..lossy.rules import RuleList
from ..reading.checkpoint import Checkpoint, opened
from ..reading.fill_tree import TreeFill
from ..reading.load import load
from ..reading.views import narrowed
from ..writing.catalog import SaveReport
from ..writing.options import SaveOptions
from .attempt import Attempt
from .group import Group
from .options import checked_folder, checked_options
from .piece import write_piece
from .planning import Plan, WritePlan
from .rank_state import RankState, RankSummary

# A rank's claims, and what loads its state given those of all ranks.
_Read: TypeAlias = tuple[Set[bytes], Callable[[Set[bytes]], Any]]


class SaveSteps:
    """The four steps of a save. The second and the last are the coordinator's."""

    def __init__(self, state: Any, path: Any, metadata: Mapping[Any, Any] | None, options: SaveOptions) -> None:
        self._given: list[Any] = [state, path, metadata, options]

    def summary(self) -> RankSummary:
        (state, path, metadata, options), self._given = self._given, []
        self._options = checked_options(options)
        self._folder = checked_folder(path, self._options.storage_options)
        self._metadata = bytes(encode_metadata(metadata))
        self._rank_state = state if isinstance(state, RankState) else RankState(state)
        return self._rank_state.summary

    def plan(self, summaries: Sequence[RankSummary]) -> list[WritePlan]:
        plan = Plan(summaries, RuleList(self._options.rules), self._options.chunk_size)
        self.attempt = Attempt(self._folder, plan, self._metadata, self._options)
        return self.attempt.write_plans

    def write(self, write_plan: WritePlan) -> SaveReport | None:
        rank_state = vars(self).pop("_rank_state")  # A writer that is kept must not keep the tensors alive.
        return write_piece(self._folder, rank_state, write_plan, self._options)

    def commit(self, reports: Sequence[SaveReport | None]) -> tuple[SaveReport, list[str]]:
        return self.attempt.commit(reports), self.attempt.warnings + self.attempt.base_warnings

    def give_up(self) -> None:
        self.attempt.give_up()


def save_sharded(
    state: Any, path: Any, group: Group, metadata: Mapping[Any, Any] | None = None, **options: Any
) -> tuple[SaveReport, list[str]]:
    """Returns the same report and the same warnings on every rank. `state` may be a `RankState`.

    The metadata, the rules and `chunk_size` that count are the coordinator's.
    """
    start, save = time.perf_counter(), SaveSteps(state, path, metadata, SaveOptions(**options))
    write_plan = group.exchange(save.summary, save.plan)
    report, messages = group.exchange(
        lambda: save.write(write_plan), lambda reports: [save.commit(reports)] * group.size, save.give_up
    )
    return dataclasses.replace(report, seconds=time.perf_counter() - start), messages


@contextlib.contextmanager
def open_part(path: Any, prefix: str | None = None, base: Any = None, storage_options: Any = None) -> Iterator[Source]:
    with opened(path, base, storage_options=storage_options) as whole:
        yield narrowed(whole, prefix)


def version_of(source: Source) -> object:
    """A foreign file's version is its time, which differs between copies of it on several machines."""
    return source.id and source.version


class Prepared(NamedTuple):
    """What a rank tells the coordinator once it is ready to load."""

    version: object
    claims: Set[bytes]


def agree_on_load(ranks: Sequence[Prepared]) -> set[bytes]:
    """Returns the claims that some ranks make and others do not."""
    for rank, prepared in enumerate(ranks):
        if prepared.version != ranks[0].version:
            raise ReplacedError(
                f"Ranks 0 and {rank} opened different checkpoints. Nothing was changed. "
                "Give every rank the same path, and save nothing over it meanwhile."
            )
    distinct = {frozenset(prepared.claims) for prepared in ranks}
    return set().union(*distinct) - frozenset.intersection(*distinct)


class ReadWith(NamedTuple):
    """In place of a template, for a caller that must see what was saved before it knows what to read."""

    read: Callable[[Source], Any]


def load_sharded(
    template: Any, path: Any, group: Group, *, strict: bool = True, threads: int | None = None, **open_options: Any
) -> Any:
    """Fill `template` in place from anything that `open` reads, and return it. A misfit on any rank changes none."""

    def prepare(source: Source) -> _Read:
        if isinstance(template, ReadWith):
            return set(), lambda claimed: template.read(source)
        fill = TreeFill(template, source, strict, group.size)
        return fill.claims, partial(fill.run, threads)

    return _read_together(path, group, open_options, prepare)


def load_whole(path: Any, group: Group, *, base: Any = None, storage_options: Any = None, **options: Any) -> Any:
    """`load` on every rank, of one and the same checkpoint."""

    def prepare(source: Source) -> _Read:
        return set(), lambda claimed: load(Checkpoint(source, None, owner=False), **options)

    return _read_together(path, group, {"base": base, "storage_options": storage_options}, prepare)


def _read_together(path: Any, group: Group, open_options: Mapping[str, Any], prepare: Callable[[Source], _Read]) -> Any:
    """No rank reads unless all have prepared, for the same checkpoint."""
    reads: list[Callable[[Set[bytes]], Any]] = []
    states: list[Any] = []
    with contextlib.ExitStack() as stack:

        def check() -> Prepared:
            source = stack.enter_context(open_part(path, **open_options))
            claims, read = prepare(source)
            reads.append(read)
            return Prepared(version_of(source), claims)

        claimed = group.exchange(check, lambda ranks: [agree_on_load(ranks)] * group.size)
        group.from_all(lambda: states.append(reads[0](claimed)))
    return states[0]
