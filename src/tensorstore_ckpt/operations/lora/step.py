"""The adapter of a Trainer's step, whose "model" is what PEFT saves and whose "parameters" may hold more."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ...arrays.source import Source, SourceView
from ...arrays.tensor_data import known_equal
from ...errors import warn
from ...foreign.model_files import ADAPTER_CONFIG, FILES_KEY
from ...format.tree import TensorRef

_WRAPPED = re.compile(r"(.+)\.(base_layer|original_module)(\.[^.]+)")


def parameters_of_step(source: Source) -> Mapping[str, Any] | None:
    """None if it is no step of an adapter."""
    tree, files = source.tree(), source.metadata().get(FILES_KEY)
    if not (isinstance(tree, Mapping) and isinstance(files, Mapping) and ADAPTER_CONFIG in files):
        return None
    own = tree.get("parameters")
    return own if isinstance(tree.get("model"), Mapping) and isinstance(own, Mapping) else None


def adapter_of_step(source: Source) -> Source | None:
    """With the base's tensors that the step holds, under the names that PEFT loads. None if it is no such step."""
    if (own := parameters_of_step(source)) is None:
        return None
    adapter = source.tree()["model"]
    # After `add_adapter` a model has no wrapper, and its names lack the wrapper's.
    start = "" if any(name.startswith(("base_model.", "prompt_encoder.")) for name in own) else "base_model.model."
    own = {start + name: ref for name, ref in own.items() if isinstance(ref, TensorRef)}
    saved = [source.tensor(ref.index) for ref in adapter.values() if isinstance(ref, TensorRef)]
    identities = {data.identity for data in saved} - {None}
    marks, tensors, left_out = _marks(own, adapter), dict(adapter), []
    for name, ref in own.items():
        if (data := source.tensor(ref.index)).identity in identities or not name.startswith("base_model."):
            continue  # The second is a prompt's encoder, whose output PEFT saves.
        if not any(mark in name for mark in marks):
            tensors.setdefault(_as_loaded(name, adapter), ref)
        elif not any(known_equal(data, other) for other in saved):
            left_out.append(name.removeprefix(start))
    if left_out:
        cause = f"{source.label!r} is read as its first active adapter, without {len(left_out)} tensors of adapters"
        warn([f"{cause}, such as {left_out[0]!r}. `load` gives them, with prefix='parameters'."], stacklevel=3)
    return SourceView(source, tensors)


def _marks(own: Collection[str], saved: Collection[str]) -> set[str]:
    """What only the names of adapters have, such as ".lora_". In "lora_A.default.weight", PEFT saves no "default"."""
    marks = {".modules_to_save.", ".trainable_tokens_"}
    for parts in (name.split(".") for name in own if not _WRAPPED.fullmatch(name)):
        for at in range(1, len(parts)):
            if ".".join(parts[:at] + parts[at + 1 :]) in saved and "_" in parts[at - 1]:
                marks.add(f".{parts[at - 1].rpartition('_')[0]}_")
    return marks


def _as_loaded(name: str, adapter: Collection[str]) -> str:
    """A layer that only another adapter wraps is bare beside this one, and a module to save has one name."""
    found = _WRAPPED.fullmatch(name)
    if not found or (found[2] == "base_layer" and any(other.startswith(f"{found[1]}.") for other in adapter)):
        return name
    return found[1] + found[3]
