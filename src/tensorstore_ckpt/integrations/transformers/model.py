"""`from_pretrained`: a transformers model from any checkpoint."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
import transformers

from ...arrays.source import Source, flattened
from ...errors import CheckpointWarning, MissingFileError, NotFoundError, UnsupportedError, UsageError, damaged
from ...foreign.model_files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    is_adapter,
    unpack_files,
    without_kernels,
)
from ...format.dtypes import cast_target
from ...format.grid import Shape
from ...operations.kept_files import component_of, kept_metadata
from ...operations.lora.step import adapter_of_step, parameters_of_step
from ...reading.checkpoint import AnySource, Checkpoint, opened
from ...reading.load import load
from ...reading.sharded_source import OwnSource
from ...reading.views import model_part, narrowed
from ...state.fit import FitReport, compare
from ...state.modules import is_module
from ...storage.urls import StorageOptions
from .adapter import Adapter, on_disk_or_hub

_OWN_OPTIONS = ("state_dict", "ignore_mismatched_sizes", "output_loading_info", "trust_remote_code", "torch_dtype")
# transformers chooses files by these. Here it reads none, and would pass over them.
_FILE_OPTIONS = ("revision", "subfolder", "variant", "gguf_file", "adapter_kwargs", "adapter_name")


def from_pretrained(
    path: AnySource,
    model_class: Any = None,
    config: Any = None,
    *,
    prefix: str | None = None,
    base: Any = None,
    base_model: Any = None,
    mmap: bool = False,
    dtype: Any = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Any:
    """Return a transformers model, in evaluation mode, with the weights of a checkpoint.

    A PEFT adapter gives a `PeftModel`, and the other arguments then describe its base. Code that a config names is
    never run, so for a model with its own code pass the class. All weights are read, or mapped, before any cast.

    Args:
        path: Anything that `load` reads, such as a step or a run's folder.
        model_class: An Auto class or a concrete one, by default the first of the config's `architectures`.
        config: A config, or the folder or Hub name of one, by default the one that the checkpoint keeps. One with a
            `quantization_config` is refused; under an adapter, build such a base yourself.
        prefix: The subtree with the weights, by default "model" in a training state.
        base_model: For an adapter: a Hub name, any source, or a built model, which is changed in place. By default it
            is the one that the adapter names.
        dtype: The model's type, by default the one that holds every weight exactly, whatever the config says.
        base: The base of a delta, as in `load`.
        mmap: As in `load`.
        storage_options: As in `load`.
        options: Passed to transformers. Those that choose files, such as `revision`, are refused.

    Raises:
        UsageError: A weight is missing or misshapen. To add a new head, build the model and call `load_into` with
            `strict=False`. Unused tensors only give a warning.
    """
    for name in options.keys() & _OWN_OPTIONS:
        raise UsageError(f"from_pretrained takes no {name}. Leave it out.")
    for name in options.keys() & _FILE_OPTIONS:
        raise UsageError(
            f"from_pretrained takes no {name}. Name the weights in the path, as in 'hf://org/model@revision/file'."
        )
    target = cast_target(dtype)
    build = partial(_model, mmap=mmap, dtype=target and getattr(torch, target.name), options=options)
    with opened(path, base, storage_options=storage_options) as whole:
        label, part = whole.label, _model_part(whole, prefix)
        files = unpack_files(kept_metadata(part if component_of(part) else whole), label)
        # With a config, whole weights load even from a folder in which an adapter's config has been left.
        if not is_adapter([*files, *([] if config is None else [CONFIG])], part.names):
            if base_model is not None:
                raise UsageError(f"{label!r} is no PEFT adapter. Leave base_model out.")
            return build(part, path, files, model_class, config)
        settings = _parsed(files, ADAPTER_CONFIG, label)
        adapter = Adapter(settings, _weights(part, mmap=False), label, parameters_of_step(whole) or ())
    if is_module(base_model):
        if options or mmap or any(given is not None for given in (model_class, config, dtype)):
            raise UsageError("base_model is built already. Leave out the class, the config and the other options.")
        adapter.name_base(base_model)
        return adapter.put_on(base_model)
    location = adapter.base_location() if base_model is None else on_disk_or_hub(base_model)
    with ExitStack() as sources:
        try:
            whole = sources.enter_context(opened(location, storage_options=storage_options))
        except NotFoundError as error:
            raise MissingFileError(
                f"Cannot find the base of the adapter {label!r}. Pass base_model=. {error}"
            ) from None
        files = unpack_files(kept_metadata(whole), whole.label)
        built = build(_model_part(whole, None), location, files, model_class, config, adapter)
    if base_model is not None:
        adapter.name_base(built)
    return adapter.put_on(built)


def _model(
    part: Source,
    location: Any,
    files: Mapping[str, bytes],
    model_class: Any,
    config: Any,
    adapter: Adapter | None = None,
    *,
    mmap: bool,
    dtype: Any,
    options: dict[str, Any],
) -> Any:
    """With `adapter` it is the base of that, and may lack what the adapter replaces."""
    label, replaced = part.label, adapter.replacements if adapter else {}
    config = _saved_config(files, model_class, label) if config is None else _given_config(config)
    if getattr(config, "quantization_config", None):
        remedy = "Convert the checkpoint to a safetensors folder, and load that with transformers."
        raise UnsupportedError(
            f"The config of {label!r} has a quantization_config, whose weights cannot be checked. "
            + ("Load it with transformers, and pass that as base_model=." if adapter else remedy)
        )
    if adapter and model_class is None:
        model_class = adapter.base_class(config)
    model_class, config = _concrete_class(model_class, config)
    if GENERATION_CONFIG in files and "generation_config" not in options:
        options["generation_config"] = _built(transformers.GenerationConfig, files, GENERATION_CONFIG, label)
    weights = _weights(part, mmap)
    options["dtype"] = dtype or _exact_type([*weights.values(), *replaced.values()])
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    # transformers fills what is missing or misshapen with random values, and tells only those who ask.
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        model, found = model_class.from_pretrained(None, config=config, state_dict=weights, **options)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        cause = _misshapen(model_class, config, shapes) or error
        raise UsageError(
            f"Cannot make a {model_class.__name__} from {label!r}. Check the class, the config and the options. {cause}"
        ) from error
    unexpected = tuple(sorted(found["unexpected_keys"]))
    misshapen = {name: (tuple(ours), tuple(saved)) for name, saved, ours in sorted(found["mismatched_keys"])}
    missing = tuple(sorted(name for name in found["missing_keys"] if name not in replaced))
    if missing or misshapen:
        better_prefix = compare(dict.fromkeys(model.state_dict()), shapes, all_saved=part.whole.names).suggested_prefix
        report = FitReport(missing, unexpected, misshapen, better_prefix)
        raise UsageError(
            f"{label!r} does not fit a {model_class.__name__}. Check the class, the config and prefix=. To start some "
            f"weights afresh, build the model and use load_into(strict=False).\n{report}"
        )
    if unexpected and not adapter:  # An adapter for another task has no use for the head of its base.
        message = f"A {model_class.__name__} leaves out tensors of {label!r}. {FitReport(unexpected=unexpected)}"
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    if dtype is None:
        _keep_scalars(model, weights | replaced)
    model.name_or_path = model.config.name_or_path = _stock_name(part, location)
    return model


def _stock_name(part: Source, location: Any) -> str:
    """The name by which transformers would load it again, or none. An adapter's steps leave out a base that has one."""
    if part is not part.whole or isinstance(part, OwnSource) or not isinstance(location, str | os.PathLike):
        return ""
    name = os.fspath(location).removeprefix("hf://")
    is_on_hub = name != location and on_disk_or_hub(name) == location
    return name if is_on_hub or os.path.isfile(os.path.join(location, CONFIG)) else ""


def _model_part(whole: Source, prefix: str | None) -> Source:
    if prefix in (None, "model") and (adapter := adapter_of_step(whole)):
        return adapter
    return model_part(whole) if prefix is None and not whole.renamed else narrowed(whole, prefix)


def _weights(part: Source, mmap: bool) -> dict[str, Any]:
    weights: dict[str, Any] = load(Checkpoint(flattened(part), "torch", owner=False), "torch", mmap=mmap)
    return weights


def _misshapen(model_class: Any, config: Any, shapes: Mapping[str, Shape]) -> str | None:
    """When one of two tied weights is misshapen, transformers fails without naming it."""
    try:
        with torch.device("meta"):
            wanted = {name: tuple(weight.shape) for name, weight in model_class(config).state_dict().items()}
    except Exception:  # The caller has the first error to report.
        return None
    misshapen = compare(wanted, shapes).misshapen
    return str(FitReport(misshapen=misshapen)) if misshapen else None


def _exact_type(weights: Iterable[Any]) -> Any:
    """The config's type may be stale, and transformers would round the weights to it."""
    types = {weight.dtype for weight in weights if weight.is_floating_point() and weight.ndim}
    computable = [torch.bfloat16 if dtype.itemsize < 2 else dtype for dtype in types]
    return reduce(torch.promote_types, computable) if computable else torch.float32


def _keep_scalars(model: Any, weights: Mapping[str, Any]) -> None:
    """A scalar has no say in the model's type, so a wider one, such as a learned temperature, keeps its own."""
    prefix = f"{model.base_model_prefix}."  # transformers adds or drops it, for a class with another head.
    for name, live in model.state_dict(keep_vars=True).items():
        saved = next((weights[key] for key in (name, prefix + name, name.removeprefix(prefix)) if key in weights), live)
        is_scalar = saved is not live and torch.is_tensor(live) and live.ndim == saved.ndim == 0
        if is_scalar and saved.is_floating_point() and saved.to(live.dtype).item() != saved.item():
            live.data = saved.to(live.device, copy=True)


def _given_config(config: Any) -> Any:
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    if not isinstance(config, str | os.PathLike):
        raise UsageError(f"config must be a transformers config, a folder or a Hub name, not {config!r}.")
    try:
        settings = transformers.PreTrainedConfig.get_config_dict(os.fspath(config))[0]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the config {os.fspath(config)!r}. Check the name. {error}") from error
    return _saved_config({CONFIG: json.dumps(settings).encode()}, None, os.fspath(config))


def _saved_config(files: Mapping[str, bytes], model_class: Any, label: str) -> Any:
    if CONFIG not in files:
        raise UsageError(f"{label!r} keeps no config. Pass config=, or `convert` the model's whole folder.")
    model_type = _parsed(files, CONFIG, label).get("model_type")
    config_class = getattr(model_class, "config_class", None)
    if getattr(config_class, "model_type", None) != model_type or config_class is None:
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"{label!r} is of the model type {model_type!r}, which transformers {transformers.__version__} lacks, "
                "and code that a file names is never run. Upgrade transformers, or import the model's class yourself "
                "and pass it as model_class."
            )
        config_class = transformers.CONFIG_MAPPING[model_type]
    return _built(config_class, files, CONFIG, label)


def _parsed(files: Mapping[str, bytes], name: str, label: str) -> dict[str, Any]:
    try:
        settings = json.loads(files[name], object_hook=without_kernels)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"its {name} is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise damaged(label, f"its {name} is not a JSON object")
    decoded: dict[str, Any] = transformers.PreTrainedConfig._decode_special_floats(settings)
    return decoded


def _built(config_class: Any, files: Mapping[str, bytes], name: str, label: str) -> Any:
    settings = _parsed(files, name, label)
    try:
        return config_class.from_dict(settings)
    except Exception as error:  # Each model validates in its own way.
        argument = name.removesuffix(".json")
        raise UnsupportedError(f"transformers refuses the {name} of {label!r}. Pass {argument}=. {error}") from error


def _is_model_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, transformers.PreTrainedModel)


def _concrete_class(model_class: Any, config: Any) -> tuple[Any, Any]:
    """The class, and the part of the config that it takes. An Auto class itself would look for remote code."""
    named = [name for name in config.architectures or () if isinstance(name, str)]
    if model_class is None:
        model_class = getattr(transformers, named[0], None) if named else None
        if not _is_model_class(model_class):
            raise UsageError(
                f"The config's architectures, {named}, name no model of transformers. Pass model_class, such as "
                "transformers.AutoModelForCausalLM."
            )
    elif isinstance(model_class, type) and (mapping := getattr(model_class, "_model_mapping", None)) is not None:
        if type(config) not in mapping:
            raise UsageError(f"{model_class.__name__} has no model for a {type(config).__name__}. Pass another class.")
        choices = mapping[type(config)]
        choices = choices if isinstance(choices, list | tuple) else [choices]
        model_class = next((choice for choice in choices if choice.__name__ in named), choices[0])
    elif not _is_model_class(model_class):
        raise UsageError(f"model_class must be an Auto class or a model class of transformers, not {model_class!r}.")
    wanted = model_class.config_class
    if wanted is not None and not isinstance(config, wanted):
        if not isinstance(text_config := config.get_text_config(), wanted):
            raise UsageError(
                f"A {model_class.__name__} takes a {wanted.__name__}, not a {type(config).__name__}. "
                "Pass another class or config."
            )
        config = text_config
    return model_class, config
