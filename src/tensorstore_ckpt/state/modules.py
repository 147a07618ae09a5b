"""What a torch module does with its state: which parts of it load through hooks, and how to undo such a load."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any

from ..format.grid import Shape


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def shape_of(value: Any) -> Shape | None:
    """None for what is no tensor, or has no shape yet."""
    torch = sys.modules["torch"]
    return tuple(value.shape) if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None


def _overrides(module: Any, *names: str) -> bool:
    """What torch's own norm layers override only fills in or refuses old names, and does not count."""
    methods = (getattr(getattr(module, name), "__func__", None) for name in names)
    return not all(getattr(method, "__module__", "").startswith("torch.nn.modules.") for method in methods)


def entries_of(module: Any) -> Any:
    """Its `state_dict`, with the parameters and buffers themselves wherever it can give those."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # It is overridden, and takes no arguments.
        return module.state_dict()


def tensor_names(model: Any) -> list[str]:
    """As no `state_dict` hook has changed them."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return [name for name, _ in named]


def _loads_as_torch_does(module: Any) -> bool:
    return str(type(module)._load_from_state_dict.__module__).startswith("torch.")


def versions_of_torch(model: Any) -> dict[str, Any]:
    """A state's `_metadata`, for the modules whose loading is torch's own code."""
    named = model.named_modules(remove_duplicate=False)
    return {name: {"version": module._version} for name, module in named if _loads_as_torch_does(module)}


def _parts(model: Any, counts: Callable[[Any], object]) -> dict[str, Any]:
    """The outermost modules that count, by the start of their names."""
    parts: dict[str, Any] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        start = f"{name}." if name else ""
        if counts(module) and not start.startswith(tuple(parts)):
            parts[start] = module
    return parts


def _converts(module: Any, in_place: Container[int] = ()) -> bool:
    torch = sys.modules["torch"]
    plain = (torch.Tensor, torch.nn.Parameter)
    odd = any(type(tensor) not in plain and id(tensor) not in in_place for tensor in _own_tensors(module))
    hooked = module._load_state_dict_pre_hooks or module._state_dict_hooks
    # torch sets extra state before it fills the children, which that may build anew.
    early = module._modules and _overrides(module, "set_extra_state")
    return bool(odd or hooked or early or _overrides(module, "_load_from_state_dict", "_save_to_state_dict"))


def converting_parts(model: Any, in_place: Container[int] = ()) -> dict[str, Any]:
    """Those that may change names or values as they load, so that only `load_state_dict` can fill them.

    `in_place` has the ids of the tensors of subclasses that need no conversion.
    """
    if _overrides(model, "load_state_dict", "state_dict"):
        return {"": model}
    return _parts(model, partial(_converts, in_place=in_place))


def forgiving_parts(model: Any) -> dict[str, Any]:
    """Those that take values as they are, but may do without some."""
    plain = sys.modules["torch"].nn.Module._load_from_state_dict
    return _parts(model, lambda m: m._load_state_dict_post_hooks or type(m)._load_from_state_dict is not plain)


def post_hooks(model: Any) -> list[Callable[[], object]]:
    """Children's first. One in a module that converts may be the second half of a pair, and is left out."""
    hooks = [hook for child in model.children() for hook in post_hooks(child)]
    if not (own := model._load_state_dict_post_hooks.values()) or _converts(model):
        return hooks
    keys = sys.modules["torch"].nn.modules.module._IncompatibleKeys
    return hooks + [partial(hook, model, keys([], [])) for hook in own]


def refresh(model: Any) -> None:
    """Let the model derive from its new weights whatever it derives as it loads."""
    if all(map(_loads_as_torch_does, model.modules())):
        for hook in post_hooks(model):
            hook()
    else:
        load_leniently(model, model.state_dict())


def load_leniently(model: Any, state: Any) -> Any:
    """`load_state_dict`, and what it returns."""
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    lenient = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
    inference = any(map(_is_inference, (*model.parameters(), *model.buffers())))
    with sys.modules["torch"].inference_mode() if inference else contextlib.nullcontext():
        return model.load_state_dict(state, **({"strict": False} if lenient else {}))


def _is_inference(tensor: Any) -> bool:
    return shape_of(tensor) is not None and tensor.is_inference()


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


@contextlib.contextmanager
def undone(model: Any, parts: Iterable[Any]) -> Iterator[None]:
    """Undoes a load in the block: the attributes of every module, and the values of the tensors in `parts`."""
    torch = sys.modules["torch"]
    held = (each for m in model.modules() for each in (vars(m), m._parameters, m._buffers, m._modules))
    attributes = [(each, dict(each)) for each in held if isinstance(each, dict)]  # TorchScript has other holders.
    tensors = {id(tensor): tensor for part in parts for tensor in (*part.parameters(), *part.buffers())}
    kept = [(tensor, type(tensor), tensor.data, _copy_of(tensor)) for tensor in tensors.values()]
    try:
        for module in model.modules():
            vars(module)["set_extra_state"] = lambda state: None  # What it does could not be undone.
        yield
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)
        for tensor, kind, memory, values in kept:
            with torch.inference_mode(_is_inference(memory)), torch.no_grad():
                tensor.__class__, tensor.data = kind, memory  # A hook may have made it anew, or resized it.
                if values is not None:
                    with contextlib.suppress(RuntimeError):  # It is expanded, and so was not written to either.
                        memory.copy_(values)


def _copy_of(tensor: Any) -> Any:
    """On the CPU where it can be, since a GPU may have no space for it."""
    if shape_of(tensor) is None or tensor.is_meta:
        return None
    values = tensor.data
    return values.to("cpu", copy=True) if type(values) is sys.modules["torch"].Tensor else values.clone()
