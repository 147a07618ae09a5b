"""What a torch module does with its state: which parts of it load through hooks, and how to undo such a load."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..format.grid import Shape

_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
_METHODS = ("_load_from_state_dict", "_save_to_state_dict")
_ROOT_METHODS = ("load_state_dict", "state_dict")


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def shape_of(value: Any) -> Shape | None:
    """None for what is no tensor, or has no shape yet."""
    torch = sys.modules["torch"]
    return tuple(value.shape) if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None


def _overrides(module: Any, names: Iterable[str]) -> bool:
    plain = sys.modules["torch"].nn.Module
    return any(getattr(getattr(module, name), "__func__", None) is not getattr(plain, name) for name in names)


def entries_of(module: Any) -> Any:
    """Its `state_dict`, with the parameters and buffers themselves wherever it can give those."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # It is overridden, and takes no arguments.
        return module.state_dict()


def hooked_parts(model: Any) -> dict[str, Any]:
    """The outermost modules that are not plain, by the start of their names. Only `load_state_dict` can fill them."""
    if _overrides(model, _ROOT_METHODS):
        return {"": model}
    torch = sys.modules["torch"]
    parts: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        start = f"{name}." if name else ""
        odd = any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in _own_tensors(module))
        hooked = odd or any(getattr(module, hooks) for hooks in _HOOKS) or _overrides(module, _METHODS)
        if hooked and not start.startswith(tuple(parts)):
            parts[start] = module
    return parts


def rerun_hooks(model: Any) -> None:
    """After its tensors were written in place: load them once more, so that hooks derive from them what they would."""
    parts = hooked_parts(model)
    modules = [module for part in parts.values() for module in part.modules()]
    if any(
        m._load_state_dict_pre_hooks or m._load_state_dict_post_hooks or _overrides(m, _METHODS[:1]) for m in modules
    ):
        state = model.state_dict()
        for name in [name for name in state if not name.startswith(tuple(parts))]:
            del state[name]
        inference = any(tensor.is_inference() for tensor in model.parameters())
        with sys.modules["torch"].inference_mode(inference):
            model.load_state_dict(state, strict=False)


def _own_tensors(module: Any) -> list[Any]:
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def is_offloaded(model: Any) -> bool:
    """Whether accelerate keeps some weights elsewhere, and puts them back over ours before each forward pass."""
    hooked = (module for module in model.modules() if hasattr(module, "_hf_hook"))
    return any(tensor.is_meta for module in hooked for tensor in (*module.parameters(), *module.buffers()))


def may_be_data_parallel(model: Any) -> bool:
    """False if "module." at the start of its names is no wrapper's, but a submodule of its own."""
    nn, inner = sys.modules["torch"].nn, getattr(model, "_orig_mod", model)
    return "module" not in inner._modules or isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel)


def replace_tensors(model: Any, new: dict[int, Any]) -> None:
    """Put each new tensor wherever the one with that id was, so that ties hold."""
    slots = [
        (module, name, new[id(tensor)])
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if id(tensor) in new
    ]
    for module, name, tensor in slots:
        setattr(module, name, tensor)


def backup(model: Any, parts: Iterable[Any]) -> Callable[[], None]:
    """Returns what undoes a load: the attributes of every module, and the values of the tensors in `parts`."""
    torch = sys.modules["torch"]
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    attributes += [(held, dict(held)) for module in model.modules() for held in (module._parameters, module._buffers)]
    tensors = {id(tensor): tensor for part in parts for tensor in (*part.parameters(), *part.buffers())}
    kept = [(tensor, type(tensor), tensor.data, _copy_of(tensor)) for tensor in tensors.values()]

    def undo() -> None:
        for current, before in attributes:
            current.clear()
            current.update(before)
        for tensor, kind, memory, values in kept:
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                tensor.__class__, tensor.data = kind, memory  # A hook may have made it anew, or resized it.
                if values is not None:
                    memory.copy_(values)

    return undo


def _copy_of(tensor: Any) -> Any:
    """On the CPU where it can be, since a GPU may have no space for it."""
    if shape_of(tensor) is None or tensor.is_meta:
        return None
    values = tensor.data
    return values.to("cpu", copy=True) if type(values) is sys.modules["torch"].Tensor else values.clone()
