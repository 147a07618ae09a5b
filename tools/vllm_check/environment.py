"""Installs vLLM's release, and this checkout, into the virtual environment whose Python runs this file.

With an NVIDIA driver that is a plain install. Without one, the CUDA libraries are left out, and those of vLLM's CPU
kernels that a dense model needs are compiled, unchanged, from the sdist of the same release.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

VERSION = "0.36.0"
ROOT = Path(__file__).parents[2]
KERNELS = Path(sys.prefix, "vllm_cpu_kernels.so")
SITE = Path(sysconfig.get_path("purelib"))
_FOR_GPUS_OR_MEDIA = (
    *("torchaudio", "torchcodec", "PyNvVideoCodec", "flashinfer", "tilelang", "nvidia", "nvtx", "fastsafetensors"),
    *("instanttensor", "quack", "tokenspeed", "humming"),
)
# The slowest comes first.
_SOURCES = (
    *("cpu_attn", "torch_bindings", "utils", "cpu_isa", "activation", "layernorm", "pos_encoding", "block_table"),
    *("input_batch", "sampling_kernels", "spec_decode_utils"),
)


def _run(*command: str | Path, **variables: str) -> str:
    return subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def _pip(*arguments: str | Path, **variables: str) -> None:
    _run(sys.executable, "-m", "pip", "--quiet", *arguments, **variables)


def _install_without_cuda() -> None:
    _pip("install", "--no-deps", f"vllm=={VERSION}")
    needed = [line for line in metadata.requires("vllm") or () if not line.startswith(_FOR_GPUS_OR_MEDIA)]
    _pip("install", "--no-warn-conflicts", *(line for line in needed if "extra ==" not in line))


def _download_source(folder: Path) -> Path:
    # pip runs the sdist's setup.py for its metadata.
    _pip("install", "--no-warn-conflicts", "setuptools-scm", "setuptools-rust", "wheel")
    options = ("--no-deps", "--no-binary", "vllm", "--no-build-isolation", "--dest", folder)
    _pip("download", *options, f"vllm=={VERSION}", VLLM_TARGET_DEVICE="empty", VLLM_VERSION_OVERRIDE=VERSION)
    with tarfile.open(folder / f"vllm-{VERSION}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"vllm-{VERSION}/csrc"


def _compile(source: Path, name: str, folder: Path) -> Path:
    headers = (source, SITE / "torch/include", SITE / "torch/include/torch/csrc/api/include")
    flags = ["-c", "-O1", "-std=c++20", "-fPIC", "-fopenmp", "-w", f"-I{sysconfig.get_path('include')}"]
    flags += [f"-I{path}" for path in headers]
    flags += ["-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"]
    # With these the bindings would offer the kernels that need oneDNN.
    flags += [] if name == "torch_bindings" else ["-mavx2", "-mf16c", "-mfma"]
    _run("g++", *flags, source / f"cpu/{name}.cpp", "-o", folder / f"{name}.o")
    return folder / f"{name}.o"


def _link(objects: list[Path]) -> None:
    """The bindings also name kernels that were not compiled, such as Mamba's. A call of one aborts."""
    libraries = SITE / "torch/lib"
    draft = objects[0].with_name("draft.so")
    command = ["g++", "-shared", "-fopenmp", *objects, f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    command += ["-ltorch", "-ltorch_cpu", "-lc10"]
    _run(*command, "-o", draft)
    report = subprocess.run(["ldd", "-r", draft], capture_output=True, text=True)
    lines = (report.stdout + report.stderr).splitlines()
    absent = {line.split()[2] for line in lines if line.startswith("undefined symbol: _Z")}
    stubs = draft.with_name("absent.cpp")
    stubs.write_text("".join(f'extern "C" void {name}() {{ __builtin_abort(); }}\n' for name in absent))
    _run(*command, "-fPIC", stubs, "-o", KERNELS)


def _build_kernels() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = _download_source(folder)
        _run(sys.executable, source / "cpu/generate_cpu_attn_dispatch.py")
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            _link(list(pool.map(lambda name: _compile(source, name, folder), _SOURCES)))


def _declare_cpu_platform() -> None:
    info = SITE / "vllm_check-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-check\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_check = tools.vllm_check:cpu_platform_name\n")


def _install_checkout() -> None:
    """From a copy, since pip builds in the folder that it is given."""
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(ROOT / "src", Path(name, "src"), ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
        for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
            shutil.copy(ROOT / file, name)
        _pip("install", "--no-warn-conflicts", f"{name}[remote]", "pytest", "boto3", "hypothesis")


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("This installs several GB into the Python that runs it. Run `make vllm`.")
    if shutil.which("nvidia-smi"):
        _pip("install", f"vllm=={VERSION}")
    elif not KERNELS.exists():
        _install_without_cuda()
        _build_kernels()
        _declare_cpu_platform()
    _install_checkout()


if __name__ == "__main__":
    main()
