"""Writes spec/. The files of a released format version are frozen, and are left alone."""

from __future__ import annotations

import shutil
from pathlib import Path

from tensorstore_ckpt.format.manifest import FORMAT_VERSION

from . import invalid, valid
from .cases import Cases
from .schema import schema_text

SPEC = Path(__file__).parents[2] / "spec"
RELEASED_VERSIONS: tuple[int, ...] = ()


def main() -> None:
    (SPEC / "manifest.schema.json").write_text(schema_text())
    if FORMAT_VERSION not in RELEASED_VERSIONS:
        cases = Cases(SPEC / f"v{FORMAT_VERSION}")
        shutil.rmtree(cases.folder, ignore_errors=True)
        valid.write(cases)
        invalid.write(cases)
        cases.write_listing()


if __name__ == "__main__":
    main()
