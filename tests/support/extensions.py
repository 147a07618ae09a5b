"""The C extensions under test: as installed, or as `make sanitize` built them."""

import contextlib
import importlib
import importlib.util
import os

import pytest


def load_extension(name):
    if folder := os.environ.get("SANITIZED_EXTENSIONS"):
        return importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, f"{folder}/{name}.so"))
    if importlib.util.find_spec(f"tensorstore_ckpt.codecs.{name}") is None and not os.environ.get("CI"):
        pytest.skip("the C extension is not built")
    return importlib.import_module(f"tensorstore_ckpt.codecs.{name}")


# The levels of native/cpu.h.
VECTORS = ["portable", "AVX2", "AVX-512"]


@contextlib.contextmanager
def using_vectors(name, vectors):
    module, level = load_extension(name), VECTORS.index(vectors)
    try:
        if module.use_vectors(level) != level:
            pytest.skip(f"the CPU has no {vectors}")
        yield module
    finally:
        module.use_vectors(len(VECTORS))
