"""The setups whose steps would not resume. They are refused before training starts."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled

from ...errors import UnsupportedError
from .weights import has_named_base

# Were one of these missing, the Trainer would pass over its override, and save or resume wrongly in silence.
_OVERRIDDEN = ("_init_training_state", "_run_epoch", "_save_checkpoint")


def refuse_unsupported(trainer: Any, trial: Any = None) -> None:
    if absent := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} lacks {', '.join(absent)}. "
            "Run `pip install 'transformers==5.27.*'`."
        )
    args, model = trainer.args, trainer.model
    is_fsdp1 = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    is_split = trainer.is_distributed_loading_by_transformers or is_sagemaker_mp_enabled()
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP before version 2 (fsdp_config={'version': 2} works)": is_fsdp1 or trainer.is_fsdp_xla_enabled,
        "a model that a DistributedConfig or SageMaker has sharded": is_split,
        f"the random state of {args.device.type!r} devices": args.device.type not in ("cpu", "cuda"),
        "a quantized model that is not the frozen base of an adapter": is_quantized and not has_named_base(model),
        "a layerwise or LOMO optimizer, which hides its state": "layerwise" in args.optim or "lomo" in args.optim,
        "a quantized optimizer under FSDP": trainer.is_fsdp_enabled and args.optim.endswith("bit"),
        "use_adaptive_entropy, which TRL saves apart": getattr(trainer, "use_adaptive_entropy", False),
        "a hyperparameter search": trial is not None,
        "auto_find_batch_size, which restarts the run": args.auto_find_batch_size,
        "enable_jit_checkpoint (checkpoint_options={'handle_sigterm': True} replaces it)": args.enable_jit_checkpoint,
        "pushing checkpoints to the Hub (hub_strategy='end' works)": args.push_to_hub and args.hub_strategy != "end",
    }
    if found := [setup for setup, present in setups.items() if present]:
        raise UnsupportedError(
            f"{type(trainer).__name__} does not handle {' or '.join(found)}. "
            "Train without it, or with the stock Trainer."
        )
