"""The standard library's unpickler, made to record what a pickle asks for and to do none of it.

Dicts and sets are records too: to hash a crafted tuple can take for ever, or overflow the C stack.
"""

from __future__ import annotations

import _compat_pickle
import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from ...errors import CheckpointError, damaged
from ...storage.files import File, FileCursor, cut_short

_BUFFER_BYTES = 64 << 10
_LONGEST_NAME = 1000


@dataclasses.dataclass(frozen=True, slots=True)
class Name:
    """Of a class or a function, with its module."""

    text: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object: how it would be made, and what would then be put into it."""

    callee: Any
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    # Keys and values in turn.
    entries: list[Any] = dataclasses.field(default_factory=list)
    # Whether `__new__` makes it, and not a call. None if a helper does.
    is_new: bool | None = False


DICT, SET, FROZENSET = Name("builtins.dict"), Name("builtins.set"), Name("builtins.frozenset")
# Its one argument stands for something outside the pickle. No pickle can spell it, since it has no dot.
PERSISTENT = Name("persistent")


class Stream(io.BufferedReader):
    """A length in a damaged pickle may be any number, so it is checked before memory is taken."""

    def __init__(self, file: File) -> None:
        super().__init__(FileCursor(file), _BUFFER_BYTES)
        self.label, self.size = file.label, file.size

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= self.size or len(data := super().read(size)) < size:
            raise EOFError
        return data

    def readline(self, size: int | None = -1, /) -> bytes:
        if not (line := super().readline(size)).endswith(b"\n"):
            raise EOFError
        return line


class _Recorder(pickle._Unpickler):
    """The unpickler that is written in Python. That in C takes as much memory as an index into its memo says."""

    ids: list[Any]
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def find_class(self, module: str, name: str) -> Name:
        if len(module) + len(name) > _LONGEST_NAME:
            raise ValueError("a name is too long")
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))  # Protocol 2 has Python 2's.
        return Name(f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}")

    def persistent_load(self, pid: Any) -> Name | Call:
        match pid:  # The older layouts keep the source code of each module's class beside its name.
            case ("module", Name() as name, _, _) | (Name() as name, _, _):
                return name
        self.ids.append(pid)
        return Call(PERSISTENT, (pid,))

    def get_extension(self, code: int) -> None:
        self.stack.append(Name(f"copyreg.extension_{code}"))

    def _instantiate(self, callee: Any, arguments: list[Any]) -> None:
        self.stack.append(Call(callee, tuple(arguments)))

    def _decode_string(self, data: bytes) -> str | bytes:
        """Python 2 had one type for both."""
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    def _call(self, is_new: bool = False) -> None:
        if type(arguments := self.stack.pop()) is not tuple:
            raise ValueError("arguments that are no tuple")
        self.stack[-1] = Call(self.stack[-1], arguments, is_new=is_new)

    def _call_with_keywords(self) -> None:
        keywords, arguments = self.stack.pop(), self.stack.pop()
        self.stack[-1] = Call(Name("copyreg.__newobj_ex__"), (self.stack[-1], arguments, keywords))

    def _set_state(self) -> None:
        state = self.stack.pop()
        self._record().state = state

    def _record(self) -> Call:
        if type(record := self.stack[-1]) is not Call:
            raise ValueError("a change to what is no object")
        return record

    def _add_items(self, items: list[Any]) -> None:
        (self.stack[-1] if type(self.stack[-1]) is list else self._record().items).extend(items)

    def _add_entries(self, entries: list[Any]) -> None:
        if len(entries) % 2:
            raise ValueError("a key with no value")
        self._record().entries.extend(entries)

    def _marked(self, name: Name, add: Callable[[list[Any]], None]) -> None:
        contents = self.pop_mark()
        self.stack.append(Call(name))
        add(contents)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: lambda self: self._call(is_new=True),
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _set_state,
        pickle.APPEND[0]: lambda self: self._add_items([self.stack.pop()]),
        pickle.APPENDS[0]: lambda self: self._add_items(self.pop_mark()),
        pickle.ADDITEMS[0]: lambda self: self._add_items(self.pop_mark()),
        pickle.SETITEM[0]: lambda self: self._add_entries([self.stack.pop(-2), self.stack.pop()]),
        pickle.SETITEMS[0]: lambda self: self._add_entries(self.pop_mark()),
        pickle.EMPTY_DICT[0]: lambda self: self.stack.append(Call(DICT)),
        pickle.EMPTY_SET[0]: lambda self: self.stack.append(Call(SET)),
        pickle.DICT[0]: lambda self: self._marked(DICT, self._add_entries),
        pickle.FROZENSET[0]: lambda self: self._marked(FROZENSET, self._add_items),
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],  # A state keeps it as bytes anyway.
    }


def read_graph(stream: Stream, ids: list[Any] | None = None) -> Any:
    """The next pickle, as numbers, text, bytes, lists, tuples, names and calls. It may have cycles.

    Its persistent ids are added to `ids`.
    """
    recorder = _Recorder(stream)
    recorder.ids = [] if ids is None else ids
    try:
        return recorder.load()
    except (CheckpointError, MemoryError):
        raise
    except EOFError:
        raise cut_short(stream.label, "it ends inside a pickle") from None
    except Exception as error:  # Damaged bytes can raise anything.
        raise damaged(stream.label, f"its pickle is invalid ({type(error).__name__}: {error!s:.100})") from None


def typed(value: Any, *kinds: type) -> Any:
    """`TypeError` stands for a form that we do not know."""
    if type(value) not in kinds:
        raise TypeError
    return value


def name_of(node: Any) -> str | None:
    """What a node names. Before protocol 4, a member of a class is spelt as a call of `getattr`."""
    match node:
        case Name(text):
            return text
        case Call(Name("builtins.getattr"), (Name(owner), str(member))) if len(member) <= _LONGEST_NAME:
            return f"{owner}.{member}"
    return None


def unwrapped(call: Call) -> Call:
    """Protocols 0 and 1 make an instance through a helper."""
    match call:
        case Call(Name("copyreg._reconstructor"), (kind, base, value)):
            arguments = () if base == Name("builtins.object") else (value,)
            return dataclasses.replace(call, callee=kind, arguments=arguments, is_new=None if arguments else True)
        case Call(Name("copyreg.__newobj__"), (kind, *others)):
            return dataclasses.replace(call, callee=kind, arguments=tuple(others), is_new=True)
    return call
