"""Arrays that another library reads for us, and hierarchies of them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..arrays.array import Array
from ..arrays.source import Source
from ..arrays.tensor_data import TensorData
from ..containers.base import ATTRIBUTE
from ..errors import CheckpointWarning
from ..format.dtypes import DTYPES, DType, NDArray, from_numpy
from ..format.encodings import Kind
from ..format.grid import DEFAULT_CHUNK_BYTES, Box, Shape, clipped_grid, row_grid
from ..format.limits import within_limits
from ..format.tree import TensorRef, replace_refs
from .unreadable import MOST_STRINGS

_NUMPY = Kind("numpy")
# Its value in the metadata maps the name of each node below the root to its attributes.
_ATTRIBUTES_KEY = "tensorstore_ckpt.attributes"


class LibraryArray(Array):
    """An array of which `read` returns any box."""

    def __init__(self, read: Callable[[Box], Any], shape: Shape, dtype: DType, chunks: Shape | None) -> None:
        self.dtype = dtype
        # Reads cover whole chunks of theirs, several at a time if those are small.
        theirs = clipped_grid(shape, chunks or (1,) * len(shape))
        together = row_grid(theirs.counts, int(np.prod(theirs.chunks)) * dtype.itemsize, DEFAULT_CHUNK_BYTES)
        self.grid = clipped_grid(theirs.shape, tuple(np.multiply(theirs.chunks, together.chunks).astype(int).tolist()))
        self._read = read

    def read_box(self, box: Box, out: NDArray) -> None:
        values = np.asarray(self._read(box))
        out[...] = (values if values.dtype.isnative else values.byteswap()).view(self.dtype.carrier)


class GroupSource(Source):
    """A hierarchy of named arrays. Numbers become tensors, and text becomes plain values."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.names = []
        self._metadata: dict[str, Any] = {}
        self._tensors: list[TensorData] = []
        self._root: Any = {}
        self._left_out: list[str] = []

    def _leaf(
        self,
        name: str,
        array: Any,
        chunks: Shape | None,
        true_type: object,
        identity: Hashable,
        read: Callable[[Box], Any],
    ) -> Any:
        """What stands in the tree for an array, or None if nothing can. `true_type` is from our own attribute."""
        dtype = from_numpy(array.dtype)
        if dtype is None or not within_limits(tuple(array.shape)):
            return self._text(name, array)
        if isinstance(true_type, str) and true_type in DTYPES and DTYPES[true_type].zarr_name == dtype.name:
            dtype = DTYPES[true_type] if DTYPES[true_type].bits >= 8 else dtype
        self.names.append(name)
        self._tensors.append(TensorData(_NUMPY, (LibraryArray(read, tuple(array.shape), dtype, chunks),), identity))
        return TensorRef(len(self.names) - 1)

    def _text(self, name: str, array: Any) -> Any:
        if array.dtype.kind in "SUTO" and np.prod(array.shape) <= MOST_STRINGS:
            values = np.asarray(array[...])
            if all(isinstance(value, str | bytes) for value in values.flat):
                return values.tolist()
        self._left_out.append(f"{name!r} (of type {array.dtype})")
        return None

    def _add_attributes(self, name: str, attributes: dict[str, Any]) -> None:
        """The root's attributes are the metadata. Those of other nodes go under one key of it."""
        if not name:
            self._metadata |= attributes
        elif attributes := {key: value for key, value in attributes.items() if key != ATTRIBUTE}:
            self._metadata.setdefault(_ATTRIBUTES_KEY, {})[name] = attributes

    def metadata(self) -> dict[Any, Any]:
        return copy.deepcopy(self._metadata)

    def _warn_of_left_out(self) -> None:
        if self._left_out:
            listed = ", ".join(self._left_out[:5]) + (", and more" if len(self._left_out) > 5 else "")
            warnings.warn(f"{self.label!r} is read without {listed}.", CheckpointWarning, stacklevel=2)

    def tensor(self, index: int) -> TensorData:
        return self._tensors[index]

    def tree(self) -> Any:
        return replace_refs(self._root, lambda keys, ref: ref)
