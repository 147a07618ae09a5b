"""Small torch files whose pickles would take an ordinary unpickler's memory, time or stack."""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path


def archive_of(entries: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


def _text(length: int) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", length) + b"x" * length


_DOUBLED = (pickle.DUP + pickle.TUPLE2) * 60
_VAST = pickle.LONG1 + b"\5" + (1 << 36).to_bytes(5, "little")
_KEEP, _AGAIN = pickle.BINPUT + b"\0", pickle.BINGET + b"\0"
_NUMPY_TEXT = b"cnumpy\ndtype\n(VU0\ntR(K\3V<\nNNNtb"
_PICKLES = {
    "a_tuple_doubled_again_and_again": b"N" + _DOUBLED,
    "a_doubled_tuple_as_a_key": b"}N" + _DOUBLED + b"Ns",
    "a_doubled_tuple_in_a_set": b"(N" + _DOUBLED + pickle.FROZENSET,
    "a_deep_tuple_as_a_key": b"}N" + pickle.TUPLE1 * 200_000 + b"Ns",
    "a_list_that_contains_itself": b"]" + _KEEP + _AGAIN + b"a",
    "a_long_text_many_times": b"(" + _text(100_000) + pickle.DUP * 100_000 + b"l",
    "a_long_name_many_times": _text(100_000) + _KEEP + (_AGAIN * 2 + pickle.STACK_GLOBAL) * 20_000,
    "a_long_key_above_many_objects": b"}" + _text(100_000) + b"(ca\nb\n" + pickle.DUP * 10_000 + b"ls",
    "a_vast_index_into_the_memo": b"N" + pickle.LONG_BINPUT + b"\xff" * 4 + _AGAIN,
    "a_vast_length_of_a_bytearray": pickle.BYTEARRAY8 + struct.pack("<Q", 1 << 36),
    "a_call_for_a_vast_bytearray": b"cbuiltins\nbytearray\n" + _VAST + b"\x85R",
    "a_set_of_a_vast_range": b"cbuiltins\nset\ncbuiltins\nrange\n" + _VAST + b"\x85R\x85R",
    "a_vast_array_of_empty_text": b"cnumpy.core.numeric\n_frombuffer\n(C\0" + _NUMPY_TEXT + _VAST + b"\x85VC\ntR",
}


def _maker(name: str, pickled: bytes) -> Callable[[Path], None]:
    def make(path: Path) -> None:
        path.write_bytes(archive_of({"x/data.pkl": pickled + pickle.STOP}))

    make.__name__ = name
    return make


HOSTILE_PICKLES = [_maker(*item) for item in _PICKLES.items()]
