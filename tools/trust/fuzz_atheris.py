"""One target under atheris: `python -m tools.trust.fuzz_atheris TARGET CORPUS [libFuzzer's flags]`.

With a file in place of the corpus's folder, it repeats a finding.
"""

from __future__ import annotations

import importlib.util
import os
import random
import sys
from pathlib import Path

import atheris

for name in ("_frames", "_residual") if "SANITIZED_EXTENSIONS" in os.environ else ():
    spec = importlib.util.spec_from_file_location(name, f"{os.environ['SANITIZED_EXTENSIONS']}/{name}.so")
    sys.modules[f"tensorstore_ckpt.codecs.{name}"] = importlib.util.module_from_spec(spec)

with atheris.instrument_imports(include=["tensorstore_ckpt"]):
    from .fuzz_targets import TARGETS, cut_off_the_network
    from .states import import_the_library

    import_the_library()


def main() -> None:
    cut_off_the_network()
    name, corpus = sys.argv.pop(1), Path(sys.argv[1])
    target = TARGETS[name](corpus.parent)
    for number, seed in enumerate(target.seeds if corpus.is_dir() else ()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        chooser = random.Random(seed)
        if target.mutate and chooser.random() < 0.8:
            return (data[:1] + target.mutate(data[1:], chooser))[:most]
        return atheris.Mutate(data, most)

    atheris.Setup(sys.argv, target.accepts, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
