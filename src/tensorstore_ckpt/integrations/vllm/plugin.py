"""The entry point, which every process of vLLM calls. So it imports nothing that reads a checkpoint."""

from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader import register_model_loader

from .loader import NAME, TsckptLoader


def register() -> None:
    register_model_loader(NAME)(TsckptLoader)
    WeightTransferEngineFactory.register_engine(NAME, f"{__package__}.transfer", "TsckptTransfer")
