"""The sample of a published folder."""

from __future__ import annotations

import hashlib
import itertools
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

import tensorstore_ckpt as tc

VERSIONS = range(1, 6)
CONFIG = '{"model_type": "sample"}\n'


def state_at(version: int) -> dict[str, Any]:
    """From one version to the next, `moving` gets residuals, `frozen` stays the same and `count` is stored whole."""
    moving, frozen = np.frombuffer(hashlib.shake_128(b"published").digest(2400), "<u2").reshape(2, 20, 30).copy()
    for step in range(2, version + 1):
        moving.reshape(-1)[step :: 40 + step] += step**4
    return {"moving": moving.view(ml_dtypes.bfloat16), "frozen": frozen, "count": np.array(version)}


def write(folder: Path) -> None:
    """With fixed times and write ids, so that running the script again changes nothing."""
    calls = itertools.count()
    with (
        tempfile.TemporaryDirectory() as model,
        mock.patch("os.urandom", lambda size: hashlib.shake_128(b"%d" % next(calls)).digest(size)),
        mock.patch("time.strftime", return_value="2026-01-01T00:00:00Z"),
        mock.patch("time.time", return_value=1767225600.0),
    ):
        Path(model, "config.json").write_text(CONFIG)
        with tc.Publisher(folder, full_every=3, model_files=model, chunk_size=600) as publisher:
            for version in VERSIONS:
                publisher.publish(state_at(version), {"trainer_step": 10 * version})
    (folder / ".tsckpt.lock").unlink()
