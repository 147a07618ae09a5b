"""torch tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..arrays.array import Array, DeferredArray, MemoryArray
from ..arrays.cast import cast
from ..arrays.encodings import check_indices, pack
from ..arrays.staging import Destination, DeviceArray
from ..arrays.tensor_data import TensorData
from ..errors import UnsupportedError, UsageError
from ..format.composites import COPY_MARK, is_wrapper
from ..format.dtypes import DTYPES, DType, NDArray
from ..format.encodings import Kind, Packed, SparseCoo
from .base import Framework, Recipe
from .torch_staging import bus_to

_FLOAT4 = DTYPES["float4_e2m1fn"]
# torch keeps two of those in each element.
_FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)
_TO_TORCH = {
    dtype: getattr(torch, name) for name, dtype in DTYPES.items() if dtype.bits >= 8 and hasattr(torch, name)
} | ({_FLOAT4: _FLOAT4_PAIRS} if _FLOAT4_PAIRS else {})
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_PLAIN = Kind("torch")


def _plain(value: Any) -> Any:
    """The same memory, with no autograd and none of a subclass's own ways to index or copy."""
    tensor = value.detach()
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _carrier(tensor: Any, dtype: DType) -> NDArray:
    values: NDArray = tensor.view(_SAME_WIDTH[dtype.itemsize]).numpy()
    return values.view(dtype.carrier)


def _memory(tensor: Any, dtype: DType) -> Destination | None:
    """None if its bytes are not its values, or if its device has no bus."""
    if tensor.is_conj() or tensor.is_neg():
        return None
    if bus := bus_to(tensor.device):
        return DeviceArray(bus, tensor.view(_SAME_WIDTH[dtype.itemsize]), bus.mark(), tuple(tensor.shape), dtype)
    return _carrier(tensor, dtype) if tensor.is_cpu else None


def _array(tensor: Any, dtype: DType) -> Array:
    if (memory := _memory(tensor, dtype)) is not None:
        return memory if isinstance(memory, DeviceArray) else MemoryArray(memory, dtype)
    return DeferredArray(lambda: _carrier(tensor.resolve_conj().resolve_neg().cpu(), dtype), tuple(tensor.shape), dtype)


def _check_savable(tensor: Any) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if is_wrapper(tensor):  # On its own it is saved and filled part by part, and never comes here.
            raise UnsupportedError(
                f"it is a {type(tensor).__name__}, which can be neither filled from an ordinary tensor nor a shard of "
                "a DTensor. Load before you quantize, and shard only ordinary tensors."
            )
        remedy = "the plain tensors that it wraps"
        if hasattr(tensor, "full_tensor"):
            remedy = "from every rank, through a CheckpointManager with process_group=, or else its .full_tensor()"
        raise UnsupportedError(f"it is a {type(tensor).__name__}, which has no memory of its own. Save {remedy}.")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("it has no values yet. Initialise it, or leave it out.")
    if tensor.is_quantized:
        raise UnsupportedError(f"it is quantized to {tensor.dtype}. Use its .dequantize().")
    if tensor.is_nested:
        raise UnsupportedError("it is a nested tensor. Save its .unbind().")
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        raise UnsupportedError(f"it has the layout {tensor.layout}. Use its .to_sparse_coo() or .to_dense().")
    if tensor.dtype not in _FROM_TORCH:
        raise UnsupportedError(f"the format has no type {tensor.dtype}. Save its .view(torch.uint8).")
    if tensor.dtype == _FLOAT4_PAIRS and (tensor.is_sparse or not tensor.ndim):
        raise UnsupportedError("pairs of float4 need a dense axis to lie along. Save its .view(torch.uint8).")
    if not tensor.is_sparse and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsupportedError("its memory was freed, as FSDP does to parameters. Save the model's state_dict().")


def underflowed_fraction(values: Any, filled: Any) -> float:
    if not (values.is_floating_point() and filled.is_floating_point()):
        return 0.0
    if torch.finfo(filled.dtype).tiny <= torch.finfo(values.dtype).tiny:  # Spares the usual casts two passes.
        return 0.0
    before, after = (int(tensor.detach().bool().count_nonzero()) for tensor in (values, filled))
    return (before - after) / max(1, before)


def overflows(values: Any, target: Any) -> bool:
    if values.is_complex() or target.is_complex() or not values.numel() or target.dtype == torch.bool:
        return False
    limits = (torch.finfo if target.is_floating_point() else torch.iinfo)(target.dtype)
    wide = values if values.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64) else values.double()
    least, most = wide.nan_to_num(0, 0, 0).aminmax()
    return bool(least.item() < limits.min or most.item() > limits.max)


class TorchFramework(Framework):
    name = "torch"

    def capture(self, value: Any) -> TensorData:
        _check_savable(value)
        tensor = _plain(value)
        dtype, shape = _FROM_TORCH[tensor.dtype], tuple(tensor.shape)
        if tensor.is_sparse:
            arrays = (_array(tensor._indices(), DTYPES["int64"]), _array(tensor._values(), dtype))
            return TensorData(Kind("torch", SparseCoo(shape, tensor.is_coalesced())), arrays, self.identity(value))
        identity = self.identity(value)
        if dtype is _FLOAT4:
            encoding = Packed(dtype.name, (*shape[:-1], 2 * shape[-1]))
            stream = _array(tensor.view(torch.uint8).reshape(-1), DTYPES["uint8"])
            return TensorData(Kind("torch", encoding), (stream,), identity)
        return TensorData(_PLAIN, (_array(tensor, dtype),), identity)

    def identity(self, value: Any) -> Hashable | None:
        tensor = value if type(value) in (torch.Tensor, torch.nn.Parameter) else _plain(value)
        if not tensor.is_sparse:
            if not tensor.numel():
                return None
            # Lazy devices such as XLA report one address for every tensor, so there only the same object is a tie.
            if (tensor.is_cpu or tensor.is_cuda) and (address := tensor.data_ptr()):
                layout = (tuple(tensor.shape), tensor.stride(), _FROM_TORCH.get(tensor.dtype))
                return "torch", tensor.device, address, *layout, (tensor.is_conj(), tensor.is_neg())
        return "torch", id(value)

    def dtype(self, dtype: DType) -> Any:
        if dtype not in _TO_TORCH:
            raise UnsupportedError(f"torch has no type {dtype.name}. Pass framework='numpy', or a dtype= to cast to.")
        return _TO_TORCH[dtype]

    def device(self, argument: Any) -> Any:
        try:
            return None if argument is None else torch.empty(0, device=argument).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise UsageError(f"torch cannot use the device {argument!r} ({error}). Choose another.") from None

    def device_of(self, template: Any) -> Any:
        return None if template.is_meta else template.device

    def wrap(self, carrier: NDArray, dtype: DType, device: Any = None) -> Any:
        if dtype is _FLOAT4:
            if not carrier.ndim or carrier.shape[-1] % 2:
                raise UnsupportedError("torch keeps float4 in pairs along the last axis. Pass dtype='float32'.")
            carrier = pack(carrier, 4).reshape(*carrier.shape[:-1], carrier.shape[-1] // 2)
        if carrier.size:
            signed = carrier if dtype.itemsize == 16 else carrier.view(f"<i{dtype.itemsize}")
            tensor = torch.from_numpy(signed).view(self.dtype(dtype))
        else:
            tensor = torch.empty(carrier.shape, dtype=self.dtype(dtype), device="cpu")
        return tensor if device is None else tensor.to(device)

    def recipe(self, data: TensorData, dtype: DType | None, device: Any) -> Recipe:
        encoding = data.kind.encoding
        if not isinstance(encoding, SparseCoo):
            return self._staged(super().recipe(data, dtype, device), device)
        arrays = [data.arrays[0], cast(data.arrays[1], dtype)]

        def build(values: Sequence[NDArray]) -> Any:
            check_indices(values[0], encoding.shape)
            parts = [self.wrap(value, array.dtype, device) for value, array in zip(values, arrays, strict=True)]
            return torch.sparse_coo_tensor(
                *parts, encoding.shape, is_coalesced=encoding.coalesced, check_invariants=False, device=parts[1].device
            )

        return Recipe(arrays, build)

    def _staged(self, recipe: Recipe, device: Any) -> Recipe:
        (array,), bus = recipe.arrays, bus_to(device)
        if bus is None or array.dtype is _FLOAT4:
            return recipe

        def on_device() -> DeviceArray:
            tensor = torch.empty(array.shape, dtype=_SAME_WIDTH[array.dtype.itemsize], device=device)
            return DeviceArray(bus, tensor, bus.mark(), array.shape, array.dtype)

        return Recipe([array], lambda values: values[0].tensor.view(self.dtype(array.dtype)), on_device)

    def is_staged(self, device: Any) -> bool:
        return bus_to(device) is not None

    def check_writable(self, tensor: Any) -> None:
        if COPY_MARK in vars(tensor):
            raise UnsupportedError("it is a part of a quantized tensor, which torch only copies. Load a new one.")

    def writable(self, tensor: Any) -> Destination | None:
        if tensor.is_sparse or tensor.dtype == _FLOAT4_PAIRS:
            return None
        return _memory(_plain(tensor), _FROM_TORCH[tensor.dtype])

    def footprint(self, tensor: Any) -> NDArray | None:
        if tensor.is_sparse or not tensor.numel() or tensor.device.type not in ("cpu", "cuda"):
            return None
        interface = {"version": 3, "typestr": f"|V{tensor.itemsize}", "data": (tensor.data_ptr(), True)}
        layout = {"shape": tuple(tensor.shape), "strides": tuple(step * tensor.itemsize for step in tensor.stride())}
        return np.asarray(SimpleNamespace(__array_interface__=interface | layout))

    def note_write(self, tensor: Any) -> None:
        torch.autograd.graph.increment_version(tensor)  # Autograd must learn of a write that bypassed it.

    def assign(self, tensor: Any, carrier: NDArray, dtype: DType) -> None:
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(self.wrap(carrier, dtype))
