"""The fixed list of the names that a pickle may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import numpy_values, plain_values, tensors, user_classes
from .builder import Builder, Maker

_MAKERS = plain_values.MAKERS | numpy_values.MAKERS | tensors.MAKERS | user_classes.MAKERS


class TorchBuilder(Builder):
    def __init__(self, label: str, pickle_bytes: int, find_outside: Callable[[Any], Any]) -> None:
        super().__init__(label, pickle_bytes, find_outside)
        self.allowed_classes = user_classes.allowed_classes()

    def _named(self, name: str) -> Any:
        found = (tensors.named(name), numpy_values.named(name), user_classes.enum_member(self, name))
        return next((value for value in found if value is not None), None)

    def _maker(self, name: str) -> Maker | None:
        return _MAKERS.get(name) or user_classes.maker_of(self.allowed_classes.get(name))
