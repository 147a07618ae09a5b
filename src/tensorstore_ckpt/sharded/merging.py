"""The states of all ranks as one tree. Mappings are joined by key, as the stages of a pipeline need."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ..errors import UsageError
from ..format.checksums import digest
from ..format.tree import Keys, TensorRef, children, leaves, location, rebuild, replace_refs
from ..format.tree_json import TreeEncoder, decode_tree
from .rank_state import Described, Outline, RankSummary

_DIGEST_BYTES = len(digest(b""))


class OutlineGroup(NamedTuple):
    """The ranks that have one outline."""

    outline: Outline
    ranks: list[int]


class Leaf:
    """A tensor of the joined tree."""

    __slots__ = ("described", "fingerprint", "holders", "keys")

    def __init__(self, keys: Keys, described: Described, group: int, index: int, fingerprint: bytes | None) -> None:
        self.keys, self.described, self.fingerprint = keys, described, fingerprint
        # For each group that has it, its index in that group's outline.
        self.holders = {group: index}


class Merger:
    def __init__(self, summaries: Sequence[RankSummary]) -> None:
        groups: dict[Outline, list[int]] = {}
        for rank, summary in enumerate(summaries):
            groups.setdefault(summary.outline, []).append(rank)
        self.groups = [OutlineGroup(*group) for group in groups.items()]
        # The places of plain values and plain tensors on which the ranks disagree. The lowest rank's is kept.
        self.differing: dict[Keys, None] = {}
        self.tree = self._tree_of(0, summaries)
        for number in range(1, len(self.groups)):
            self.tree = self._merge(self.tree, self._tree_of(number, summaries), (), self.groups[number].ranks[0])
        if any(summary.mesh_positions for summary in summaries):
            for leaf in tensors_in(self.tree):
                self._check_meshes(leaf, summaries)

    def _check_meshes(self, leaf: Leaf, summaries: Sequence[RankSummary]) -> None:
        """One key on several meshes is a replica under data parallelism, but two tensors in a pipeline."""
        firsts: dict[Hashable, tuple[int, bytes]] = {}
        for group, index in leaf.holders.items():
            for rank in self.groups[group].ranks:
                if index in summaries[rank].mesh_positions:
                    mesh_position, fingerprint = summaries[rank].mesh_positions[index]
                    first, expected = firsts.setdefault(mesh_position, (rank, fingerprint))
                    if fingerprint != expected:
                        raise UsageError(
                            f"{location('state', leaf.keys)} has other values on the mesh of rank {rank} than on that "
                            f"of rank {first}, and only one could be saved. Give each mesh keys of its own, as in "
                            "{stage: state}. For an optimizer, get_state_dict does so."
                        )

    def _tree_of(self, number: int, summaries: Sequence[RankSummary]) -> Any:
        outline, ranks = self.groups[number]
        described = [outline.descriptions[entry] for entry in outline.description]
        plain = [index for index, entry in enumerate(described) if not entry.distributed]
        spans = {index: slice(n * _DIGEST_BYTES, (n + 1) * _DIGEST_BYTES) for n, index in enumerate(plain)}
        first = summaries[ranks[0]].fingerprints
        others = {summaries[rank].fingerprints for rank in ranks} - {first}

        def leaf(keys: Keys, ref: TensorRef) -> Leaf:
            span = spans.get(ref.index)
            if span and any(other[span] != first[span] for other in others):
                self.differing[keys] = None
            return Leaf(keys, described[ref.index], number, ref.index, span and first[span])

        return replace_refs(decode_tree(msgspec.Raw(outline.tree), len(described), f"rank {ranks[0]}"), leaf)

    def _merge(self, kept: Any, other: Any, keys: Keys, rank: int) -> Any:
        if isinstance(kept, Leaf) and isinstance(other, Leaf) and kept.described == other.described:
            kept.holders |= other.holders
            if kept.fingerprint != other.fingerprint:
                self.differing[keys] = None
            return kept
        if isinstance(kept, Mapping) and isinstance(other, Mapping):
            joined: Any = kept
            for key, child in other.items():
                joined[key] = self._merge(kept[key], child, (*keys, key), rank) if key in kept else child
            # The versions of the modules of a torch state_dict.
            if isinstance(kept, OrderedDict) and hasattr(other, "_metadata"):
                joined._metadata = {**other._metadata, **getattr(kept, "_metadata", {})}
            return kept
        ours, theirs = children(kept), children(other)
        if ours is not None and theirs is not None and list(dict(ours)) == list(dict(theirs)):
            pairs = zip(ours, theirs, strict=True)
            return rebuild(kept, [(key, self._merge(a, b, (*keys, key), rank)) for (key, a), (_, b) in pairs])
        if tensors_in(kept) or tensors_in(other):
            raise UsageError(
                f"{location('state', keys)} is {_what(other)} on rank {rank}, but {_what(kept)} on a lower one. "
                "Give what differs between ranks a key for each, as in {rank: value}, or make it a DTensor."
            )
        # The encoded form tells 1 from 1.0 and True, and takes a NaN for itself.
        if repr(TreeEncoder("state").encode(kept)) != repr(TreeEncoder("state").encode(other)):
            self.differing[keys] = None
        return kept

    def warnings(self) -> list[str]:
        if not self.differing:
            return []
        where = [location("state", keys) for keys in self.differing]
        more = f" and {len(where) - 3:,} more" if len(where) > 3 else ""
        return [
            f"The ranks have different values at {', '.join(where[:3])}{more}. Only the lowest rank's are saved. "
            "To keep them all, give each rank a key of its own, as in {'rng': {rank: state}}."
        ]


def tensors_in(tree: Any) -> list[Leaf]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Leaf)]


def _what(value: Any) -> str:
    if isinstance(value, Leaf):
        described = value.described
        kind = "distributed" if described.distributed else described.kind.framework
        return f"a {kind} tensor of {described.arrays[-1][0]} {described.arrays[-1][1]}"
    items = children(value)
    return f"a {type(value).__name__}" + ("" if items is None else f" of {len(items)}")
