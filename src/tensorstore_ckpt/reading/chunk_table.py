"""The chunk table of an open checkpoint, read a page at a time."""

from __future__ import annotations

from ..containers.base import ContainerReader
from ..errors import damaged
from ..format.checksums import crc32c
from ..format.manifest import TableSummary
from ..format.table import PAGE_BYTES, PAGE_ROWS, ROW, Row


class ChunkTable:
    def __init__(self, container: ContainerReader, summary: TableSummary) -> None:
        self._container = container
        self._summary = summary
        self._pages: dict[int, bytes] = {}

    def row(self, number: int) -> Row:
        page, place = divmod(number, PAGE_ROWS)
        data = self._pages.get(page)
        if data is None:
            rows = min(PAGE_ROWS, self._summary.rows - page * PAGE_ROWS)
            data = bytes(self._container.read_table(page * PAGE_BYTES, rows * ROW.size))
            if crc32c(data) != self._summary.pages[page]:
                raise damaged(self._container.label, f"page {page} of its chunk table fails its checksum")
            self._pages[page] = data
        return Row._make(ROW.unpack_from(data, place * ROW.size))
