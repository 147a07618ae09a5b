"""The optional C extensions. Everything else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

HEADERS = sorted(glob("src/tensorstore_ckpt/codecs/native/*.h"))
EXTENSIONS = [
    Extension(
        "tensorstore_ckpt.codecs._residual",
        ["src/tensorstore_ckpt/codecs/_residual.c"],
        depends=HEADERS,
        extra_compile_args=["-O3", "-fvisibility=hidden"],
        py_limited_api=True,
        optional=True,  # With no compiler the NumPy version takes over.
    ),
    Extension(
        "tensorstore_ckpt.codecs._frames",
        sorted(glob("src/tensorstore_ckpt/codecs/native/*.c")),
        depends=HEADERS,
        extra_compile_args=["-O3", "-fvisibility=hidden"],
        py_limited_api=True,
        optional=True,  # With no compiler the zstd and Blosc libraries take over.
    ),
]

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # A free-threaded Python does not have this ABI.
    setup()
else:
    setup(ext_modules=EXTENSIONS, options={"bdist_wheel": {"py_limited_api": "cp311"}})
