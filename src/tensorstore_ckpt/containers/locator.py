"""The last bytes of a single file or an HDF5 file. They say where our objects lie, so that reads skip its own index."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import damaged
from ..format.checksums import Bytes, crc32c
from ..format.manifest import MANIFEST_START, Manifest
from ..format.paths import MANIFEST_KEY, OWN_FOLDER, TABLE_KEY
from ..format.table import PAGE_ROWS, Row
from ..storage.files import File
from .base import ArrayEntry, FileReader, read_manifest_range

OFFSETS_KEY = f"{OWN_FOLDER}/offsets.bin"

_LOCATOR = re.compile(rb"(tsckpt1(?: [0-9a-f]{16}){7}) ([0-9a-f]{8})")
LOCATOR_BYTES = len("tsckpt1") + 7 * 17 + 9


class Locator(NamedTuple):
    table: int
    offsets: int
    offsets_bytes: int
    offsets_crc32c: int
    manifest: int
    manifest_bytes: int

    def encode(self, position: int) -> bytes:
        """The text that ends a file, to be written at `position`."""
        text = b"tsckpt1" + b"".join(b" %016x" % number for number in (*self, position + LOCATOR_BYTES))
        return b"%b %08x" % (text, crc32c(text))


def write_own_objects(add: Callable[[str, Bytes], int], manifest: bytes, table: Bytes, offsets: list[int]) -> Locator:
    """`add` writes an object and returns its position. `offsets` has, for each row, the position of its object."""
    packed = np.array(offsets, "<u8").tobytes()
    return Locator(
        add(TABLE_KEY, table),
        add(OFFSETS_KEY, packed),
        len(packed),
        crc32c(packed),
        add(MANIFEST_KEY, manifest),
        len(manifest),
    )


def find_locator(file: File) -> Locator | None:
    """None if the file has none, or if another tool rewrote the file and kept it."""
    if file.size < LOCATOR_BYTES:
        return None
    match = _LOCATOR.fullmatch(file.read(file.size - LOCATOR_BYTES, LOCATOR_BYTES).tobytes())
    if match is None or crc32c(match[1]) != int(match[2], 16):
        return None
    *numbers, file_bytes = (int(word, 16) for word in match[1].split()[1:])
    locator = Locator(*numbers)
    if file_bytes != file.size or locator.manifest + len(MANIFEST_START) > file.size:
        return None
    return locator if file.read(locator.manifest, len(MANIFEST_START)).tobytes() == MANIFEST_START else None


class LocatedReader(FileReader):
    def __init__(self, name: str, file: File, locator: Locator, by_index: Callable[[File], FileReader]) -> None:
        """`by_index` opens the same file through its own index, as other tools do."""
        super().__init__(file)
        self.name = name
        self._locator = locator
        self._by_index = by_index
        self._offset_pages: dict[int, list[int]] = {}
        self._offsets_confirmed = False

    def read_manifest(self) -> bytes:
        return read_manifest_range(self._file, self._locator.manifest, self._locator.manifest_bytes)

    def read_table(self, offset: int, length: int) -> Bytes:
        return self._file.read(self._locator.table + offset, length)

    def locate(self, array: ArrayEntry, chunk: int, confirm: bool = False) -> tuple[File, int]:
        if confirm:
            self._confirm_offsets()
        page, row = divmod(array.first_row + chunk, PAGE_ROWS)
        if page not in self._offset_pages:
            count = max(0, min(PAGE_ROWS, self._locator.offsets_bytes // 8 - page * PAGE_ROWS))
            start = self._locator.offsets + 8 * page * PAGE_ROWS
            self._offset_pages[page] = self._file.read(start, 8 * count).view("<u8").tolist()
        offsets = self._offset_pages[page]
        if row >= len(offsets) or offsets[row] > self._file.size:
            raise damaged(self.label, f"its table of offsets has no place for {array.path!r}")
        return self._file, offsets[row]

    def _confirm_offsets(self) -> None:
        locator = self._locator
        if not self._offsets_confirmed:
            if crc32c(self._file.read(locator.offsets, locator.offsets_bytes)) != locator.offsets_crc32c:
                raise damaged(self.label, "its table of offsets fails its checksum")
            self._offsets_confirmed = True

    def flaws(self, manifest: Manifest, rows: Sequence[Row]) -> Iterator[str]:
        self._confirm_offsets()
        return self._by_index(self._file).flaws(manifest, rows)
