"""torch's tensors from the parts that `format.composites` takes out of them."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..errors import UnsupportedError
from ..format.composites import CELL, PER_CHANNEL, PER_TENSOR, SPARSE_INDICES, SUBCLASS, Composite, composite_of
from ..format.tree import map_tree

# A fresh optimizer has no state whose class could serve. Each of these classes is used only if it is imported already.
_OPTIMIZER_STATES = {
    "OptimState8bit": "torchao.optim.subclass_8bit",
    "OptimState4bit": "torchao.optim.subclass_4bit",
    "OptimStateFp8": "torchao.optim.subclass_fp8",
}


def built(record: Composite) -> Any:
    """The tensor, or the record if its class is not at hand. Raises `ValueError` if the parts do not fit together."""
    if record.kind != SUBCLASS and any(part.is_meta for part in record.parts.values()):  # It needs their values.
        return record
    try:
        if record.kind in SPARSE_INDICES:
            tensor = _sparse(record)
        elif record.kind in (PER_TENSOR, PER_CHANNEL):
            tensor = _quantized(record)
        elif record.kind == CELL:
            return _cell(record)
        else:
            return _optimizer_state(record)
    except (RuntimeError, LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(error) from None
    if tuple(tensor.shape) != record.shape:
        raise ValueError("its parts have another shape")
    return tensor


def built_like(template: Any, parts: dict[str, Any]) -> Any:
    """A subclass's tensor with the class and the attributes of `template`, on the device of its parts."""
    _, attributes = template.__tensor_flatten__()
    if (device := next(iter(parts.values()), template).device) != template.device:
        attributes = map_tree(lambda _, leaf: device if isinstance(leaf, torch.device) else leaf, attributes)
    return type(template).__tensor_unflatten__(dict(parts), attributes, template.shape, template.stride())


def _optimizer_state(record: Composite) -> Any:
    """Also the record if this release of torchao makes something else of it."""
    kind = getattr(sys.modules.get(_OPTIMIZER_STATES.get(record.label, "")), record.label, None)
    if record.label not in _OPTIMIZER_STATES or kind is None:
        return record
    try:
        tensor = kind.__tensor_unflatten__(dict(record.parts), _attributes(record), record.shape, None)
    except (AssertionError, RuntimeError, LookupError, TypeError, ValueError, ArithmeticError):
        return record
    found = composite_of(tensor)
    if "fields" in record.context:
        return tensor if found and found.shape == record.shape and _has_fields(tensor, record) else record
    return tensor if found and (found.shape, found.context) == (record.shape, record.context) else record


def _attributes(record: Composite) -> Any:
    """A tensor that was read from a pickle without its class has its fields instead."""
    if (fields := record.context.get("fields")) is None:
        return record.context["attributes"]
    return [*(fields[name] for name in ("signed", "_shape") if name in fields), record.context["dtype"]]


def _has_fields(tensor: Any, record: Composite) -> bool:
    return bool({name: v for name, v in vars(tensor).items() if name not in record.parts} == record.context["fields"])


def _quantized(record: Composite) -> Any:
    codes, scales, zero_points = (record.parts[name] for name in ("codes", "scales", "zero_points"))
    if codes.dtype not in (torch.int8, torch.uint8, torch.int32):
        raise ValueError(f"its codes are {codes.dtype}")
    if record.kind == PER_TENSOR:
        return torch._make_per_tensor_quantized_tensor(codes, scales.item(), zero_points.item())
    axis = record.context["axis"]
    if axis < 0 or not scales.shape == zero_points.shape == (codes.shape[axis],):
        raise ValueError("it lacks a scale and a zero point for each channel")
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, axis)


def _cell(record: Composite) -> Any:
    """torch packs these in main memory only."""
    weights, biases = ([record.parts[f"{name}_{side}"].cpu() for side in ("ih", "hh")] for name in ("weight", "bias"))
    if any(w.ndim != 2 or b.shape != w.shape[:1] for w, b in zip(weights, biases, strict=True)):
        raise ValueError("its biases do not fit its weights")
    operations = torch.ops.quantized
    pack = operations.linear_prepack if weights[0].is_quantized else operations.linear_prepack_fp16
    try:
        packed = list(map(pack, weights, biases))
    except RuntimeError as error:  # Not every engine takes every kind of weight.
        raise UnsupportedError(
            f"torch cannot pack the weights of a quantized LSTM or GRU ({error}). "
            "Choose another torch.backends.quantized.engine, or pass framework='numpy'."
        ) from None
    if not weights[0].is_quantized:
        return operations.make_quantized_cell_params_fp16(*packed)
    return operations.make_quantized_cell_params_dynamic(*packed, *biases, record.context["reduce_range"])


def _sparse(record: Composite) -> Any:
    """torch trusts the indices. Its own check would also refuse unsorted ones, which its operations make."""
    names = SPARSE_INDICES[record.kind]
    starts, indices, values = (record.parts[name] for name in (*names, "values"))
    axis, count = starts.ndim - 1, indices.shape[-1]
    batch, sides, dense = record.shape[:axis], record.shape[axis : axis + 2], record.shape[axis + 2 :]
    block = tuple(values.shape[axis + 1 : axis + 3]) if record.kind in ("sparse_bsr", "sparse_bsc") else ()
    (rows, spare_rows), (columns, spare_columns) = map(divmod, sides, block or (1, 1))
    compressed, other = (rows, columns) if names[0] == "crow_indices" else (columns, rows)
    if (
        (starts.shape, indices.shape) != ((*batch, compressed + 1), (*batch, count))
        or values.shape != (*batch, count, *block, *dense)
        or spare_rows + spare_columns
        or (starts.dtype, indices.dtype) not in ((torch.int32, torch.int32), (torch.int64, torch.int64))
    ):
        raise ValueError("its parts have the wrong shapes or types")
    rises = (starts[..., 0] == 0).all() and (starts[..., -1] == count).all()
    if not (rises and (starts[..., 1:] >= starts[..., :-1]).all() and ((indices >= 0) & (indices < other)).all()):
        raise ValueError("an index is out of range")
    layout = getattr(torch, record.kind)
    return torch.sparse_compressed_tensor(
        starts, indices, values, record.shape, layout=layout, device=values.device, check_invariants=False
    )
