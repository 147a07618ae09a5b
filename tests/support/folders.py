"""Helpers for tests of whole folders."""

import tensorstore_ckpt as tc
from tensorstore_ckpt.operations.summary import checkpoint_summary
from tensorstore_ckpt.reading.checkpoint import opened


def contents(folder):
    """Each file's bytes, and None for each folder."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: None if path.is_dir() else path.read_bytes() for name, path in found.items()}


def carried(path):
    """The size of each file that a checkpoint holds outside its metadata."""
    with opened(path) as source:
        return checkpoint_summary(source).get("files", {})


def there_and_back(folder, **options):
    packed, back = folder.with_name(f"{folder.name}.tsckpt"), folder.with_name(f"{folder.name}-back")
    tc.convert(folder, packed, **options)
    assert tc.verify(packed)
    tc.convert(packed, back, format="folder")
    return back
