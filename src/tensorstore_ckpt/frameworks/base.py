"""What the library needs from an array framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..arrays.array import Array
from ..arrays.cast import cast
from ..arrays.staging import Destination, DeviceArray
from ..arrays.tensor_data import TensorData
from ..format.dtypes import DType, NDArray
from ..format.encodings import FrameworkName


class Recipe(NamedTuple):
    """The arrays to read for a tensor, and how to make the framework's object of them."""

    arrays: Sequence[Array]
    build: Callable[[Sequence[Any]], Any]
    # Makes room for the one array on its device. `build` then takes that, in place of a carrier.
    on_device: Callable[[], DeviceArray] | None = None


class Framework(ABC):
    """Methods raise `UnsupportedError` with a cause and a remedy; the caller adds which tensor it was."""

    name: FrameworkName

    @abstractmethod
    def capture(self, value: Any) -> TensorData:
        """Describe a live tensor. Its values are read later."""

    def identity(self, value: Any) -> Hashable | None:
        """That of its `capture`, at less cost. It changes when the tensor moves."""
        return self.capture(value).identity

    @abstractmethod
    def dtype(self, dtype: DType) -> Any:
        """The framework's own object for a type."""

    @abstractmethod
    def device(self, argument: Any) -> Any:
        """Check a `device=` argument."""

    @abstractmethod
    def device_of(self, template: Any) -> Any:
        """Where a tensor that replaces `template` belongs."""

    @abstractmethod
    def wrap(self, carrier: NDArray, dtype: DType, device: Any = None) -> Any:
        """A tensor that takes over `carrier`."""

    def recipe(self, data: TensorData, dtype: DType | None, device: Any) -> Recipe:
        array = cast(data.dense(), dtype)
        self.dtype(array.dtype)  # Refuse before any read.
        return Recipe([array], lambda values: self.wrap(values[0], array.dtype, device))

    def is_staged(self, device: Any) -> bool:
        """Whether values reach this device through `arrays.staging`."""
        return False

    def check_writable(self, tensor: Any) -> None:  # noqa: B027
        """Refuse a tensor that `capture` takes, but that cannot be changed."""

    def writable(self, tensor: Any) -> Destination | None:
        """A live tensor's own memory as its carrier, if a read can fill it directly. Then call `note_write`."""
        return None

    def note_write(self, tensor: Any) -> None:  # noqa: B027
        pass

    def footprint(self, tensor: Any) -> NDArray | None:
        """An array with a live tensor's addresses, to test for overlap. It may point into a GPU: never read it."""
        return None

    @abstractmethod
    def assign(self, tensor: Any, carrier: NDArray, dtype: DType) -> None:
        """Overwrite a live tensor."""
