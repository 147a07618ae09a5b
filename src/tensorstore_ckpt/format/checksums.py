"""The format's hash functions. Each reads a contiguous buffer in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import fastcrc
import xxhash

# bytes, a memoryview, or a one-dimensional uint8 array.
Bytes: TypeAlias = Any

crc32c: Callable[[Bytes], int] = fastcrc.crc32.iscsi
zip_crc32: Callable[[Bytes, int], int] = fastcrc.crc32.iso_hdlc
digest: Callable[[Bytes], bytes] = xxhash.xxh3_128_digest
