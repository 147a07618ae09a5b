"""The containers and values of the standard library and of configurations that a state may hold."""

from __future__ import annotations

import argparse
import datetime
import functools
import io
import pathlib
import types
import zoneinfo
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

from .builder import Builder, Maker
from .graph import Call, Name, name_of, typed
from .unknown import Unknown, UnreadableError

_ATTRIBUTE_DICTS = (
    *("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"),
    *("lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing"),
)
_zone_names = functools.cache(zoneinfo.available_timezones)


def from_arguments(function: Callable[..., Any], *kinds: type) -> Maker:
    """A maker that calls `function` with the arguments, which must be of these types if any are given."""

    def make(builder: Builder, call: Call) -> Any:
        arguments = map(builder.known, call.arguments)
        return function(*([typed(argument, *kinds) for argument in arguments] if kinds else arguments))

    return make


def attribute_nodes(state: Any) -> list[Any]:
    """The names and values in turn, of a state that is a dict, or a pair of that and the slots."""
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    nodes = []
    for part in parts:
        match part:
            case Call(Name("builtins.dict"), ()):
                nodes += part.entries
            case _ if part is not None:
                raise TypeError
    return nodes


def _entries(builder: Builder, call: Call) -> list[tuple[Any, Any]]:
    match call.arguments:
        case ():
            given = []
        case (list(pairs),):  # As Python 2 wrote an OrderedDict.
            given = [node for pair in pairs for node in _pair(pair)]
        case (Call() as other,):
            return [*typed(builder.known(other), dict, OrderedDict).items(), *builder.entries(call.entries)]
        case _:
            raise TypeError
    return builder.entries(given + call.entries)


def _pair(pair: Any) -> Any:
    if len(typed(pair, list, tuple)) != 2:
        raise TypeError
    return pair


def _attributes(builder: Builder, call: Call) -> dict[str, Any]:
    """The node of each by its name, so that only those that count are built."""
    nodes = attribute_nodes(call.state)
    builder.spend(len(nodes))
    return {name: node for name, node in zip(nodes[::2], nodes[1::2], strict=True) if type(name) is str}


def _ordered_dict(builder: Builder, call: Call) -> Any:
    ordered: Any = OrderedDict(_entries(builder, call))
    if "_metadata" in (attributes := _attributes(builder, call)):  # The module versions of a state_dict.
        ordered._metadata = builder.build(attributes["_metadata"])
    return ordered


def _held_in(name: str) -> Maker:
    """For a class that only wraps the plain value in one of its attributes."""

    def make(builder: Builder, call: Call) -> Any:
        if name not in (attributes := _attributes(builder, call)):
            raise TypeError
        return builder.known(attributes[name])

    return make


def _omegaconf(name: str) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        value = _held_in(name)(builder, call)
        if type(value) is str and ("${" in value or value == "???"):  # Its meaning is not its text.
            raise UnreadableError(f"the OmegaConf expression {value!r:.100}")
        return value

    return make


def _default_dict(builder: Builder, call: Call) -> dict[Any, Any]:
    """As in `save`, its factory is not kept."""
    return dict(builder.entries(call.entries))


def _items(call: Call) -> list[Any]:
    match call.arguments:
        case ():
            return call.items
        case (list(given) | tuple(given),):
            return [*given, *call.items]
    raise TypeError


def _set(kind: type) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        members = [builder.key(node) for node in _items(call)]
        for member in members:
            if type(member) is Unknown:
                raise UnreadableError(f"a set of {member.description}")
        return kind(members)

    return make


def _deque(builder: Builder, call: Call) -> deque[Any]:
    given, longest = call.arguments + ((), None)[len(call.arguments) :]
    return deque(map(builder.build, [*typed(given, list, tuple), *call.items]), typed(longest, int, type(None)))


def _namespace(kind: type) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        namespace = kind()
        vars(namespace).update(builder.entries(attribute_nodes(call.state)))
        return namespace

    return make


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    """Protocol 2 has no bytes, and spells them as text. Given a number, `bytes` itself would take that much memory."""
    if type(data) is str and encoding in ("latin1", "latin-1", "utf-8"):
        return data.encode(encoding)
    return bytes(typed(data, bytes))


def _bytes_io(builder: Builder, call: Call) -> io.BytesIO:
    data, position, _ = typed(builder.build(call.state), tuple)
    buffer = io.BytesIO(typed(data, bytes))
    buffer.seek(typed(position, int))
    return buffer


def _moment(kind: Any) -> Maker:
    def make(builder: Builder, call: Call) -> Any:
        packed, *zones = call.arguments
        data = typed(builder.known(packed), bytes, str)  # It is text if Python 2 wrote it.
        moment = kind(data.encode() if type(data) is str else data, *[_zone(builder, zone) for zone in zones[:1]])
        return moment.replace()  # Python checks little of the packed form, and this checks every field.

    return make


def _zone(builder: Builder, node: Any) -> datetime.tzinfo:
    """A zone is a value only inside a time."""
    match name_of(typed(node, Call).callee), node.arguments:
        case "datetime.timezone", (offset, *_):
            return datetime.timezone(builder.known(offset))
        case "zoneinfo.ZoneInfo._unpickle", (str(key), _) if key in _zone_names():
            return zoneinfo.ZoneInfo(key)
    raise UnreadableError("a time in a zone that we do not know")


MAKERS: dict[str, Maker] = {
    "builtins.dict": lambda builder, call: dict(_entries(builder, call)),
    "builtins.list": lambda builder, call: builder.build(_items(call)),
    "builtins.tuple": lambda builder, call: builder.build(tuple(_items(call))),
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "builtins.bytes": from_arguments(_bytes),
    "builtins.bytearray": from_arguments(_bytes),
    "_codecs.encode": from_arguments(_bytes),
    "builtins.str": from_arguments(str, str),
    "builtins.int": from_arguments(int, int),
    "builtins.float": from_arguments(float, float),
    "builtins.complex": from_arguments(complex, float, int),
    "builtins.range": from_arguments(range, int),
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda builder, call: Counter(dict(_entries(builder, call))),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "collections.UserDict": _held_in("data"),
    "omegaconf.dictconfig.DictConfig": _omegaconf("_content"),
    "omegaconf.listconfig.ListConfig": _omegaconf("_content"),
    "argparse.Namespace": _namespace(argparse.Namespace),
    "types.SimpleNamespace": _namespace(types.SimpleNamespace),
    "_io.BytesIO": _bytes_io,
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": from_arguments(datetime.timedelta, int),
}
MAKERS |= {f"{module}.AttributeDict": MAKERS["builtins.dict"] for module in _ATTRIBUTE_DICTS}
MAKERS |= {
    f"omegaconf.nodes.{kind}Node": _omegaconf("_val")
    for kind in ("Any", "String", "Integer", "Float", "Boolean", "Bytes", "Path", "Enum")
}
MAKERS["flax.core.frozen_dict.FrozenDict"] = MAKERS["builtins.dict"]
MAKERS |= {
    f"{module}.{pure}{flavour}Path": from_arguments(kind, str)
    for module in ("pathlib", "pathlib._local")
    for pure in ("", "Pure")
    for flavour, kind in (("Posix", pathlib.PurePosixPath), ("Windows", pathlib.PureWindowsPath))
}
