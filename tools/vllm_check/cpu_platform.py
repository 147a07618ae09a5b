"""A vLLM platform for an x86 machine with no GPU, on the kernels that `environment.py` compiles.

vLLM's own CPU build for x86 needs triton-cpu and oneDNN's source, and neither is a package. Its runner for other
processors needs neither, so this platform selects that one. Nothing of vLLM's loading, scheduling or serving changes.
"""

import sys
from pathlib import Path

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PortableCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(Path(sys.prefix, "vllm_cpu_kernels.so"))
