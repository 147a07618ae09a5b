"""Compressed, checksummed, lazily readable checkpoints for machine learning.

The names in `__all__` are the public interface. Every submodule is private.
"""

from .errors import (
    BaseMismatchError,
    CheckpointError,
    CheckpointWarning,
    CorruptError,
    NotFoundError,
    ReplacedError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from .operations.apply import apply
from .operations.convert import convert
from .operations.diff import DiffReport, diff
from .operations.verify import VerifyReport, verify
from .reading.checkpoint import Checkpoint, open
from .reading.load import load, loads
from .reading.tensor import Tensor
from .rules import Rule
from .version import __version__
from .writing.save import dumps, save
from .writing.session import SaveReport
from .writing.writer import Writer

__all__ = [
    "BaseMismatchError",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "CorruptError",
    "DiffReport",
    "NotFoundError",
    "ReplacedError",
    "Rule",
    "SaveReport",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "UsageError",
    "VerifyReport",
    "Writer",
    "__version__",
    "apply",
    "convert",
    "diff",
    "dumps",
    "load",
    "loads",
    "open",
    "save",
    "verify",
]
