"""ZIP archives that we did not write."""

from __future__ import annotations

from zipfile import ZipFile

from ..containers.zip_reader import ZipDirectory
from ..containers.zip_records import LOCAL_SIGNATURE
from ..storage.files import File, FileCursor, cut_short

_END_SIGNATURE = b"PK\x05\x06"
_END_BYTES = 22
_LONGEST_COMMENT = 0xFFFF


def check_whole(file: File) -> None:
    """A cut download lacks the record that ends an archive, or a part of that record's comment."""
    length = min(file.size, _END_BYTES + _LONGEST_COMMENT)
    tail = file.read(file.size - length, length).tobytes()
    end = tail.rfind(_END_SIGNATURE)
    if end < 0 or end + _END_BYTES + int.from_bytes(tail[end + 20 : end + _END_BYTES], "little") > length:
        raise cut_short(file.label, "the directory at the end of the archive is missing or damaged") from None


def is_zip(head: bytes) -> bool:
    return head.startswith((LOCAL_SIGNATURE, _END_SIGNATURE))


def zip_names(file: File) -> list[str]:
    check_whole(file)
    ZipDirectory(file)  # It names any damage to the directory.
    return ZipFile(FileCursor(file)).namelist()
