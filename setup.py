"""The optional C extension. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "tensorstore_ckpt.codecs._residual",
            ["src/tensorstore_ckpt/codecs/_residual.c"],
            extra_compile_args=["-O3"],
            py_limited_api=True,
            optional=True,  # With no compiler the NumPy version takes over.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
