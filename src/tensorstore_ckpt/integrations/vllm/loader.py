"""`--load-format tsckpt`. Processes that load no model import this too, so our reader is imported on first use."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader

from ...errors import CheckpointError, UsageError
from .workers import agreed

if TYPE_CHECKING:
    from .origin import Origin

NAME = "tsckpt"
# vLLM shows only what is logged under its own name.
logger = init_logger("vllm.tsckpt")
# The default loader's option that turns the check for missing weights on or off.
_TRACKING = "enable_weights_track"


def configured_origin(load_config: Any) -> Origin:
    from .origin import EXTRA_CONFIG, Origin

    if load_config.load_format != NAME:
        return Origin()
    return Origin().with_options(load_config.model_loader_extra_config, EXTRA_CONFIG, [_TRACKING])


def model_location(model_config: Any) -> str:
    """Where MODEL is a bucket, vLLM puts its local copy of the config in `model`."""
    return str(model_config.model_weights or model_config.model)


def is_tied(model_config: Any) -> bool:
    return bool(getattr(model_config.hf_config, "tie_word_embeddings", False))


@contextmanager
def misfits_restated(label: str, model: Any) -> Iterator[None]:
    """Each model class refuses a name or a shape in its own way, and none says which file it read."""
    try:
        yield
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Cannot load {label!r} into a {type(model).__name__}. Check that MODEL is the model that was saved, and "
            f"that 'prefix' selects its tensors alone. {type(error).__name__}: {error}"
        ) from error


class TsckptLoader(DefaultModelLoader):  # type: ignore[misc]
    """The default loader with another source of tensors, so that its checks and its later steps stay vLLM's."""

    def __init__(self, load_config: Any) -> None:
        self._origin = configured_origin(load_config)
        # The options speak of this MODEL, and not of a draft model or of one that a reload names.
        self._served: str | None = None
        self._is_draft = False
        self._checkpoint: str | None = None
        stock = copy.copy(load_config)
        stock.load_format = "auto"
        stock.model_loader_extra_config = {_TRACKING: load_config.model_loader_extra_config.get(_TRACKING)}
        super().__init__(stock)

    def _origin_of(self, model_config: Any) -> Origin:
        from .origin import Origin

        if self._served in (None, model_location(model_config)):
            return self._origin
        return Origin(storage_options=self._origin.storage_options)

    def _find(self, model_config: Any) -> str:
        return self._checkpoint or self._origin_of(model_config).checkpoint(model_location(model_config))

    def download_model(self, model_config: Any) -> None:
        """Weights are streamed, and never copied to a disk."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        speculative = vllm_config.speculative_config
        served = speculative.target_model_config if speculative else model_config
        self._served = model_location(served)
        self._is_draft = model_location(model_config) != self._served or model_config.runner_type == "draft"
        find = partial(self._find, model_config)
        # A publisher may add a version between the looks that two workers take. Not every worker loads a draft.
        self._checkpoint = find() if self._is_draft else agreed(find)
        try:
            self._untie_own_head(model_config)
            return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        finally:
            self._checkpoint = None

    def _untie_own_head(self, model_config: Any) -> None:
        """The file's word counts for more than the config's. vLLM sees to that for safetensors alone."""
        from .origin import has_own_head

        if not is_tied(model_config):
            return
        with self._origin_of(model_config).open(self._find(model_config)) as weights:
            if has_own_head(weights):
                model_config.hf_config.tie_word_embeddings = False
                model_config.hf_config.get_text_config().tie_word_embeddings = False
                logger.warning("The config ties lm_head to the embedding, but %s has one of its own.", weights.label)

    def load_weights(self, model: Any, model_config: Any) -> None:
        with misfits_restated(self._find(model_config), model):
            super().load_weights(model, model_config)

    def track_weights_loading(self, model: Any, loaded_weights: set[str] | None, quantized: bool = False) -> None:
        """vLLM's check passes over linear layers and embeddings, which would then hold whatever the memory held."""
        # A draft borrows such layers from its target, and a quantized layer may make its own.
        if loaded_weights is not None and not quantized and not self._is_draft:
            aliases = model.named_parameters(remove_duplicate=False)
            loaded = {id(parameter) for name, parameter in aliases if name in loaded_weights}
            missing = [
                name
                for name, parameter in model.named_parameters()
                if id(parameter) not in loaded and parameter.numel() and name.endswith(".weight")
            ]
            if missing:
                raise ValueError(
                    f"{len(missing)} weights were not initialized, such as {missing[:5]}. If the model has no use for "
                    f"them, set {_TRACKING!r} to false."
                )
        super().track_weights_loading(model, loaded_weights, quantized)

    def reload_model(self, *arguments: Any, **options: Any) -> None:
        """vLLM reloads through the same instance only if this is overridden, and a new one would not know MODEL."""
        super().reload_model(*arguments, **options)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        from .origin import stream

        self.counter_before_loading_weights = time.perf_counter()
        with self._origin_of(model_config).open(self._find(model_config)) as weights:
            logger.info("Streaming %d tensors from %s", len(weights.names), weights.label)
            yield from stream(weights, is_tied(model_config))
        # Such as an audio encoder that the config names by its own repository.
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)
