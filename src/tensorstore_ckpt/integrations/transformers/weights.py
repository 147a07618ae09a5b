"""Which of a model's tensors a step holds: all of them, or of a PEFT model those that its base does not give.

Those include other adapters, unfrozen base weights and batch norm's statistics, which lie under "parameters" and stay
when a step is trimmed to its "model". Once training has changed the frozen weights, they lie there too. Resuming warns
if the model has other frozen weights than those that a step left out.
"""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import torch

from ...errors import CheckpointWarning, UsageError
from ...format.checksums import digest
from ...frameworks.torch_distributed import is_distributed
from ...sharded.group import Group
from ...state.modules import entries_of
from .frozen_base import LOADED_NAMES, FrozenBase, local_values, note_trained_whole

# What PEFT's files have before the names of a model that it does not wrap.
_WRAPPER_PREFIX = "base_model.model."


def weights_of(model: Any) -> WholeWeights:
    bare = getattr(model, "_orig_mod", model)  # torch.compile would add to each name.
    if has_adapter(bare):
        return AdapterWeights(bare)
    note_trained_whole(bare)
    return WholeWeights(bare)


def has_adapter(model: Any) -> bool:
    wrapped = any(kind.__name__ == "PeftModel" for kind in type(getattr(model, "_orig_mod", model)).__mro__)
    return wrapped or bool(getattr(model, "_hf_peft_config_loaded", False))


def has_named_base(model: Any) -> bool:
    """Whether it has an adapter, on a base that can be loaded again."""
    return has_adapter(model) and any(config.base_model_name_or_path for config in model.peft_config.values())


class WholeWeights:
    def __init__(self, model: Any) -> None:
        self.model = model

    def objects(self) -> dict[str, Any]:
        """What to capture."""
        return {"model": self.model}

    def objects_for(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What to restore from a step with this tree."""
        return {"model": self.model}

    def base_digest(self) -> str | None:
        return None

    def keep_changes(self, group: Group | None) -> None:
        """Every rank calls it before a save."""

    def lacks_base(self, state: Mapping[str, Any], group: Group | None) -> bool:
        """Whether that step left out frozen weights which have changed since."""
        return False

    def check(self, state: Mapping[str, Any]) -> None:
        """torch would cast the weights, and the optimizer's moments with them."""
        saved = state.get("parameters", state.get("model", {}))
        for name, weight in entries_of(self.model).items():
            dtype = getattr(saved.get(name), "dtype", None)
            if isinstance(weight, torch.nn.Parameter) and dtype not in (None, weight.dtype):
                raise UsageError(
                    f"Cannot resume: {name} is {weight.dtype} in the model, but {dtype} was saved. "
                    "Build the model with the dtype that it had."
                )


class AdapterWeights(WholeWeights):
    """Its "model" is the active adapter as PEFT saves it, and its "parameters" are what resuming needs.

    PEFT's own file lacks other adapters, base weights that were unfrozen, and the statistics of batch norm. A tensor
    that is in both is stored once.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._is_wrapper = hasattr(model, "get_base_model")
        entries = entries_of(model)
        kept = {id(tensor) for tensor in entries.values() if getattr(tensor, "requires_grad", False)}
        kept.update(id(entries[name]) for name in LOADED_NAMES.get(model, ()) if name in entries)
        self._has_embeddings = {}
        for name in model.peft_config:
            # PEFT asks the Hub whether the embeddings were resized, which is too slow for every save.
            adapter = self._adapter(name, entries, "auto")
            self._has_embeddings[name] = len(adapter) > len(self._adapter(name, entries, False))
            kept.update(map(id, adapter.values()))
        norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
        kept.update(id(buffer) for module in norms for buffer in module.buffers())
        self._names = [name for name, tensor in entries.items() if id(tensor) in kept or not has_named_base(model)]
        self._base = FrozenBase(model.get_base_model() if self._is_wrapper else model, entries)
        self._is_quantized = getattr(model, "hf_quantizer", None) is not None

    def _comparable(self, entries: Mapping[str, Any]) -> Mapping[str, Any]:
        """bitsandbytes reshapes and rounds its scales when it evaluates on a CPU."""
        if not self._is_quantized:
            return entries
        return {name: tensor for name, tensor in entries.items() if isinstance(tensor, torch.nn.Parameter)}

    def _changed(self, entries: Mapping[str, Any], saved: Container[str], group: Group | None) -> set[str]:
        find = partial(self._base.changed, self._comparable(entries), saved)
        return {name for names in (group.from_all(find) if group else [find()]) for name in names}

    def keep_changes(self, group: Group | None) -> None:
        entries, saved = entries_of(self.model), set(self._names)
        changed = self._changed(entries, saved, group)
        if self._is_quantized:  # Its layers cannot load their own state.
            packed = {name for name in changed if type(entries[name]) is not torch.nn.Parameter}
            if lost := sorted(name for name in packed if name in self._base):
                message = (
                    f"Training has changed the quantized base, such as {lost[0]}, and a step cannot hold that. Save "
                    "the base yourself, and resume on that copy."
                )
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            changed -= packed
        elif any(name in self._base and not getattr(entries[name], "requires_grad", False) for name in changed):
            changed = set(entries)  # The sample may have missed others.
        self._names = [name for name in entries if name in saved or name in changed]

    def lacks_base(self, state: Mapping[str, Any], group: Group | None) -> bool:
        entries = entries_of(self.model)
        return any(name in self._base for name in self._changed(entries, state.get("parameters", entries), group))

    def _adapter(self, name: str, entries: Mapping[str, Any], embeddings: bool | str) -> dict[str, Any]:
        from peft import get_peft_model_state_dict

        # PEFT would gather sharded tensors, so it is given empty ones in their place.
        blanks = {
            key: torch.empty(tensor.shape, device="meta") if is_distributed(tensor) else tensor
            for key, tensor in entries.items()
        }
        real = {id(blank): entries[key] for key, blank in blanks.items()}
        chosen = get_peft_model_state_dict(self.model, blanks, name, save_embedding_layers=embeddings)
        adapter = {key: real.get(id(tensor), tensor) for key, tensor in chosen.items()}
        if any(tensor.is_meta for tensor in adapter.values()):  # It computes them, as for AdaLoRA.
            return dict(get_peft_model_state_dict(self.model, dict(entries), name, save_embedding_layers=embeddings))
        return adapter

    def objects(self) -> dict[str, Any]:
        entries = entries_of(self.model)
        # By identity, since readers take a lone name of a tied weight for a broken tie.
        kept = {id(entries[name]) for name in self._names if name in entries}
        # A callback may have unfrozen more since training began.
        self._names = [name for name, it in entries.items() if id(it) in kept or getattr(it, "requires_grad", False)]
        active = self.model.active_adapter if self._is_wrapper else self.model.active_adapters()[0]
        adapter = self._adapter(active, entries, self._has_embeddings.get(active, False))
        prefix = "" if self._is_wrapper else _WRAPPER_PREFIX
        return {
            "model": {prefix + name: tensor for name, tensor in adapter.items()},
            "parameters": {name: entries[name] for name in self._names},
        }

    def objects_for(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        if "parameters" not in saved:  # Release 1.0 saved the whole model.
            return super().objects_for(saved)
        entries, names = entries_of(self.model), saved["parameters"].keys()
        if unknown := sorted(names - entries.keys()):
            raise UsageError(f"Cannot resume: the model has no {unknown[0]}. Give it the adapters that it had.")
        kept = set(self._names)
        self._names = [name for name in entries if name in names or name in kept]
        if names == entries.keys():
            return {"parameters": self.model}
        wanted = names | {name for name in kept if entries[name].requires_grad}
        return {"parameters": {name: tensor for name, tensor in entries.items() if name in wanted}}

    def base_digest(self) -> str | None:
        """Of the first few values of each matrix that is not saved. Only the first rank is sure to hold them."""
        saved, rows = set(self._names), []
        for name, tensor in self._comparable(entries_of(self.model)).items():
            local = local_values(tensor)
            if name not in saved and local is not None and local.ndim == 2 and local.is_floating_point():
                rows += local[0, :2].bfloat16().tolist()
        return digest(repr(rows).encode()).hex() if rows else None

    def check(self, state: Mapping[str, Any]) -> None:
        super().check(state)
        saved = state.get("trainer", {}).get("base_digest")
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if saved is not None and is_first and saved != self.base_digest():
            message = (
                "The frozen weights of the model are not those that this adapter was trained on, and a step does not "
                "hold them. Check the name, the revision and the quantization of the base model."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)
