"""The only place that unpickles values: `torch.load(weights_only=True)`, with a few more harmless types."""

from __future__ import annotations

import argparse
import functools
import io
import pathlib
import pickle
import re
import threading
import types
import warnings
from typing import Any

import numpy as np

from ..errors import CheckpointError, CheckpointWarning, UnsupportedError, damaged, storage_error
from ..forks import after_fork
from ..storage.files import File, FileCursor, cut_short
from .unreadable import library, needs_code

# torch keeps one allow-list for the process, so two loads must not overlap.
_lock = threading.Lock()


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


# NumPy's own constructors would let a file make an array of pointers, so the file's names lead to these instead.
def _empty_array(*ignored: object) -> Any:
    return np.empty(0)


def _plain_dtype(code: str, *ignored: object) -> np.dtype[Any]:
    if not isinstance(code, str) or not re.fullmatch(r"[biufcSU][0-9]+", code):
        raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({code!r})")
    return np.dtype(code, False, True)


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if data else dtype.type()


def _allowed() -> dict[str, Any]:
    """What a file may name, and what it then gets."""
    allowed: dict[str, Any] = {
        "argparse.Namespace": argparse.Namespace,
        "types.SimpleNamespace": types.SimpleNamespace,
        "builtins.frozenset": frozenset,
        "builtins.bytes": bytes,
        "numpy.ndarray": _empty_array,
        "numpy.dtype": _plain_dtype,
    }
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed |= {f"{module}._reconstruct": _empty_array, f"{module}.scalar": _scalar}
    for module in ("pathlib", "pathlib._local"):
        allowed |= {f"{module}.{pure}PosixPath": pathlib.PurePosixPath for pure in ("", "Pure")}
        allowed |= {f"{module}.{pure}WindowsPath": pathlib.PureWindowsPath for pure in ("", "Pure")}
    for module in ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"):
        allowed[f"{module}.AttributeDict"] = dict
    allowed["pytorch_lightning.utilities.parsing.AttributeDict"] = dict
    # torch sets the state only of listed types. No pickle can spell a name with a line break, so none can call these.
    built: set[type] = {np.ndarray, *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU")}
    return allowed | {f"\n{kind.__name__}": kind for kind in built}


def _name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


@functools.cache
def _warn_of_old_torch(version: str) -> None:
    """Once, since a distributed checkpoint has a pickle for each shard. As an error, it refuses every time."""
    warnings.warn(
        f"Reading a pickle with torch {version}. Before 2.10, a crafted file can run code even with weights_only "
        "(CVE-2026-24747). Read only torch files that you trust, or run `pip install -U torch`.",
        CheckpointWarning,
        stacklevel=3,
    )


def load_weights(file: File, mapped: bool, device: str = "cpu", trusted: bool = False) -> Any:
    """On the device "meta", tensors come with no values. A `trusted` file is one that we have just written."""
    torch = library("torch", file.label)
    if torch.__version__ < "2.6":  # It compares as a version. Before that, a file could get round weights_only.
        raise UnsupportedError(
            f"{file.label!r} needs torch 2.6 or later to be read, and 2.10 to be read safely. "
            "Run `pip install -U torch`."
        )
    if torch.__version__ < "2.10" and not trusted:
        _warn_of_old_torch(str(torch.__version__))
    try:
        with _lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol|Sparse invariant|TypedStorage|ComplexHalf")
            # Leaving the block removes what it added, so it must add nothing that the user has allowed.
            present = set(map(_name, torch.serialization.get_safe_globals()))
            with torch.serialization.safe_globals([(v, name) for name, v in _allowed().items() if name not in present]):
                stream = file.path if mapped else io.BufferedReader(FileCursor(file))
                return torch.load(stream, map_location=device, weights_only=True, mmap=mapped)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise _restated(error, file.label) from None


def _restated(error: Exception, label: str) -> CheckpointError:
    text = str(error)
    if isinstance(error, OSError) and error.errno:
        return storage_error(error, f"read {label!r}")
    if isinstance(error, EOFError) or "unexpected EOF" in text:
        return cut_short(label, "it ends inside its data")
    remedy = "If you trust it, load it with torch.load(weights_only=False) and pass its state to tensorstore_ckpt.save."
    if found := re.search(r"GLOBAL (\S+)|but got <class '([^']+)'", text):
        return needs_code(label, found[1] or found[2], remedy)
    if re.search(r"Unsupported operand 149\b", text):  # The first instruction of protocols 4 and 5.
        return UnsupportedError(f"{label!r} is a pickle of a protocol that torch cannot load safely. {remedy}")
    reason = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__
    return damaged(label, f"torch cannot load it safely ({reason})")
