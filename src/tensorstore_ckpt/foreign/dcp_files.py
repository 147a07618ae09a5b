"""A checkpoint in the format of torch.distributed.checkpoint, as whole tensors."""

from __future__ import annotations

import math
import sys
import warnings
from functools import partial
from typing import Any
from zipfile import ZIP_STORED, ZipFile

from ..arrays.array import Array, part
from ..arrays.flat import FileArray
from ..arrays.tensor_data import TensorData
from ..containers.zip_directory import ZipDirectory
from ..errors import CheckpointWarning, damaged
from ..format.dtypes import DType, NDArray
from ..format.encodings import Kind
from ..format.grid import Box, Grid, Shape, box_shape, intersect, relative, row_grid
from ..format.limits import MAX_NESTING
from ..format.tiling import MAX_BOXES, overlapping_cells
from ..format.tree import location, tensor_name
from ..frameworks.registry import framework_named
from ..storage import places
from ..storage.file_pool import open_piece_file
from ..storage.files import File, FileCursor, closed_error, cut_short, replaced
from .dcp_metadata import METADATA_NAME, Span, TensorItem, read_metadata
from .foreign import NeedsCodeError, listed
from .foreign_source import StateSource
from .torch_files import storable
from .torch_pickle import load_weights

# The shards that torch had to load are kept for this many tensors, since threads read ahead into the next one.
_TENSORS_KEPT = 2


class _Window(File):
    def __init__(self, file: File, span: Span) -> None:
        if span.offset + span.length > file.size:
            raise cut_short(file.label, f"it has {file.size:,} bytes, but needs {span.offset + span.length:,}")
        self.label, self.size = file.label, span.length
        self._file, self._start = file, span.offset

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._file.read_into(self._start + offset, out)
        return len(out)

    def confirm_unchanged(self) -> None:
        self._file.confirm_unchanged()

    def close(self) -> None:
        pass


class _Items:
    """The files beside the metadata, each opened when it is first needed."""

    def __init__(self, folder: str, metadata: File) -> None:
        self.folder, self.label = folder, metadata.label
        self._version = metadata.version
        self._files: dict[str, File] = {}
        self._loaded: tuple[tuple[object, dict[Span, Array]], ...] = ()
        self._closed = False

    def file(self, name: str) -> File:
        if self._closed:
            raise closed_error(self.label)
        if name not in self._files:
            missing = partial(damaged, self.label, f"the file {name!r} is missing")
            file = open_piece_file(places.join(self.folder, name), missing)
            if places.open_file(places.join(self.folder, METADATA_NAME)).version != self._version:
                raise replaced(self.label)
            self._files[name] = file
        return self._files[name]

    def window(self, span: Span) -> File:
        return _Window(self.file(span.file), span)

    def in_place(self, span: Span, shape: Shape, dtype: DType) -> Array | None:
        """A shard as a range of its file, if its values lie there in C order."""
        window = self.window(span)
        tensor = self._checked(load_weights(window, False, "meta"), shape, dtype)
        directory, entries = ZipDirectory(window), ZipFile(FileCursor(window)).infolist()
        records = [entry for entry in entries if "/data/" in entry.filename]
        swapped = any(e.filename.endswith("/byteorder") and e.file_size != len("little") for e in entries)
        plain = tensor.layout == sys.modules["torch"].strided and not (tensor.is_conj() or tensor.is_neg())
        if swapped or not plain or not tensor.is_contiguous() or tensor.storage_offset() or len(records) != 1:
            return None
        if records[0].compress_type != ZIP_STORED or records[0].file_size != math.prod(shape) * dtype.itemsize:
            return None
        return FileArray(window, directory.locate(records[0].filename)[1], shape, dtype)

    def loaded(self, owner: object, span: Span, shape: Shape, dtype: DType) -> Array:
        shards = dict(self._loaded).get(owner)
        if shards is None:
            shards = {}
            self._loaded = ((owner, shards), *self._loaded[: _TENSORS_KEPT - 1])
        if span not in shards:
            tensor = self._checked(load_weights(self.window(span), False), shape, dtype)
            shards[span] = framework_named("torch").capture(tensor).dense().resident()
        return shards[span]

    def _checked(self, tensor: Any, shape: Shape, dtype: DType) -> Any:
        wanted = (shape, framework_named("torch").dtype(dtype))
        if not sys.modules["torch"].is_tensor(tensor) or (tuple(tensor.shape), tensor.dtype) != wanted:
            raise damaged(self.label, f"a shard is not the {dtype.name} {shape} that it should be")
        return tensor

    def close(self) -> None:
        self._closed, self._loaded = True, ()
        for file in list(self._files.values()):
            file.close()


class _ShardedArray(Array):
    def __init__(self, name: str, item: TensorItem, items: _Items) -> None:
        self.dtype, self.grid = item.dtype, row_grid(item.shape, item.dtype.itemsize)
        self._shards, self._items = item.shards, items
        self._in_place: dict[int, Array | None] = {}
        self._edges = [
            sorted({0, length, *(edge for box, _ in item.shards for edge in (box[axis].start, box[axis].stop))})
            for axis, length in enumerate(item.shape)
        ]
        # The shard that covers each cell between the edges.
        self._owners: dict[int, int] = {}
        cells = math.prod([len(axis) - 1 for axis in self._edges])
        exact = cells <= MAX_BOXES and tuple([axis[-1] for axis in self._edges]) == item.shape
        for number, (box, _) in enumerate(item.shards if exact else ()):
            exact &= all(self._owners.setdefault(c, number) == number for c in overlapping_cells(self._edges, box))
        if not exact or len(self._owners) != cells:
            raise damaged(items.label, f"the shards of {name!r} overlap, or leave a gap")

    def read_box(self, box: Box, out: NDArray) -> None:
        for number in {self._owners[cell] for cell in overlapping_cells(self._edges, box)} if out.size else ():
            held, span = self._shards[number]
            if number not in self._in_place:
                self._in_place[number] = self._items.in_place(span, box_shape(held), self.dtype)
            array = self._in_place[number] or self._items.loaded(self, span, box_shape(held), self.dtype)
            common = intersect(box, held)
            array.read_box(relative(common, held), part(out, relative(common, box)))

    def prepared(self, grid: Grid) -> Array:
        return self if grid.contiguous else super().prepared(grid)


class DcpSource(StateSource):
    def __init__(self, path: str) -> None:
        folder = places.real(path)
        metadata = places.open_file(places.join(folder, METADATA_NAME))
        self._items = _Items(folder, metadata)
        self._file_names: set[str] = set()
        state: dict[Any, Any] = {}
        as_text: list[str] = []
        left_out: list[str] = []
        for keys, item in read_metadata(metadata):
            if isinstance(item, TensorItem):
                self._file_names.update(span.file for _, span in item.shards)
                value = TensorData(Kind("torch"), (_ShardedArray(tensor_name(keys), item, self._items),))
            else:
                self._file_names.add(item.file)
                try:
                    value = storable(load_weights(self._items.window(item), False), keys, as_text, str(path))
                except NeedsCodeError:  # One object of the user's own class must not lock the weights away.
                    left_out.append(location("state", keys))
                    continue
            _put(state, keys, value, metadata.label)
        super().__init__("dcp", str(path), [metadata], _with_lists(state))
        for names, what in (
            (left_out, "values that only code could load are left out"),
            (as_text, "torch's types and devices are read as their names"),
        ):
            if names:
                warnings.warn(f"In {self.label!r}, {what}: {listed(names)}.", CheckpointWarning, stacklevel=2)

    def paths(self) -> set[str]:
        folder = self._items.folder
        return {folder, *(places.join(folder, name) for name in (METADATA_NAME, *self._file_names))}

    def stored_bytes(self) -> int:
        return super().stored_bytes() + sum(self._items.file(name).size for name in self._file_names)

    def close(self) -> None:
        self._items.close()
        super().close()


class _Branch(dict[Any, Any]):
    """A level that DCP flattened, unlike a dict that was saved as one value."""


def _put(state: dict[Any, Any], keys: tuple[str | int, ...], value: Any, label: str) -> None:
    for key in keys[:-1]:
        state = state.setdefault(key, _Branch())
        if not isinstance(state, _Branch):
            break
    else:
        if keys[-1] not in state and len(keys) <= MAX_NESTING:
            state[keys[-1]] = value
            return
    raise damaged(label, f"it has two values at {location('state', keys)}, or is nested too deeply")


def _with_lists(branch: dict[Any, Any]) -> Any:
    """DCP turns every key of a mapping into a string, so integers are positions. It drops an empty dict."""
    items = {key: _with_lists(child) if isinstance(child, _Branch) else child for key, child in branch.items()}
    if items and all(type(key) is int and 0 <= key < MAX_BOXES for key in items):
        return [items.get(place) for place in range(max(items) + 1)]
    return items
