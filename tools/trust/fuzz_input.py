"""What a fuzzer is given."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import NamedTuple


class Variant(NamedTuple):
    seed: bytes
    parse: Callable[[bytes], bool]


class Target(NamedTuple):
    """The first byte of an input picks the variant."""

    variants: list[Variant]
    # Changes an input and keeps its syntax.
    mutate: Callable[[bytes, random.Random], bytes] | None = None

    @property
    def seeds(self) -> list[bytes]:
        return [bytes([number]) + variant.seed for number, variant in enumerate(self.variants)]

    def accepts(self, data: bytes) -> bool:
        return bool(data) and self.variants[data[0] % len(self.variants)].parse(data[1:])
