"""`adapter_config.json`: the settings that decide a merge, and refusal of the variants that we do not compute."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import msgspec

from ...errors import CheckpointError, CorruptError, UnsupportedError, UsageError, suggestion
from ...foreign.model_files import ADAPTER_CONFIG

# Settings that matter only in training, or that the adapter's tensors already show.
_IRRELEVANT = (
    *("auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "modules_to_save"),
    *("peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules"),
)
# PEFT's variants. Any other key that is switched on is refused too, since it may be a newer one.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "corda_config", "layer_replication", "loftq_config", "lora_bias"),
    *("megatron_config", "target_parameters", "trainable_token_indices", "use_dora", "use_qalora"),
)
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_USE_PEFT = "Merge it with PEFT's merge_and_unload, and save the result."


class LoraConfig(msgspec.Struct):
    r: int
    lora_alpha: float
    peft_type: str = "LORA"
    task_type: str | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _for_module(patterns: dict[str, Any] | None, module: str, otherwise: float) -> float:
    """PEFT takes the first regular expression that fits the end of the module's name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return float(value)
        except re.error as error:
            raise UsageError(f"The pattern {pattern!r} in {ADAPTER_CONFIG} is invalid: {error}. Mend it.") from None
    return otherwise


def parse_config(text: str, label: str) -> LoraConfig:
    where = f"The {ADAPTER_CONFIG} of {label!r}"
    try:
        document = json.loads(text)
        settings = msgspec.convert(document, dict[str, Any])
        if settings.get("peft_type", "LORA") != "LORA":
            raise UnsupportedError(f"{label!r} is a {settings['peft_type']} adapter, not a LoRA. {_USE_PEFT}")
        _check_keys(settings, where)
        config = msgspec.convert(settings, LoraConfig)
    except CheckpointError:
        raise
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise CorruptError(f"{where} is invalid: {error}. Mend it, or save the adapter again.") from None
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{where} has init_lora_weights={config.init_lora_weights!r}, which changes the base. {_USE_PEFT}"
        )
    return config


def _check_keys(settings: dict[str, Any], where: str) -> None:
    """A key that is switched off changes nothing, and a newer PEFT writes many such."""
    allowed = (*LoraConfig.__struct_fields__, *_IRRELEVANT)
    for key, value in settings.items():
        if value and key not in allowed:
            if key not in _VARIANTS and (hint := suggestion(key.lower(), (*allowed, *_VARIANTS), "")):
                raise UsageError(f"{where} has the unknown key {key!r}. {hint} If it is a newer variant: {_USE_PEFT}")
            raise UnsupportedError(f"{where} sets {key}, a variant that we do not compute. {_USE_PEFT}")
