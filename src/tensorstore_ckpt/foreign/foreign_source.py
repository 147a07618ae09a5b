"""What the sources of other formats share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..arrays.flat import FileArray
from ..arrays.packed import packed_bytes
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError
from ..format.dtypes import DTYPES, DType
from ..format.encodings import Kind, Packed
from ..format.grid import Shape
from ..format.limits import MAX_AXES, within_limits
from ..format.tree import Keys, tensor_name
from ..format.tree_json import TreeEncoder, decode_tree, encoded
from ..frameworks.registry import framework_of
from ..storage.files import File, closed_error

_NUMPY = Kind("numpy")


def tensor_in_file(file: File, offset: int, shape: Shape, dtype: DType, identity: Hashable = None) -> TensorData:
    """Little-endian values in C order. Elements narrower than a byte are one stream of bits."""
    if dtype.bits >= 8:
        return TensorData(_NUMPY, (FileArray(file, offset, shape, dtype),), identity)
    stream = FileArray(file, offset, (packed_bytes(shape, dtype.bits),), DTYPES["uint8"])
    return TensorData(Kind("numpy", Packed(dtype.name, shape)), (stream,), identity)


class ForeignSource(Source):
    # Set for a model's folder. It reads the config and tokenizer files, which only `convert` wants.
    read_model_files: Callable[[], dict[str, bytes]] | None = None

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
        self._closed = False
        self._tensors: list[TensorData] = []
        self._places: dict[str, Keys] = {}
        # Identities hold addresses, which mean something only while their owners live.
        self._state = state
        try:
            self._tree = encoded(TreeEncoder("state", self._find_tensor).encode(state))
        except UnsupportedError as error:
            raise UnsupportedError(f"Cannot read {label!r}. {error}") from None
        self.names = list(self._places)

    def _find_tensor(self, keys: Keys, value: Any) -> int | None:
        framework = framework_of(value)
        if framework is None and not isinstance(value, TensorData):
            return None
        name = tensor_name(keys)
        try:
            data = framework.capture(value) if framework else value
            if not within_limits(data.shape):
                raise UnsupportedError(f"it has over {MAX_AXES} axes or 2**53 elements. Reshape it.")
        except UnsupportedError as error:
            raise UnsupportedError(f"The tensor {name!r} cannot be used: {error}") from None
        if name in self._places:
            raise UnsupportedError(f"Both {self._places[name]} and {keys} would be named {name!r}. Rename one of them.")
        self._places[name] = keys
        self._tensors.append(data if data.identity else data._replace(identity=(id(self), name)))
        return len(self._tensors) - 1

    def tensor(self, index: int) -> TensorData:
        if self._closed:
            raise closed_error(self.label)
        return self._tensors[index]

    def tree(self) -> Any:
        return decode_tree(self._tree, len(self.names), self.label)

    def close(self) -> None:
        self._closed, self._tensors, self._state = True, [], None
        super().close()
