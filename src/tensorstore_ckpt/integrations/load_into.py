"""Reads a checkpoint straight into the parameters of a torch model."""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ..arrays.tensor_data import same_values
from ..errors import CheckpointError, CheckpointWarning, UnsupportedError, UsageError
from ..format.grid import Shape
from ..frameworks.registry import framework_named
from ..lossy.source import NEGLIGIBLE_UNDERFLOW
from ..reading.checkpoint import AnySource, Checkpoint, open, open_whole
from ..reading.load import load
from ..reading.renaming import Rename
from ..reading.tensor import Tensor
from ..storage.urls import StorageOptions
from .fit import FitReport, compare


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def shape_of(value: Any) -> Shape | None:
    """None for what is no tensor, or has no shape yet."""
    torch = sys.modules["torch"]
    return tuple(value.shape) if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


class _Model:
    """The entries of a model's `state_dict`, and which of them can be written in place."""

    def __init__(self, model: Any) -> None:
        if not is_module(model):
            raise UsageError(
                f"Pass a torch.nn.Module first, not a {type(model).__name__}. For a tree, use load(like=)."
            )
        self.entries = model.state_dict(keep_vars=True)
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        groups: dict[int, list[str]] = {}
        for name, value in self.entries.items():
            if id(value) in own and shape_of(value) is not None and not value.is_sparse:
                groups.setdefault(id(value), []).append(name)
        # The names of each distinct tensor. Other entries are computed, and only the model can take them back.
        self.ties = list(groups.values())

    def compare(self, checkpoint: Checkpoint, whole: Checkpoint) -> FitReport:
        wanted = {name: None if _is_extra_state(name) else shape_of(value) for name, value in self.entries.items()}
        tree = checkpoint.tree if isinstance(checkpoint.tree, Mapping) else {}
        # Entries such as extra state may be plain values or subtrees.
        others = {name for name, shape in wanted.items() if shape is None and name in tree}
        saved: dict[str, Shape | None] = {
            name: tensor.shape for name, tensor in checkpoint.items() if name.partition("/")[0] not in others
        }
        return compare(wanted, saved | dict.fromkeys(others), self.ties, whole)


def check_fit(
    model: Any,
    path: AnySource,
    prefix: str | None = None,
    *,
    rename: Rename | None = None,
    storage_options: StorageOptions = None,
) -> FitReport:
    """What `load_into` would report. It reads only the manifest, and changes nothing."""
    target = _Model(model)
    with open_whole(path, "torch", None, require_base=False, storage_options=storage_options) as whole:
        return target.compare(open(whole, "torch", prefix=prefix, rename=rename), whole)


def load_into(
    model: Any,
    path: AnySource,
    prefix: str | None = None,
    strict: bool = True,
    *,
    rename: Rename | None = None,
    device: Any = None,
    base: Any = None,
    storage_options: StorageOptions = None,
) -> FitReport:
    """Fill a torch model's parameters and buffers in place, a tensor at a time, keeping their types and devices.

    Those on the meta device are made anew on `device`, by default the CPU. If names or shapes do not fit, it raises
    before it changes anything; with `strict=False` it loads what fits and returns the report.
    """
    target, device = _Model(model), framework_named("torch").device(device)
    with open(path, "torch", base=base, storage_options=storage_options) as whole:
        checkpoint, label = open(whole, "torch", prefix=prefix, rename=rename), whole._source.label
        report = target.compare(checkpoint, whole)
        if strict and not report.ok:
            raise UsageError(
                f"{label!r} does not fit the model. Nothing was changed; strict=False loads what fits.\n{report}"
            )
        skipped = {*report.missing, *report.misshapen}
        fills = []
        for names in target.ties:
            if found := [checkpoint[name] for name in names if name in checkpoint and name not in skipped]:
                _check_fillable(target.entries[names[0]], found)
                fills.append((target.entries[names[0]], found[0]))
        skipped.update(*target.ties)
        computed: Any = OrderedDict((name, _value(checkpoint, name)) for name in target.entries if name not in skipped)
        if target.entries and not (fills or computed):
            raise UsageError(f"Nothing in {label!r} fits the model. Nothing was changed.\n{report}")
        made = {}
        try:
            for tensor, saved in fills:
                if tensor.is_meta:
                    made[id(tensor)] = _made_like(tensor, saved, device)
                else:
                    _fill(tensor, saved)
        except CheckpointError as error:
            error.add_note("The model is partly overwritten. Load another checkpoint into it before you use it.")
            raise
    _install(model, made)
    # A hook may derive something from the weights.
    if computed or any(module._load_state_dict_post_hooks for module in model.modules()):
        _hand_over(model, computed, getattr(target.entries, "_metadata", None))
    if made and (empty := [name for name, left in (*model.named_parameters(), *model.named_buffers()) if left.is_meta]):
        message = f"{label!r} has no values for {empty}, which stay on the meta device. Create them before use."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    return report


def _hand_over(model: Any, computed: Any, metadata: Any) -> None:
    computed._metadata = metadata
    if ignored := getattr(model.load_state_dict(computed, strict=False), "unexpected_keys", None):
        raise UsageError(
            f"The model's load_state_dict does not take {ignored[:3]}, which its state_dict gives, so they were not "
            "loaded. Pass the module that has these weights."
        )


def _value(checkpoint: Checkpoint, name: str) -> Any:
    return checkpoint[name].read() if name in checkpoint else load(checkpoint, prefix=name)


def _check_fillable(tensor: Any, found: list[Tensor]) -> None:
    first, framework = found[0], framework_named("torch")
    try:
        framework.dtype(first._data.dtype)
        if not tensor.is_meta:
            framework.writable(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot load {first.name!r} in place: {error} Nothing was changed.") from None
    if (first.dtype.is_complex and not tensor.is_complex()) or (
        first.dtype.is_floating_point and not (tensor.is_floating_point() or tensor.is_complex())
    ):
        raise UsageError(
            f"{first.name!r} was saved as {first.dtype}, which the model's {tensor.dtype} cannot hold. "
            "Nothing was changed."
        )
    for other in found[1:]:
        if not same_values(first._data, other._data):
            raise UsageError(
                f"{first.name!r} and {other.name!r} are one tensor in the model, but were saved with different values. "
                "Nothing was changed. Untie them in the model."
            )


def _fill(tensor: Any, saved: Tensor) -> None:
    torch = sys.modules["torch"]
    if saved.dtype == tensor.dtype:
        saved.read(out=tensor)
    else:
        values = saved.read().to_dense()
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(values)
        if _overflows(values, tensor):
            message = f"Some values of {saved.name!r} overflow the model's {tensor.dtype}. Give it a wider type."
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        if (fraction := _underflowed_fraction(values, tensor)) > NEGLIGIBLE_UNDERFLOW:
            message = (
                f"{fraction:.0%} of the nonzero values of {saved.name!r} underflow the model's {tensor.dtype}, and "
                "became zero. Give it a type with a wider range."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)


def _underflowed_fraction(values: Any, filled: Any) -> float:
    finfo = sys.modules["torch"].finfo
    if not (values.is_floating_point() and filled.is_floating_point()):
        return 0.0
    if finfo(filled.dtype).tiny <= finfo(values.dtype).tiny:  # Spares the usual casts two passes.
        return 0.0
    before, after = (int(tensor.detach().bool().count_nonzero()) for tensor in (values, filled))
    return (before - after) / max(1, before)


def _overflows(values: Any, target: Any) -> bool:
    torch = sys.modules["torch"]
    if values.is_complex() or target.is_complex() or not values.numel() or target.dtype == torch.bool:
        return False
    limits = (torch.finfo if target.is_floating_point() else torch.iinfo)(target.dtype)
    wide = values if values.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64) else values.double()
    least, most = wide.nan_to_num(0, 0, 0).aminmax()
    return bool(least.item() < limits.min or most.item() > limits.max)


def _made_like(template: Any, saved: Tensor, device: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.empty_like(template, device=device or "cpu", requires_grad=False)
    _fill(tensor, saved)
    if isinstance(template, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, template.requires_grad)
    vars(tensor).update(vars(template))
    return tensor


def _install(model: Any, made: Mapping[int, Any]) -> None:
    """Put each new tensor wherever its template was, so that ties hold."""
    places = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if id(tensor) in made
    ]
    for module, name, tensor in places:
        setattr(module, name, made[id(tensor)])
