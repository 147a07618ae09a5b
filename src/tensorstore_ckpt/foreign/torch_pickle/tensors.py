"""What torch's functions for rebuilding tensors would give, as lazy tensors."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...arrays.array import MemoryArray
from ...arrays.cast import convert
from ...arrays.tensor_data import TensorData
from ...format.composites import CELL, PER_CHANNEL, PER_TENSOR, SPARSE_INDICES, Composite
from ...format.dtypes import DTYPES, NDArray
from ...format.encodings import Kind, SparseCoo
from ...format.values import TorchValue
from ...frameworks.numpy_arrays import checked_dtype
from .builder import Builder, Maker
from .graph import Call, Name, name_of, typed, unwrapped
from .plain_values import from_arguments
from .storages import CLASS_TYPES, FLOAT4_PAIRS, TORCH, checked_shape, counts, view
from .unknown import UnreadableError

_DTYPE_NAMES = {
    *DTYPES,
    *CLASS_TYPES.values(),
    *(FLOAT4_PAIRS, "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)),
}
_CODE_TYPES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def named(name: str) -> TorchValue | None:
    module, _, dtype = name.partition(".")
    return TorchValue("dtype", dtype) if module == "torch" and dtype in _DTYPE_NAMES else None


def dtype_name(node: Any) -> str:
    if (dtype := named(name := typed(node, Name).text)) is None:
        raise UnreadableError(f"a tensor of {name!r:.200}")
    return dtype.name


def _device(kind: str, index: int | None = None) -> TorchValue:
    name = typed(kind, str) if index is None else f"{typed(kind, str)}:{typed(index, int)}"
    if not re.fullmatch(r"[A-Za-z_]+(:[0-9]+)?", name):
        raise TypeError
    return TorchValue("device", name)


def _in_memory(values: NDArray) -> TensorData:
    dtype = checked_dtype(values.dtype)
    return TensorData(TORCH, (MemoryArray(values.view(dtype.carrier), dtype),))


def _tensor(builder: Builder, node: Any) -> Any:
    return typed(builder.known(node), TensorData, Composite)


def _dense(builder: Builder, node: Any) -> TensorData:
    tensor: TensorData = typed(builder.known(node), TensorData)
    if tensor.kind != TORCH:
        raise TypeError
    return tensor


def _view(builder: Builder, layout: Any, dtype: str | None = None, marks: Any = None) -> TensorData:
    """`layout` is the nodes of the storage, the offset, the shape and the strides."""
    storage, start, shape, strides = layout
    storage, marks = builder.storage(storage), typed(builder.known(marks) or {}, dict)
    storage = storage._replace(dtype=dtype or storage.dtype)
    return view(storage, start, builder.known(shape), builder.known(strides), "conj" in marks, "neg" in marks)


def _rebuilt(builder: Builder, call: Call) -> TensorData:
    match name_of(call.callee), call.arguments:
        case "torch._utils._rebuild_tensor", (_, _, _, _):
            return _view(builder, call.arguments)
        case "torch._utils._rebuild_tensor_v2", (_, _, _, _, _, _, *marks) if len(marks) <= 1:
            return _view(builder, call.arguments[:4], None, *marks)
        case "torch._utils._rebuild_tensor_v3", (_, _, _, _, _, _, dtype, *marks) if len(marks) <= 1:
            return _view(builder, call.arguments[:4], dtype_name(dtype), *marks)
    raise TypeError


def _parameter(builder: Builder, call: Call) -> Any:
    """As in `save`, its hooks and attributes are not kept. Before torch 0.4 the values were in the state."""
    match call.arguments, call.state:
        case _, (data, _, _, _, _):
            return _tensor(builder, data)
        case _, (_, _, _, _):
            return _view(builder, call.state)
        case (data, *_), None:
            return _tensor(builder, data)
    raise TypeError


def _of_old_class(dtype: str) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        match call.arguments, call.state:
            case (list(numbers),), None:
                return _in_memory(np.array(builder.build(numbers), DTYPES[dtype].numpy))
            case (), (_, _, _, _):
                return _view(builder, call.state)
        raise TypeError

    return make


def _sparse(builder: Builder, call: Call) -> Any:
    match call.arguments:
        case Call(Name("torch.serialization._get_layout"), (str(layout),)), tuple(data):
            layout = layout.removeprefix("torch.")
        case _:
            raise TypeError
    if layout in SPARSE_INDICES and len(data) == 4:
        names = (*SPARSE_INDICES[layout], "values")
        parts = {name: _dense(builder, node) for name, node in zip(names, data, strict=False)}
        return Composite(layout, checked_shape(builder.known(data[3])), {}, parts)
    if layout != "sparse_coo" or len(data) not in (3, 4):
        raise TypeError
    indices, values = (_dense(builder, node).arrays[0] for node in data[:2])
    coalesced = typed(data[3], bool, type(None)) if data[3:] else None
    if coalesced is None:  # As torch guesses.
        coalesced = values.shape[:1] < (2,)
    encoding = SparseCoo(checked_shape(builder.known(data[2])), coalesced)
    tensor = TensorData(Kind("torch", encoding), (indices, values), (id(indices), id(values)))
    if not tensor.is_consistent():
        raise ValueError("its indices and values do not fit its shape")
    return tensor


def _quantized(builder: Builder, call: Call) -> Composite:
    if len(call.arguments) != 7:
        raise TypeError
    if (dtype := builder.storage(call.arguments[0]).dtype) not in _CODE_TYPES:
        raise UnreadableError(f"a tensor quantized to torch.{dtype}")
    codes = _view(builder, call.arguments[:4], _CODE_TYPES[dtype])
    match call.arguments[4]:
        case Name("torch.per_tensor_affine"), float(scale), int(zero_point):
            kind, context = PER_TENSOR, {}
            scales, zero_points = _in_memory(np.array(scale, np.float64)), _in_memory(np.array(zero_point, np.int64))
        case Name("torch.per_channel_affine" | "torch.per_channel_affine_float_qparams" as scheme), *nodes, int(axis):
            kind, context = PER_CHANNEL, {"axis": axis}
            types = ("float32", "float32") if scheme.endswith("qparams") else ("float64", "int64")
            scales, zero_points = (
                _in_memory(np.array(builder.build(node), name)) if type(node) is list else _dense(builder, node)
                for node, name in zip(nodes, types, strict=True)
            )
            if not 0 <= axis < len(codes.shape) or not scales.shape == zero_points.shape == (codes.shape[axis],):
                raise ValueError("it lacks a scale and a zero point for each channel")
        case _:
            raise TypeError
    return Composite(kind, codes.shape, context, {"codes": codes, "scales": scales, "zero_points": zero_points})


def _script_object(builder: Builder, call: Call) -> Composite:
    """The weights of one layer of a dynamically quantized LSTM or GRU."""
    match call.state:
        case ("quantized_dynamic" | "quantized_fp16", _, _, list(settings), [Call() as first, Call() as second]), _:
            parts: dict[str, Any] = {}
            for side, linear in (("ih", first), ("hh", second)):
                weight, bias = typed(typed(unwrapped(linear).state, tuple)[0], tuple)
                parts |= {f"weight_{side}": _tensor(builder, weight), f"bias_{side}": _dense(builder, bias)}
            context = {"reduce_range": any(counts(builder.build(settings)))}
            return Composite(CELL, parts["weight_ih"].shape, context, parts)
    raise UnreadableError("torch.ScriptObject")


def _from_other_device(builder: Builder, call: Call) -> Any:
    """XLA and its like have no storages. Older releases went through NumPy, and so widened bfloat16."""
    node, dtype, _, _ = call.arguments
    data, name = typed(builder.known(node), np.ndarray, TensorData), dtype_name(dtype)
    if type(data) is np.ndarray and name in DTYPES and DTYPES[name].bits >= 8:
        return _in_memory(convert(data, DTYPES[name].numpy))
    if type(data) is not TensorData or data.dtype.name != name:
        raise TypeError
    return data


def _refused(description: str) -> Maker:
    def make(builder: Builder, call: Call) -> None:
        raise UnreadableError(description)

    return make


MAKERS: dict[str, Maker] = {
    "torch.Size": from_arguments(lambda lengths: tuple([typed(length, int) for length in lengths]), tuple, list),
    "torch.device": from_arguments(_device),
    "torch.torch_version.TorchVersion": from_arguments(str, str),
    "torch._utils._rebuild_tensor": _rebuilt,
    "torch._utils._rebuild_tensor_v2": _rebuilt,
    "torch._utils._rebuild_tensor_v3": _rebuilt,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch.autograd.variable.Variable": _parameter,
    "torch.Tensor": _of_old_class("float32"),
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch.ScriptObject": _script_object,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_other_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_other_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _refused("a tensor with no values (on the meta device)"),
    "torch._utils._rebuild_nested_tensor": _refused("a nested tensor"),
}
MAKERS |= {
    f"{module}.{kind}Tensor": _of_old_class(dtype)
    for module in ("torch", "torch.cuda")
    for kind, dtype in CLASS_TYPES.items()
    if dtype in DTYPES
}
