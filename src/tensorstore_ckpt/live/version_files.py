"""What a process writes of one version: the whole state as one file, or its rank's piece of a sharded checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..arrays.source import Source, tied_names
from ..format.tree_json import encode_metadata
from ..lossy.rules import Rule, RuleList
from ..reading.sharded_source import ShardedSource
from ..sharded.attempt import Attempt
from ..sharded.group import Group
from ..sharded.piece import piece_of, save_piece
from ..sharded.planning import Plan, WritePlan
from ..sharded.rank_state import RankState, RankSummary
from ..state.live import LiveSource
from ..writing.background import save_in_writer
from ..writing.catalog import SaveReport
from ..writing.options import SaveOptions
from ..writing.session import Session


class SingleFile:
    """`source` has the tensors that this process writes, and `rules` the rule of each."""

    def __init__(self, state: Callable[[], Any], rules: RuleList, group: Group, chunk_size: int | None) -> None:
        self.source = LiveSource(state())
        self.rules: dict[str, Rule | None] = {}
        rules.survey(self.source)
        for names, data in tied_names(self.source):
            self.rules |= dict.fromkeys(names, rule := rules.rule_for(names, data))
            if rule:
                rules.mark_effective(rule)
        self.warnings = rules.warnings()

    def own_part(self, version: Source) -> Source | None:
        """What this process wrote of an earlier version."""
        return None if isinstance(version, ShardedSource) else version

    def save(
        self,
        path: str,
        metadata: Mapping[Any, Any],
        options: SaveOptions,
        whole_base: Source | None,
        last_check: Callable[[], None],
    ) -> tuple[SaveReport, str | None]:
        """`options.base` is this process's part of `whole_base`. It also returns the id of its own part."""
        report = save_in_writer(Session(path, metadata, options, last_check), self.source)
        return report, report.id


class Pieces(SingleFile):
    """Every rank makes it together, and calls `save` together."""

    def __init__(self, state: Callable[[], Any], rules: RuleList, group: Group, chunk_size: int | None) -> None:
        self._group, self.warnings, own = group, [], list[RankState]()

        def summary() -> RankSummary:
            own.append(RankState(state()))
            return own[0].summary

        def plan(summaries: Sequence[RankSummary]) -> list[WritePlan]:
            self._plan = Plan(summaries, rules, chunk_size)
            self.warnings = self._plan.warnings
            return self._plan.write_plans("", None)

        def cut() -> None:
            self.source, self.rules = piece_of(own[0], write_plan)

        write_plan = group.exchange(summary, plan)
        group.from_all(cut)

    def own_part(self, version: Source) -> Source | None:
        rank = self._group.rank
        return version.piece(rank) if isinstance(version, ShardedSource) and rank in version.piece_ids else None

    def save(
        self,
        path: str,
        metadata: Mapping[Any, Any],
        options: SaveOptions,
        whole_base: Source | None,
        last_check: Callable[[], None],
    ) -> tuple[SaveReport, str | None]:
        def begin(_: object) -> list[WritePlan]:
            self._attempt = Attempt(
                path, self._plan, bytes(encode_metadata(metadata)), replace(options, base=whole_base)
            )
            return self._attempt.write_plans

        def write() -> SaveReport | None:
            return save_piece(path, self.source, write_plan, options) if self.source.names else None

        def commit(reports: list[SaveReport | None]) -> list[tuple[SaveReport, str | None]]:
            whole = self._attempt.commit(reports, last_check)
            return [(whole, own.id if own else None) for own in reports]

        write_plan = self._group.exchange(lambda: None, begin)
        return self._group.exchange(write, commit, lambda: self._attempt.give_up())
