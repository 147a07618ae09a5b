"""The options of `save`, and the codec and grid that they give each array."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..arrays.array import Array
from ..codecs.chunk import CODECS, checked_codec
from ..errors import UsageError, check_options
from ..format.grid import DEFAULT_CHUNK_BYTES, Grid, clipped_grid, row_grid
from ..format.layout import CodecName, Layout
from ..format.limits import MAX_CHUNK_BYTES
from ..lossy.rules import Rule, Rules, integer
from ..progress import ProgressArgument
from ..storage.urls import StorageOptions


@dataclass(frozen=True)
class SaveOptions:
    codec: str = "auto"
    level: int | None = None
    chunk_size: int | None = None
    base: Any = None
    rules: Rules = ()
    container: str | None = None
    threads: int | None = None
    progress: ProgressArgument = None
    storage_options: StorageOptions = None

    @classmethod
    def of(cls, given: Mapping[str, Any], caller: str) -> SaveOptions:
        """From the `**options` of a public call."""
        check_options(given, OPTION_NAMES, caller)
        return cls(**given)


OPTION_NAMES = [field.name for field in fields(SaveOptions)]


# Up to this size a frame and its description cost more than any codec saves.
TINY_BYTES = 256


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
        stored_codec: Callable[[CodecName], CodecName],
    ) -> None:
        self._stored_codec = stored_codec
        self._codec = checked_codec(codec)
        levels = CODECS[self._codec].levels
        if level is not None and integer(level) not in levels:
            allowed = f"from {levels[0]} to {levels[-1]}" if levels else "left out"
            raise UsageError(f"The level of codec {codec!r} must be {allowed}, not {level!r}.")
        self._level = integer(level)
        if chunk_size is not None and (integer(chunk_size) or 0) < 1:
            raise UsageError(f"chunk_size must be a positive number of bytes, not {chunk_size!r}.")
        self._chunk_size = integer(chunk_size)
        # Arrays that are alike share one, and with it all that it has worked out.
        self._layouts: dict[Layout, Layout] = {}

    def choose(self, name: str, array: Array, rule: Rule | None, base: Array | None) -> Choice:
        grid = self._grid(array, rule, base)
        codec = checked_codec(rule.codec) if rule and rule.codec else self._codec
        level = self._level if codec == self._codec and self._level is not None else CODECS[codec].default_level
        if codec == "none" or array.nbytes <= TINY_BYTES:
            codec = "none" if grid.contiguous else "bytes"
        codec = self._stored_codec(codec)
        layout = Layout(array.dtype.name, grid.shape, grid.chunks, codec, "flat" if codec == "none" else "chunks")
        layout = self._layouts.setdefault(layout, layout)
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
        if base is not None and base.keeps_grid and base.grid.count:
            inherited, size = clipped_grid(array.shape, base.grid.chunks), self._chunk_size
            as_asked = size is None or size / 2 < base.chunk_bytes <= size
            # A tensor that has outgrown its base needs larger chunks.
            if as_asked and inherited.count <= 2 * base.grid.count:
                return inherited
        return row_grid(
            array.shape, array.dtype.itemsize, min(self._chunk_size or DEFAULT_CHUNK_BYTES, MAX_CHUNK_BYTES)
        )
