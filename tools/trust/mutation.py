"""Changes to an input. Those of JSON and of pickles keep the syntax, and so reach the checks behind the parser."""

from __future__ import annotations

import json
import pickle
import pickletools
import random
from collections.abc import Iterator
from typing import Any

from .forging import text_of

_NUMBERS = (0, 1, 2, 3, 127, 255, 256, 2**30, 2**31 - 1, 2**32 - 1, 2**53, 2**63, 2**64 - 1)
_WORDS = (
    *("", "\n", "0", "a/b", "..", "ª", "a", "class", "__class__", "__dict__", "_metadata", "items", "name", "$str"),
    *("auto", "lz4", "zstd", "zlib", "bytes", "none", "chunks", "shards", "flat", "blob", "grouped", "shard"),
    *("bool", "int4", "int64", "uint32", "float64", "bfloat16", "complex32", "complex128", "float8_e8m0fnu"),
    *("packed", "coo", "key", "quantized", "delta", "encoding", "base", "residual"),
    *("$tensor", "$dict", "$ordered", "$counter", "$namespace", "$tuple", "$namedtuple", "$set", "$frozenset"),
    *("$int", "$float", "$complex", "$scalar", "$bytes", "$path"),
)
_VALUES = (None, True, -1, 1.5, [], {}, {"$tensor": 0}, {"$str": "7aCA"}, {"$int": "f" * 4000}, *_NUMBERS)


def mutate_bytes(data: bytes, chooser: random.Random) -> bytes:
    # Headers and locators lie at the ends.
    near_an_end = chooser.randrange(-24, 24) % max(1, len(data))
    at, width = chooser.choice((near_an_end, chooser.randrange(len(data) + 1))), chooser.choice((1, 1, 2, 4, 8))
    old = int.from_bytes(data[at : at + width], "little")
    new = chooser.choice((old ^ 1 << chooser.randrange(8 * width), old + 1, old - 1, chooser.choice(_NUMBERS)))
    word = (new % 256**width).to_bytes(width, "little")
    return data[:at] + chooser.choices((word + data[at + width :], word + data[at:], b""), (18, 1, 1))[0]


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def mutate_json(text: bytes, chooser: random.Random) -> bytes:
    try:
        root = [json.loads(text)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return text
    (parent, key), (other, other_key) = chooser.choice(places), chooser.choice(places)
    value, copied = parent[key], json.loads(json.dumps(other[other_key]))
    match chooser.randrange(7):
        case 0 if parent is not root:
            del parent[key]
        case 1 if isinstance(parent, dict):
            parent[chooser.choice(_WORDS)] = parent.pop(key)
        case 1 if parent is not root:
            parent.insert(key, value)
        case 2:
            parent[key] = copied
        case 3:
            parent[key] = chooser.choice(_VALUES)
        case _ if type(value) is int:
            parent[key] = chooser.choice((value + 1, value - 1, 2 * value, chooser.choice(_NUMBERS)))
        case _:
            parent[key] = chooser.choice(_WORDS)
    return text_of(root[0])


def mutate_pickle(data: bytes, chooser: random.Random) -> bytes:
    """One instruction gives way to a value or to another instruction, or is followed by its replacement."""
    try:
        instructions = list(pickletools.genops(data))
    except (ValueError, MemoryError, OverflowError):
        return mutate_bytes(data, chooser)
    ends = [*(start for _, _, start in instructions[1:]), len(data)]
    # A frame is optional, and its length would no longer hold.
    parts = [data[start:end] for (code, _, start), end in zip(instructions, ends, strict=True) if code.name != "FRAME"]
    at, value = chooser.randrange(len(parts)), chooser.choice((None, True, -1, 1.5, "", b"a", (), [], {}, *_NUMBERS))
    literal = pickletools.optimize(pickle.dumps(value, 3))[2:-1]
    earlier = pickle.BINGET + bytes([chooser.randrange(64)])
    parts[at] = chooser.choice(
        (literal, chooser.choice(parts), parts[at] + pickle.POP + literal, parts[at] + pickle.POP + earlier)
    )
    return b"".join(parts)
