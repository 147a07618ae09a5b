"""Where the pickle and the storages lie: in the ZIP archive, the stream before torch 1.6, or the tar of torch 0.1."""

from __future__ import annotations

import itertools
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...containers.zip_reader import ZipDirectory
from ...containers.zip_records import LOCAL_HEADER
from ...errors import CheckpointError, UnsupportedError, damaged, warn
from ...format.limits import MAX_AXES
from ...storage.files import Extent, File, FileCursor, MemoryFile, cut_short
from ...storage.read_ahead import ReadAhead
from ..unreadable import unreadable
from ..zip_files import check_whole, is_zip, zip_names
from .builder import Builder
from .graph import Name, Stream, read_graph, typed
from .names import TorchBuilder
from .storages import Storage, counts, itemsize_of, storage_type, view
from .unknown import RESAVE, UnreadableError

_MAGIC = 0x1950A86A20F9469CFC6C
_STREAM_VERSION = 1001
_TAR_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_TAR_STARTS = (*(f"{name}\0".encode() for name in _TAR_MEMBERS), b"././@PaxHeader\0")
# A pickle is read whole. Real ones shrink to a tenth or so when an archive is zipped again.
_SMALL_PICKLE_BYTES, _MOST_PICKLE_GAINS = 16 << 20, 100
# Protocol 0 has only the `str` of a persistent id.
_ID_AS_TEXT = re.compile(r"\('storage', <class '([\w.]{1,99})'>, '(\w{1,99})', '[^']{1,99}', ([0-9]{1,19})(, None)?\)")


def _is_stream(head: bytes) -> bool:
    return head.startswith(b"L%dL" % _MAGIC) or (head.startswith(b"\x80") and _MAGIC.to_bytes(10, "little") in head)


def _is_tar(file: File, head: bytes) -> bool:
    """The name of the first member may come after a header with its times."""
    if not head.startswith(_TAR_STARTS):
        return False
    start = file.read(0, min(file.size, 3 * tarfile.BLOCKSIZE)).tobytes()
    return any(start.startswith(_TAR_STARTS[:-1], at) for at in (0, 2 * tarfile.BLOCKSIZE))


def _root(names: list[str]) -> str | None:
    return next((name.removesuffix("data.pkl") for name in names if name.partition("/")[2] == "data.pkl"), None)


def detects(file: File, head: bytes) -> bool:
    return _root(zip_names(file)) is not None if is_zip(head) else _is_stream(head) or _is_tar(file, head)


def read_state(file: File) -> Any:
    """The state in a file of `torch.save`. It reads the pickle and none of the storages.

    A torch tensor is a `TensorData`, or a `Composite` of those. What is not read, a key too, is an `Unknown`.
    """
    head = file.head()
    if _is_stream(head):
        builder, graph = _stream(file)
    elif _is_tar(file, head):
        builder, graph = _tar(file)
    elif is_zip(head):
        builder, graph = _Archive(file).opened()
    else:
        raise unreadable(file)
    return builder.state(graph)


def _storage_id(pid: Any) -> tuple[str, str, int, Any]:
    """The key, the type, the number of elements, and for a view of the storage its key, offset and length."""
    if type(pid) is str and (found := _ID_AS_TEXT.fullmatch(pid)):
        pid = ("storage", Name(found[1]), found[2], "cpu", int(found[3]))
    match pid:
        case ("storage", kind, str() | int() as key, _, count, *part) if len(part) <= 1:
            return str(key), storage_type(kind), counts((count,))[0], part[0] if part else None
    raise UnreadableError("a reference to an object outside the pickle")


class _Archive:
    def __init__(self, file: File) -> None:
        check_whole(file)
        directory, listed = ZipDirectory(file), zipfile.ZipFile(FileCursor(file)).infolist()
        if (root := _root([entry.filename for entry in listed])) is None:
            raise unreadable(file)
        self._file, self._root = file, root
        self._entries = {e.filename.removeprefix(root): e for e in listed if e.filename.startswith(root)}
        if "constants.pkl" in self._entries:
            raise UnsupportedError(
                f"{file.label!r} is a TorchScript program, which needs code. If you trust it, "
                "pass torch.jit.load(...).state_dict() to tensorstore_ckpt.save."
            )
        self._entries = {name: e for name, e in self._entries.items() if name.startswith(("data", "byteorder"))}
        # Each entry's own header says where its bytes start, which would cost a server two requests.
        headers = [(e.header_offset, LOCAL_HEADER.size + len(e.filename.encode())) for e in self._entries.values()]
        with ReadAhead(Extent(file, at, at + size) for at, size in sorted(headers) if 0 <= at <= file.size - size):
            self._places = {name: directory.locate(root + name) for name in self._entries}
        order = self._read("byteorder") if "byteorder" in self._entries else b"little"
        if order not in (b"little", b"big"):
            raise damaged(file.label, f"its byte order is {order[:20]!r}")
        self._big_endian = order == b"big"

    def _read(self, name: str) -> bytes:
        entry, (file, offset) = self._entries[name], self._places[name]
        if entry.file_size > max(_SMALL_PICKLE_BYTES, _MOST_PICKLE_GAINS * entry.compress_size):
            raise UnsupportedError(
                f"{file.label!r} has a pickle that would inflate from {entry.compress_size:,} bytes to "
                f"{entry.file_size:,}. If you trust the archive, zip it again with no compression."
            )
        return file.read(offset, entry.file_size).tobytes()

    def opened(self) -> tuple[Builder, Any]:
        data, label = self._read("data.pkl"), self._file.label
        pickled = MemoryFile(data)
        pickled.label = label
        graph = read_graph(Stream(pickled))
        # torch does not check it, and so a file with a wrong one may be in use. Zero means that there is none.
        if self._entries["data.pkl"].CRC not in (0, zlib.crc32(data)):
            warn([f"The pickle in {label!r} fails its checksum, so names and values may be wrong. Get a new copy."], 2)
        return TorchBuilder(label, len(data), self._storage), graph

    def _storage(self, pid: Any) -> Storage:
        key, dtype, count, _ = _storage_id(pid)
        if (name := f"data/{key}") not in self._entries:
            raise damaged(self._file.label, f"its entry {self._root + name!r:.200} is missing")
        (file, offset), nbytes = self._places[name], self._entries[name].file_size
        _check_room(file, offset + nbytes)
        return Storage(file, offset, nbytes, dtype, self._big_endian).part(0, count)


def _check_room(file: File, end: int) -> None:
    if end > file.size:
        raise cut_short(file.label, f"it has {file.size:,} bytes, but needs {end:,}")


@contextmanager
def _list_errors(label: str) -> Iterator[None]:
    """For the older layouts, where each storage is found only by the lengths of all before it."""
    try:
        yield
    except CheckpointError:
        raise
    except UnreadableError as error:
        raise UnsupportedError(f"{label!r} holds {error}, which we do not read. {RESAVE}") from None
    except EOFError:
        raise cut_short(label, "it ends inside its data") from None
    except (TypeError, ValueError, LookupError, OverflowError, RecursionError, tarfile.TarError) as error:
        raise damaged(label, f"its list of storages is invalid ({type(error).__name__}: {error!s:.100})") from None


def _counted_storage(file: File, offset: int, dtype: str) -> Storage:
    """The number of elements, and then those. Both are little-endian on every machine."""
    nbytes = int.from_bytes(file.read(offset, 8).data, "little") * itemsize_of(dtype)
    _check_room(file, offset + 8 + nbytes)
    return Storage(file, offset + 8, nbytes, dtype)


def _stream(file: File) -> tuple[Builder, Any]:
    stream, ids = Stream(file), list[Any]()
    magic, version = read_graph(stream), read_graph(stream)
    if (magic, version) != (_MAGIC, _STREAM_VERSION):
        raise damaged(file.label, "it does not start as a file of torch.save does")
    _, graph, keys = read_graph(stream), read_graph(stream, ids), read_graph(stream)
    pickle_bytes = offset = stream.tell()
    storages: dict[str, Storage] = {}
    with _list_errors(file.label):
        # As in torch, the first mention of a storage counts.
        described = {found[0]: found for found in map(_storage_id, reversed(ids))}
        for key in typed(keys, list):
            key, dtype, count, _ = described[str(typed(key, str, int))]
            storage = storages[key] = _counted_storage(file, offset, dtype)
            if storage.nbytes != count * storage.itemsize:
                raise ValueError(f"a storage has {storage.nbytes:,} bytes for {count:,} elements of {dtype}")
            offset = storage.offset + storage.nbytes

    def find(pid: Any) -> Storage:
        key, dtype, count, part = _storage_id(pid)
        storage = storages[key]._replace(dtype=dtype).part(0, count)
        return storage if part is None else storage.part(*typed(part, tuple)[1:])

    return TorchBuilder(file.label, pickle_bytes, find), graph


def _tar(file: File) -> tuple[Builder, Any]:
    stream, objects = Stream(file), dict[int, Any]()
    with _list_errors(file.label):
        members = list(itertools.islice(tarfile.TarFile(fileobj=stream), len(_TAR_MEMBERS)))
        starts = {member.name: member.offset_data for member in members}
        stream.seek(starts["storages"])
        for _ in range(read_graph(stream)):
            key, _, kind = read_graph(stream)
            storage = objects[typed(key, int)] = _counted_storage(file, stream.tell(), storage_type(kind))
            stream.seek(storage.offset + storage.nbytes)
        for key, whole, start, count in read_graph(stream):
            objects[typed(key, int)] = objects[typed(whole, int)].part(start, count)
        storages = dict(objects)
        stream.seek(starts["tensors"])
        for _ in range(read_graph(stream)):
            key, whole, _ = read_graph(stream)
            objects[typed(key, int)] = _tar_tensor(stream, storages[typed(whole, int)])
        stream.seek(starts["pickle"])
    graph = read_graph(stream)

    def find(pid: Any) -> Any:
        return objects[int(typed(pid, str, int))]

    return TorchBuilder(file.label, stream.tell() - starts["pickle"], find), graph


def _tar_tensor(stream: Stream, storage: Storage) -> Any:
    (axes,) = struct.unpack("<i4x", stream.read(8))
    if not 0 <= axes <= MAX_AXES:
        raise ValueError(f"a tensor has {axes} axes")
    *numbers, start = struct.unpack(f"<{2 * axes + 1}q", stream.read(16 * axes + 8))
    # There were no scalars yet: a tensor with no axes was empty.
    return view(storage, start, numbers[:axes] or [0], numbers[axes:] or [1])
