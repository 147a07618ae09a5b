"""The `id` of a checkpoint: a hash of its tensors that ignores container, codec and metadata."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from .checksums import digest
from .encodings import Encoding, dimensions_text
from .layout import Layout
from .paths import name_bytes


@functools.lru_cache(maxsize=1024)
def _heading(layout: Layout) -> bytes:
    return f"{layout.dtype}:{dimensions_text(layout.shape)}:{dimensions_text(layout.chunks)}\n".encode()


def array_hash(layout: Layout, chunk_digests: Iterable[bytes]) -> bytes:
    return digest(_heading(layout) + b"".join(chunk_digests))


def small_array_hashes(layouts: Iterable[Layout], digests: Iterable[bytes]) -> Iterable[bytes]:
    """`array_hash` for many of one chunk each."""
    return map(digest, map(operator.add, map(_heading, layouts), digests))


def checkpoint_id(names: Sequence[str], encodings: Iterable[Encoding | None], hashes: Iterable[bytes]) -> str:
    """For each tensor, `hashes` has those of its stored arrays, end to end."""
    texts = list(map(name_bytes, names))
    records = [
        b"%d:%b%b\n%b" % (len(text), text, encoding.identity().encode() if encoding else b"plain", joined)
        for text, encoding, joined in zip(texts, encodings, hashes, strict=True)
    ]
    return digest(b"".join(map(records.__getitem__, sorted(range(len(texts)), key=texts.__getitem__)))).hex()
