"""The entry point, which every process of vLLM calls. So it imports nothing that reads a checkpoint."""

import logging
from functools import cache


# vLLM may call it again, and refuses a backend's name the second time.
@cache
def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from .loader import NAME, TsckptLoader
    except ImportError as error:
        # Whoever runs an older vLLM may have this package for something else.
        logging.getLogger("vllm.tsckpt").debug("The format 'tsckpt' needs vLLM 0.36.0. %s", error)
        return
    register_model_loader(NAME)(TsckptLoader)
    WeightTransferEngineFactory.register_engine(NAME, f"{__package__}.transfer", "TsckptTransfer")
