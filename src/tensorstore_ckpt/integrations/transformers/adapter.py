"""A saved PEFT adapter: which base it asks for, and how it is put on one."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from ...errors import UnsupportedError, UsageError
from ...foreign.model_files import ADAPTER_CONFIG
from ...state.fit import FitReport, compare
from .frozen_base import LOADED_NAMES

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# With these, PEFT would import a module, or load another model or file, that the config names.
_LEADING_ELSEWHERE = ("megatron_config", "adapters", "shadow_model", "prompt_tuning_init_state_dict_path")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def on_disk_or_hub(name: Any, revision: str | None = None) -> Any:
    """As transformers reads the name of a model. Any other source stays as it is."""
    if not isinstance(name, str) or os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        return name
    return f"hf://{name}@{revision}" if revision else f"hf://{name}"


def _unwrapped(name: str) -> str:
    """Without the parts that PEFT's wrappers add to a name of the base."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)\b", "", name)


def _embedding_layers(base: Any) -> tuple[Any, ...]:
    """That of the input and that of the output. None stands for one that the model lacks."""
    if isinstance(base, transformers.PreTrainedModel):
        with contextlib.suppress(NotImplementedError):
            return base.get_input_embeddings(), base.get_output_embeddings()
    return None, None


class Adapter:
    def __init__(self, settings: dict[str, Any], weights: Mapping[str, Any], label: str, held: Iterable[str]) -> None:
        """`held` names the "parameters" of a Trainer's step, where a tied weight has all its names."""
        try:
            import peft
        except ImportError as error:
            raise UnsupportedError(f"{label!r} is a PEFT adapter ({error}). Run `pip install peft`.") from error
        for key in filter(settings.get, _LEADING_ELSEWHERE):
            raise UnsupportedError(
                f"The {ADAPTER_CONFIG} of {label!r} sets {key}, and what a file names is never run. If you trust it, "
                "convert it to a safetensors folder, and load that with PEFT."
            )
        self._peft: Any = peft
        self._weights, self._label = dict(weights), label
        try:
            self._config = self._peft.PeftConfig.from_peft_type(**settings | {"inference_mode": True})
        except Exception as error:  # Each method validates in its own way.
            raise UnsupportedError(
                f"PEFT {peft.__version__} refuses the {ADAPTER_CONFIG} of {label!r}. Upgrade PEFT. {error!r}"
            ) from error
        start = "base_model." if self._config.is_prompt_learning else "base_model.model."
        own = self._peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(self._config.peft_type)
        # What takes the place of the base's own tensors, by their names: modules_to_save, embeddings and tuned norms.
        bare = {name.replace(".ln_tuning_layers.", "."): weight for name, weight in weights.items()}
        self.replacements = {
            _unwrapped(name.removeprefix(start)): weight
            for name, weight in bare.items()
            if name.startswith(start) and not (own and own in name) and "trainable_tokens_" not in name
        }
        self._held = {_unwrapped(name.removeprefix(start)) for name in held}

    def base_location(self) -> str:
        """A file may lead only to a folder or to the Hub."""
        name = self._config.base_model_name_or_path
        if not isinstance(name, str) or name in ("", "None"):  # The last is from a model that no folder held.
            raise UsageError(f"{self._label!r} is an adapter that names no base. Pass base_model=.")
        if not os.path.isdir(name) and not _HUB_NAME.fullmatch(name):
            raise UsageError(
                f"{self._label!r} is an adapter of {name!r}, which is no folder here and no name on the Hub. "
                "Pass base_model=."
            )
        location: str = on_disk_or_hub(name, self._config.revision)
        return location

    def base_class(self, config: Any) -> Any:
        """The class for a base with this config. None leaves the choice to the config."""
        if (name := _AUTO_CLASSES.get(self._config.task_type)) is not None:
            auto = getattr(transformers, name)
            return auto if type(config) in auto._model_mapping else None
        named = self._config.auto_mapping
        return getattr(transformers, str(named.get("base_model_class")), None) if isinstance(named, Mapping) else None

    def name_base(self, base: Any) -> None:
        """The caller chose this one, and further training must not save the name of the old."""
        if (name := getattr(base, "name_or_path", None) or None) != self._config.base_model_name_or_path:
            self._config.base_model_name_or_path, self._config.revision = name, None

    def put_on(self, base: Any) -> Any:
        """PEFT itself only warns of missing weights, and leaves them as they were initialised."""
        peft = self._peft
        if isinstance(base, peft.PeftModel) or getattr(base, "_hf_peft_config_loaded", False):
            raise UsageError("base_model has an adapter already. Pass a model that has none.")
        try:
            self._resize_embeddings(base)
            model = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(self._config.task_type, peft.PeftModel)(
                base, self._config
            )
            self._untie_head(base)
            needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            missing = compare(dict.fromkeys(needed), {name: w.shape for name, w in self._weights.items()}).missing
            unused = () if missing else peft.set_peft_model_state_dict(model, self._weights).unexpected_keys
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise self._misfit(base, error) from error
        # PEFT reports a prompt that it then gives to its encoder, and its own second copy of a resized embedding.
        prompt = needed if self._config.is_prompt_learning else ()
        # Beside a resized embedding it also saves the trained tokens of a tied head, which are the embedding's own.
        own = model.state_dict()
        tied = {name for name in unused if name.endswith(".trainable_tokens_delta") and f"{name}.default" in own}
        if unused := tuple(name for name in unused if name not in {*prompt, *tied} and ".modules_to_save." not in name):
            raise self._misfit(base, FitReport(unexpected=unused))
        if missing:
            raise self._misfit(base, FitReport(missing=missing))
        LOADED_NAMES[model] = frozenset(self._weights)
        return model.eval()

    def _resize_embeddings(self, base: Any) -> None:
        """To the vocabulary that the adapter was trained with."""
        inputs, outputs = _embedding_layers(base)
        names = {module: f"{name}.weight" for name, module in base.named_modules()}
        saved = self.replacements.get(names.get(inputs, ""))
        if saved is None or saved.shape[0] == inputs.weight.shape[0]:
            return
        if outputs is not None and outputs.weight is not inputs.weight and names[outputs] not in self.replacements:
            raise ValueError(f"It has another vocabulary, but no {names[outputs]!r} for that.")
        base.resize_token_embeddings(saved.shape[0], mean_resizing=False)

    def _untie_head(self, base: Any) -> None:
        """If it was trained apart from the embedding, one of the two would be loaded over the other."""
        layers = _embedding_layers(base)
        for wrapped in ("token_adapter", "base_layer"):
            layers = tuple(getattr(layer, wrapped, layer) for layer in layers)
        embedding, head = (getattr(layer, "_parameters", {}).get("weight") for layer in layers)
        if head is None or head is not embedding or layers[0] is layers[1]:
            return
        modules = {module: _unwrapped(name) for name, module in base.named_modules()}
        names = [f"{modules[layer]}.weight" for layer in layers]
        tokens = [any(f"{modules[layer]}.trainable_tokens_" in name for name in self._held) for layer in layers]
        if tokens == [True, False]:
            raise ValueError("Its trainable tokens were not tied to the head. Pass a base whose head is untied too.")
        saved = [self.replacements[name] for name in names if name in self.replacements]
        if len(self._held.intersection(names)) == 1 or (len(saved) == 2 and not torch.equal(*saved)):
            layers[1].weight = copy.deepcopy(head)
            # Or a resize would tie them again. For a model with an encoder, the flag may also scale the outputs.
            if not base.config.is_encoder_decoder:
                base.config.tie_word_embeddings = False

    def _misfit(self, base: Any, cause: object) -> UsageError:
        return UsageError(
            f"The adapter {self._label!r} does not fit its base, a {type(base).__name__}. Check base_model= and "
            f"model_class, and pass config= for a head of another size.\n{cause}"
        )
