"""The C extensions under test: as installed, or as `make sanitize` built them."""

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
