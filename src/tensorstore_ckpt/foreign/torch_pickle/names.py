"""The fixed list of the names that a pickle may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import numpy_values, plain_values, tensors, user_classes
from .allowed_objects import by_its_own_code
from .builder import Builder, Maker
from .graph import Call, name_of
from .unknown import UnreadableError

_MAKERS = plain_values.MAKERS | numpy_values.MAKERS | tensors.MAKERS | user_classes.MAKERS
_CONFIGURATIONS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig")


class TorchBuilder(Builder):
    def __init__(self, label: str, pickle_bytes: int, find_outside: Callable[[Any], Any]) -> None:
        super().__init__(label, pickle_bytes, find_outside)
        self.allowed_classes = user_classes.allowed_classes()

    def _named(self, name: str) -> Any:
        found = (tensors.named(name), numpy_values.named(name), user_classes.enum_member(self, name))
        return next((value for value in found if value is not None), None)

    def _maker(self, name: str) -> Maker | None:
        if name in _CONFIGURATIONS and name in self.allowed_classes:
            return _resolved
        return _MAKERS.get(name) or user_classes.maker_of(self, name)


def _resolved(builder: Builder, call: Call) -> Any:
    """Only OmegaConf knows what `${...}` stands for."""
    try:
        return by_its_own_code(builder, call)
    except UnreadableError:
        return _MAKERS[name_of(call.callee) or ""](builder, call)
