"""The leaves of the feature `typed_values`: types, devices, enums, times, ranges and buffers."""

from __future__ import annotations

import base64
import datetime
import enum
import functools
import io
import re
import sys
from typing import Any, Literal

import numpy as np

from .dtypes import DTYPES, from_numpy

_DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{6})?([+-][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{6})?)?)?"
_DEVICE = r"[A-Za-z_]+(:[0-9]+)?"


class TorchValue:
    """Stands for a `torch.dtype` or a `torch.device` where torch is not imported. It is saved as what it stands for."""

    def __init__(self, kind: Literal["dtype", "device"], name: str) -> None:
        self.kind, self.name = kind, name

    def real(self) -> Any:
        """Itself if torch is not imported, or has no such value."""
        if (torch := sys.modules.get("torch")) is None:
            return self
        if self.kind == "dtype":
            found = vars(torch).get(self.name)  # `getattr` would import some submodules.
            return found if isinstance(found, torch.dtype) else self
        try:
            device = torch.device(self.name)
        except RuntimeError:
            return self
        return device if str(device) == self.name else self

    def __eq__(self, other: object) -> bool:
        theirs = other if isinstance(other, TorchValue) else _torch_value(other)
        return theirs is not None and (self.kind, self.name) == (theirs.kind, theirs.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"torch.{self.name}" if self.kind == "dtype" else self.name


class EnumMember:
    """Stands for a member of an enum, since a file may not make us import its class. It equals that member."""

    def __init__(self, class_name: str, name: str | None, value: Any) -> None:
        """A flag with no named bit has no name."""
        self.class_name, self.name, self.value = class_name, name, value

    def of(self, kind: type[enum.Enum]) -> enum.Enum | None:
        """By name, since `auto()` renumbers the members when one is added."""
        if self.name and self.name in kind.__members__:
            return kind[self.name]
        if not issubclass(kind, enum.Flag) or type(self.value) is not int:
            return None
        try:
            return flags if (flags := kind(self.value)).name == self.name else None
        except ValueError:
            return None

    def __eq__(self, other: object) -> bool:
        if (theirs := enum_member(other)) is None or (self.class_name, self.name) != (theirs.class_name, theirs.name):
            return False
        return self.name is not None or bool(self.value == theirs.value)

    def __hash__(self) -> int:
        return hash(self.name)  # As an enum's is.

    def __repr__(self) -> str:
        return f"<{self.class_name}.{self.name}: {self.value!r}>"


def enum_member(value: object) -> EnumMember | None:
    if isinstance(value, enum.Enum):
        return EnumMember(type(value).__name__, value.name, value.value)
    return value if isinstance(value, EnumMember) else None


def _torch_value(value: object) -> TorchValue | None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype):
        return TorchValue("dtype", str(value).removeprefix("torch."))
    return TorchValue("device", str(value)) if torch is not None and isinstance(value, torch.device) else None


def _numpy_dtype(value: object) -> np.dtype[Any] | None:
    """`np.float32` and `jnp.float32` are classes, which equal their dtypes."""
    if isinstance(value, type) and type(value).__module__.startswith("jax."):
        value = getattr(value, "dtype", None)
    elif isinstance(value, type):
        value = next((dtype.numpy for dtype in DTYPES.values() if dtype.numpy.type is value), None)
    return value if isinstance(value, np.dtype) and value.isnative else None


def encode_value(value: Any) -> tuple[str, Any] | None:
    """The tag, and the body as a tree. None for any other value."""
    if named := value if isinstance(value, TorchValue) else _torch_value(value):
        return f"${named.kind}", ["torch", named.name]
    if (theirs := _numpy_dtype(value)) is not None:
        return ("$dtype", ["numpy", dtype.name]) if (dtype := from_numpy(theirs)) else None
    if member := enum_member(value):
        return "$enum", [member.class_name, member.name, member.value]
    if isinstance(value, range):
        return "$range", [value.start, value.stop, value.step]
    if isinstance(value, io.BytesIO) and not value.closed:
        return "$bytesio", [base64.b64encode(value.getvalue()).decode(), value.tell()]
    return _encode_time(value) if isinstance(value, datetime.date | datetime.time | datetime.timedelta) else None


def _encode_time(value: Any) -> tuple[str, Any] | None:
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # Those of pandas would be lost.
        return None
    if isinstance(value, datetime.timedelta):
        return "$timedelta", [value.days, value.seconds, value.microseconds]
    if not isinstance(value, datetime.datetime | datetime.time):
        return "$date", datetime.date.isoformat(value)
    kind: Any = datetime.datetime if isinstance(value, datetime.datetime) else datetime.time
    zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)  # zoneinfo's, or pytz's.
    return f"${kind.__name__}", [kind.isoformat(value), value.fold, zone if type(zone) is str else None]


def decode_value(tag: str, body: Any) -> Any:
    """From a body that is decoded already. Raises `ValueError` or the like for a bad node."""
    match tag, body:
        case "$dtype", ["numpy", str(name)]:
            return DTYPES[name].numpy
        case "$dtype", ["torch", str(name)] if re.fullmatch("[a-z0-9_]+", name):
            return TorchValue("dtype", name).real()
        case "$device", ["torch", str(name)] if re.fullmatch(_DEVICE, name):
            return TorchValue("device", name).real()
        case "$enum", [str(class_name), str() | None as name, value]:
            return EnumMember(class_name, name, value)
        case "$range", [_, _, _] if _are_integers(*body):
            return range(*body)
        case "$bytesio", [str(text), position] if _are_integers(position):
            buffer = io.BytesIO(base64.b64decode(text, validate=True))
            buffer.seek(position)
            return buffer
        case "$timedelta", [_, seconds, micro] if _are_integers(*body) and 0 <= seconds < 86400 and 0 <= micro < 10**6:
            return datetime.timedelta(*body)
        case "$date", str() if re.fullmatch(_DAY, body):
            return datetime.date.fromisoformat(body)
        case "$datetime", [str(text), fold, str() | None as zone] if re.fullmatch(f"{_DAY}T{_CLOCK}", text):
            return _in_zone(datetime.datetime.fromisoformat(text), fold, zone)
        case "$time", [str(text), fold, str() | None as zone] if re.fullmatch(_CLOCK, text):
            return _in_zone(datetime.time.fromisoformat(text), fold, zone)
    raise ValueError(f"bad {tag} node")


def _are_integers(*values: object) -> bool:
    return all(type(value) is int for value in values)


def _in_zone(moment: Any, fold: object, key: str | None) -> Any:
    """The saved offset stands if this machine lacks the zone, or has other rules for it."""
    if not _are_integers(fold):
        raise ValueError("bad fold")
    moment = moment.replace(fold=fold)
    if key is None or key not in _zones():
        return moment
    import zoneinfo

    zoned = moment.replace(tzinfo=zoneinfo.ZoneInfo(key))
    return zoned if zoned.utcoffset() == moment.utcoffset() else moment


@functools.cache
def _zones() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()
