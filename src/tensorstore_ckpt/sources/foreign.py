"""Says what a file is when we cannot read it."""

from __future__ import annotations

import codecs

from ..errors import CheckpointError, UnsupportedError
from ..storage.files import File, cut_short

_RESAVE = "Load it with its own library and pass the state to tensorstore_ckpt.save."
_SIGNATURES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`."),
    ((b"<!doctype", b"<html", b"<?xml"), "a web page, probably from a failed download", "Download it again."),
    (b"pk\x03\x04", "a ZIP archive that is not ours, perhaps from torch.save or numpy.savez", _RESAVE),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle", _RESAVE),
    (b"\x93numpy", "a NumPy .npy file", _RESAVE),
    (b"gguf", "a GGUF file", _RESAVE),
    ((b"\x1f\x8b", b"\x28\xb5\x2f\xfd"), "a compressed file", "Decompress it first."),
)


def unreadable(file: File) -> CheckpointError:
    head = file.head()
    if len(head) < 4 and b"PK\x03\x04".startswith(head):
        return cut_short(file.label, f"it has {file.size} bytes")
    for signature, what, remedy in _SIGNATURES:
        if head.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith(signature):
            return UnsupportedError(f"{file.label!r} is {what}. {remedy}")
    return UnsupportedError(f"{file.label!r} is not a checkpoint in any format that we read. Check the path.")
