"""What the sources of other formats share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..arrays.encodings import packed_bytes
from ..arrays.flat import FileArray
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.dtypes import DTYPES, DType
from ..format.encodings import Kind, Packed
from ..format.grid import Shape
from ..format.tree_json import decode_tree, encoded
from ..state.live import LiveSource
from ..storage.files import File, closed_error

_NUMPY = Kind("numpy")


def tensor_in_file(file: File, offset: int, shape: Shape, dtype: DType, identity: Hashable = None) -> TensorData:
    """Little-endian values in C order. Elements narrower than a byte are one stream of bits."""
    if dtype.bits >= 8:
        return TensorData(_NUMPY, (FileArray(file, offset, shape, dtype),), identity)
    stream = FileArray(file, offset, (packed_bytes(shape, dtype.bits),), DTYPES["uint8"])
    return TensorData(Kind("numpy", Packed(dtype.name, shape)), (stream,), identity)


class ForeignSource(Source):
    def __init__(self, format: str, label: str, files: Sequence[File], metadata: dict[Any, Any] | None = None) -> None:
        self.format, self.label, self.files = format, label, files
        self.version = [file.version for file in files]
        self._metadata = metadata or {}

    def metadata(self) -> dict[Any, Any]:
        return dict(self._metadata)

    def paths(self) -> set[str]:
        return {file.path for file in self.files if file.path}

    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files)

    def close(self) -> None:
        for file in self.files:
            file.close()


class StateSource(ForeignSource):
    """A state that was parsed from files. Its tensors are `TensorData`, or those of a framework."""

    def __init__(
        self, format: str, label: str, files: Sequence[File], state: Any, metadata: dict[Any, Any] | None = None
    ) -> None:
        super().__init__(format, label, files, metadata)
        try:
            self._state: LiveSource | None = LiveSource(state)
        except (UnsupportedError, UsageError) as error:
            raise UnsupportedError(str(error).replace("Cannot store", f"Cannot read {label!r} at", 1)) from None
        self.names, self._tree = self._state.names, encoded(self._state.node)

    def tensor(self, index: int) -> TensorData:
        if self._state is None:
            raise closed_error(self.label)
        data = self._state.tensor(index)
        return data if data.identity else data._replace(identity=(id(self), index))

    def tree(self) -> Any:
        return decode_tree(self._tree, len(self.names), self.label)

    def close(self) -> None:
        self._state = None
        super().close()
