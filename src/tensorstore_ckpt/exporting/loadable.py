"""Whether the library that a folder's config is for would find its weights there."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import UsageError
from ..foreign.foreign import listed
from ..foreign.model_files import ADAPTER_CONFIG, CONFIG, without_kernels
from .job import Job

# What DDP, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPER = re.compile(r"^module\.|(?:^|\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PEFT_PREFIX = "base_model."


def loadable_name(job: Job, usual_name: str, files: Mapping[str, bytes], shards: int) -> str:
    """The name under which the weights will be looked for. It refuses weights that do not fit the config."""
    if CONFIG not in files and ADAPTER_CONFIG not in files:
        return usual_name
    names, suffix = [entry.name for entry in job.entries], os.path.splitext(usual_name)[1]
    _check_names(job, names)
    if ADAPTER_CONFIG in files and (CONFIG not in files or all(name.startswith(_PEFT_PREFIX) for name in names)):
        if shards > 1:
            raise _refusal(job, "PEFT reads no shards", "Leave out max_shard_size")
        return f"adapter_model{suffix}"
    try:
        settings = dict(json.loads(files[CONFIG], object_hook=without_kernels))
    except (ValueError, TypeError, RecursionError):
        raise _refusal(job, f"its {CONFIG} is not a JSON object", "Mend it") from None
    if "_diffusers_version" in settings:
        return f"diffusion_pytorch_model{suffix}"
    _check_fit(job, settings)
    return usual_name


def _refusal(job: Job, cause: str, remedy: str) -> UsageError:
    return UsageError(
        f"Cannot write {job.path!r}, since it would not load as a model: {cause}. {remedy}, or name one file as the "
        "target, which gets no config."
    )


def _check_names(job: Job, names: list[str]) -> None:
    if not names:
        raise _refusal(job, "it would have no tensors", "Check prefix=")
    if nested := [name for name in names if "/" in name]:
        branches = list(dict.fromkeys(name.partition("/")[0] for name in nested))
        best = next((key for key in ("model", "state_dict") if key in branches), branches[0])
        cause = f"the state is nested, with names such as {nested[0]!r}"
        raise _refusal(job, cause, f"Pick the model's state dict, as with prefix={best!r}")
    for name in names:
        if (wrapper := _WRAPPER.search(name)) and (wrapper[0] != "module." or all(map(_WRAPPER.match, names))):
            remedy = "with open(rename=)" if wrapper.start() else f"with prefix={wrapper[0].rstrip('.')!r}"
            raise _refusal(job, f"a wrapper has added {wrapper[0].strip('.')!r} to {name!r}", f"Remove it {remedy}")


def _check_fit(job: Job, settings: dict[str, Any]) -> None:
    """Only transformers knows its names, old and new. So it loads tensors that have shapes and no values."""
    architectures = settings.get("architectures")
    if not isinstance(architectures, list) or not architectures or settings.get("quantization_config"):
        return
    if not all(map(importlib.util.find_spec, ("transformers", "torch", "accelerate"))):
        return
    try:
        with _quiet_transformers() as transformers:
            import torch

            model_class = getattr(transformers, str(architectures[0]), None)
            if model_class is None or "auto_map" in settings:  # The model brings its own code.
                return
            _, found = model_class.from_pretrained(
                None,
                config=model_class.config_class.from_dict(settings),
                state_dict={entry.name: torch.empty(entry.shape, device="meta") for entry in job.entries},
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # Each model fails in its own way, and some only for want of values or of a package.
        job.warn(f"the weights may not fit the config, since transformers fails on a trial load: {error!r}")
        return
    missing, kind = sorted(found["missing_keys"]), model_class.__name__
    if misshapen := sorted(key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]):
        raise _refusal(job, f"a {kind} with its config has other shapes for {listed(misshapen)}", "Mend the config")
    # Some published models lack a bare parameter that only training uses, and their copies must be possible.
    if any(name.rpartition(".")[2] in ("weight", "bias") for name in missing):
        extra = f", and has no use for {listed(sorted(found['unexpected_keys']))}" if found["unexpected_keys"] else ""
        cause = f"a {kind} would start {listed(missing)} from random values{extra}"
        raise _refusal(job, cause, "Check prefix=, select= and rename=")
    if missing:
        job.warn(f"a {kind} finds no {listed(missing)}, and starts them from random values")


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as restore:
        import transformers

        logging: Any = transformers.logging
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield transformers
