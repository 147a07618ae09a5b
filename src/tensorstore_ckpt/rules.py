"""Which codec and grid a tensor gets."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .arrays.array import Array
from .codecs.chunk import CODECS
from .errors import UsageError, suggestion
from .format.grid import DEFAULT_CHUNK_BYTES, Grid, clipped_grid, row_grid
from .format.layout import CodecName, Layout
from .format.limits import MAX_CHUNK_BYTES

CODEC_NAMES: tuple[CodecName, ...] = ("auto", "zstd", "lz4", "gzip", "none")
# Up to this size a frame and its description cost more than any codec saves.
_TINY_BYTES = 256


def matches(name: str, pattern: str) -> bool:
    """Whether a name is the pattern itself, or fits it as a shell wildcard whose `*` also crosses "/"."""
    return name == pattern or fnmatchcase(name, pattern)


def pattern_list(patterns: str | Iterable[str], argument: str) -> tuple[str, ...]:
    listed = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise UsageError(f"{argument} must be a pattern such as '*.weight' or a list of them, not {patterns!r}.")
    return listed


def _checked_codec(codec: str) -> CodecName:
    for known in CODEC_NAMES:
        if codec == known:
            return known
    raise UsageError(f"Unknown codec {codec!r}. {suggestion(str(codec), CODEC_NAMES, f'Use one of {CODEC_NAMES}.')}")


def _integer(value: Any) -> int | None:
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


@dataclass(frozen=True)
class Rule:
    """Options for the tensors whose names fit `pattern`. The first rule that matches a tensor wins.

    `chunks` is a chunk shape, with None or -1 for a whole axis. A rule that has it matches only tensors with that many
    axes. `exclude` lists patterns that the rule does not apply to.
    """

    pattern: str
    _: KW_ONLY
    codec: str | None = None
    chunks: Sequence[int | None] | None = None
    exclude: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise UsageError(f"A rule's pattern must be a string such as '*.weight', not {self.pattern!r}.")
        object.__setattr__(self, "exclude", pattern_list(self.exclude, "exclude"))
        if self.codec is not None:
            _checked_codec(self.codec)
        if self.chunks is not None:
            if not isinstance(self.chunks, Sequence) or not all(
                step is None or step == -1 or (_integer(step) or 0) > 0 for step in self.chunks
            ):
                raise UsageError(f"chunks must list a positive integer, None or -1 per axis, not {self.chunks!r}.")
            object.__setattr__(self, "chunks", tuple(None if step == -1 else _integer(step) for step in self.chunks))


class Choice(NamedTuple):
    layout: Layout
    level: int


class Chooser:
    """The options of one save, applied to each of its arrays."""

    def __init__(
        self,
        codec: str,
        level: int | None,
        chunk_size: int | None,
        rules: Iterable[Rule] | Rule,
        stored_codec: Callable[[CodecName], CodecName],
    ) -> None:
        self._stored_codec = stored_codec
        self._codec = _checked_codec(codec)
        levels = CODECS[self._codec].levels
        if level is not None and _integer(level) not in levels:
            allowed = f"from {levels[0]} to {levels[-1]}" if levels else "left out"
            raise UsageError(f"The level of codec {codec!r} must be {allowed}, not {level!r}.")
        self._level = _integer(level)
        if chunk_size is not None and (_integer(chunk_size) or 0) < 1:
            raise UsageError(f"chunk_size must be a positive number of bytes, not {chunk_size!r}.")
        self._chunk_size = _integer(chunk_size)
        self._rules = tuple(rules) if isinstance(rules, Iterable) else (rules,)
        if not all(isinstance(rule, Rule) for rule in self._rules):
            raise UsageError(f"rules must be a list of tensorstore_ckpt.Rule, not {rules!r}.")
        self._unused = dict.fromkeys(self._rules)

    def rule_for(self, names: Sequence[str], axes: int | None) -> Rule | None:
        """For one tensor with these tied names. `axes` is None if its stored arrays do not have its shape."""
        for rule in self._rules:
            if (
                any(matches(name, rule.pattern) for name in names)
                and (rule.chunks is None or len(rule.chunks) == axes)
                and not any(matches(name, pattern) for pattern in rule.exclude for name in names)
            ):
                self._unused.pop(rule, None)
                return rule
        return None

    def choose(self, name: str, array: Array, rule: Rule | None, base: Array | None) -> Choice:
        grid = self._grid(array, rule, base)
        codec = _checked_codec(rule.codec) if rule and rule.codec else self._codec
        level = self._level if codec == self._codec and self._level is not None else CODECS[codec].default_level
        if codec == "none" or array.nbytes <= _TINY_BYTES:
            codec = "none" if grid.contiguous else "bytes"
        codec = self._stored_codec(codec)
        layout = Layout(array.dtype.name, grid.shape, grid.chunks, codec, "flat" if codec == "none" else "chunks")
        if layout.chunk_bytes > MAX_CHUNK_BYTES:
            raise UsageError(
                f"Cannot save {name!r} in chunks of {grid.chunks}: they exceed 1 GiB. Choose smaller ones."
            )
        return Choice(layout, level)

    def _grid(self, array: Array, rule: Rule | None, base: Array | None) -> Grid:
        if rule and rule.chunks is not None:
            steps = zip(rule.chunks, array.shape, strict=True)
            return clipped_grid(array.shape, tuple([step or length for step, length in steps]))
        if self._chunk_size is None and array.keeps_grid:
            return array.grid
        if self._chunk_size is None and base is not None and base.keeps_grid and base.grid.count:
            inherited = clipped_grid(array.shape, base.grid.chunks)
            if inherited.count <= 2 * base.grid.count:  # A tensor that has outgrown its base needs larger chunks.
                return inherited
        return row_grid(
            array.shape, array.dtype.itemsize, min(self._chunk_size or DEFAULT_CHUNK_BYTES, MAX_CHUNK_BYTES)
        )

    def complaints(self) -> list[str]:
        return [f"{rule} applies to no tensor. Check its pattern." for rule in self._unused]
