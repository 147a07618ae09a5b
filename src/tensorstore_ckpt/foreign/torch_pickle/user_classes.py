"""Subclasses of tensors, and the classes that the program has given to `torch.serialization.add_safe_globals`."""

from __future__ import annotations

import enum
import sys
from functools import partial
from typing import Any

from ...arrays.tensor_data import TensorData
from ...format.composites import SUBCLASS, Composite, composite_of
from ...format.tree import leaves, map_tree, named_tuple
from ...format.values import TorchValue
from .allowed_objects import by_its_own_code, may_give_data
from .builder import Builder, Maker
from .graph import Call, name_of, typed
from .plain_values import attribute_nodes
from .storages import checked_shape, counts
from .tensors import dtype_name
from .unknown import Unknown, UnreadableError

_ORDINARY_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
# One rank's share, or a ragged batch. Their parts do not tell their values.
_PARTIAL_TENSORS = ("torch.distributed.", "torch.nested.")


def allowed_classes() -> dict[str, Any]:
    """A program that has not imported torch has allowed none."""
    allowed: list[Any] = getattr(sys.modules.get("torch.serialization"), "get_safe_globals", list)()
    pairs = [entry if type(entry) is tuple else (entry, None) for entry in allowed]
    return {name or f"{kind.__module__}.{kind.__qualname__}": kind for kind, name in pairs}


def enum_member(builder: Builder, name: str) -> enum.Enum | None:
    """Some releases of Python pickle a member by its name."""
    owner, _, member = name.rpartition(".")
    kind = builder.allowed_classes.get(owner)
    return kind.__members__.get(member) if isinstance(kind, enum.EnumMeta) else None


def maker_of(builder: Builder, name: str) -> Maker | None:
    kind = builder.allowed_classes.get(name)
    if isinstance(kind, enum.EnumMeta):
        return partial(_enum, kind)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return partial(_named_tuple, kind)
    return by_its_own_code if may_give_data(builder, name) else None


def _enum(kind: Any, builder: Builder, call: Call) -> Any:
    try:
        return kind(*map(builder.known, call.arguments[:1]))
    except ValueError:
        raise UnreadableError(f"a member that {kind.__name__} no longer has") from None


def _named_tuple(kind: Any, builder: Builder, call: Call) -> Any:
    return named_tuple(kind.__name__, kind._fields, builder.build(call.arguments))


def _is_tensor(value: Any) -> bool:
    return type(value) in (TensorData, Composite)


def _subclass(builder: Builder, call: Call) -> Any:
    function, kind, arguments, state = call.arguments
    name = name_of(kind)
    if name is None or name.startswith(_PARTIAL_TENSORS):
        raise UnreadableError(f"a tensor of the class {name!r:.200}")
    if name_of(function) == "torch._utils._rebuild_wrapper_subclass":
        return _wrapper(builder, name, typed(arguments, tuple), attribute_nodes(state))
    tensor = typed(builder.known(Call(function, typed(arguments, tuple))), TensorData, Composite)
    # As in `save`, the attributes are not kept. But those of a class that we do not know may be half of its values.
    if name in _ORDINARY_TENSORS or name in builder.allowed_classes:
        return tensor
    if any(_is_tensor(leaf) or type(leaf) is Unknown for _, leaf in leaves(builder.build(state), _is_tensor)):
        raise UnreadableError(f"a tensor of the class {name!r:.200} with objects of its own")
    return tensor


def _wrapper(builder: Builder, name: str, arguments: tuple[Any, ...], nodes: list[Any]) -> Composite:
    """A subclass whose values lie in its attributes, such as those of torchao."""
    _, dtype_node, shape, strides, *_ = arguments
    dtype, shape = TorchValue("dtype", dtype_name(dtype_node)), checked_shape(builder.known(shape))
    attributes = {typed(key, str): value for key, value in builder.entries(nodes)}
    if hasattr(kind := builder.allowed_classes.get(name), "__tensor_flatten__"):
        return _as_its_class_says(kind, dtype, shape, counts(builder.known(strides)), attributes)
    if not (parts := {key: value for key, value in attributes.items() if _is_tensor(value)}):
        raise UnreadableError(f"a tensor of the class {name!r:.200} with no values")
    try:
        fields = {key: _setting(value) for key, value in attributes.items() if key not in parts}
    except RecursionError:
        raise UnreadableError(f"a tensor of the class {name!r:.200} whose settings contain themselves") from None
    return Composite(SUBCLASS, shape, {"class": name.rpartition(".")[2], "dtype": dtype, "fields": fields}, parts)


def _setting(value: Any) -> Any:
    """As `state.reviving` sees that of a live tensor: an enum's member is its value, and a dataclass its fields."""

    def plain(keys: Any, leaf: Any) -> Any:
        if type(leaf) is Unknown and leaf.is_instance:
            match leaf.arguments, leaf.state:
                case (member,), None:
                    return _setting(member)
                case (), None | dict():
                    return _setting(leaf.state or {})
        return leaf.value if isinstance(leaf, enum.Enum) else leaf

    return map_tree(plain, value, _is_tensor)


def _as_its_class_says(
    kind: Any, dtype: TorchValue, shape: tuple[int, ...], strides: tuple[int, ...], attributes: dict[str, Any]
) -> Composite:
    """Only `__tensor_flatten__` knows which attributes count, so it is asked, of an empty shell that holds them."""

    def real(keys: Any, leaf: Any) -> Any:
        return leaf.real() if type(leaf) is TorchValue else leaf

    attributes, make = map_tree(real, attributes, _is_tensor), sys.modules["torch"].Tensor._make_wrapper_subclass
    try:
        shell = make(kind, shape, strides=strides, dtype=dtype.real(), device="cpu")
        for key, value in attributes.items():
            setattr(shell, key, value)
        record = composite_of(shell)
    except Exception as error:  # The class may raise anything.
        raise UnreadableError(f"a {kind.__name__} that its class does not take ({error!r:.100})") from None
    if record is None or not all(map(_is_tensor, record.parts.values())):
        raise UnreadableError(f"a {kind.__name__} whose parts are not read")
    return record


MAKERS: dict[str, Maker] = {
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
}
