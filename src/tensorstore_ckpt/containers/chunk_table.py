"""The chunk table of an open checkpoint, read a page at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from ..errors import damaged
from ..format.checksums import crc32c
from ..format.dtypes import NDArray
from ..format.manifest import TableSummary
from ..format.table import PAGE_BYTES, PAGE_ROWS, ROW, ROW_FIELDS, Row
from .base import ContainerReader

# `Row._make`, with no Python in it.
_as_row = cast("Callable[[tuple[Any, ...]], Row]", partial(tuple.__new__, Row))


class ChunkTable:
    def __init__(self, container: ContainerReader, summary: TableSummary) -> None:
        self._container = container
        self._summary = summary
        self._pages: dict[int, bytes] = {}
        if summary.rows > 16 * PAGE_ROWS:  # Each row is a job, so a small file must not promise millions.
            container.check_table(summary.rows * ROW.size)

    def row(self, number: int) -> Row:
        page, position = divmod(number, PAGE_ROWS)
        if page not in self._pages:
            self.load(number, number)
        return _as_row(ROW.unpack_from(self._pages[page], position * ROW.size))

    def span(self, first: int, stop: int) -> list[Row]:
        page, position = divmod(first, PAGE_ROWS)
        data = self._pages.get(page, b"")[position * ROW.size : (position + stop - first) * ROW.size]
        if len(data) < (stop - first) * ROW.size:
            return list(map(self.row, range(first, stop)))
        return list(map(_as_row, ROW.iter_unpack(data)))

    def rows(self, numbers: NDArray) -> NDArray:
        """Many rows, as records."""
        first, last = int(numbers.min()), int(numbers.max())
        self.load(first, last)
        pages = [self._pages[page] for page in range(first // PAGE_ROWS, last // PAGE_ROWS + 1)]
        found: NDArray = np.frombuffer(b"".join(pages), ROW_FIELDS)[numbers - first // PAGE_ROWS * PAGE_ROWS]
        return found

    def load_all(self) -> None:
        if len(self._pages) < len(self._summary.pages):
            self.load(0, self._summary.rows - 1)

    def load(self, first: int, last: int) -> None:
        """Read the pages from one row to another in one go."""
        missing = [page for page in range(first // PAGE_ROWS, last // PAGE_ROWS + 1) if page not in self._pages]
        if not missing:
            return
        start, stop = missing[0] * PAGE_BYTES, min((missing[-1] + 1) * PAGE_BYTES, self._summary.rows * ROW.size)
        table = self._container.read_table(start, stop - start)
        for page in missing:
            data = bytes(table[page * PAGE_BYTES - start :][:PAGE_BYTES])
            if crc32c(data) != self._summary.pages[page]:
                raise damaged(self._container.label, f"page {page} of its chunk table fails its checksum")
            self._pages[page] = data
