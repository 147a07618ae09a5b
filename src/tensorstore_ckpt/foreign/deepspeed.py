"""DeepSpeed's ZeRO checkpoints."""

from __future__ import annotations

from collections.abc import Collection


def detects_folder(names: Collection[str]) -> bool:
    return False
