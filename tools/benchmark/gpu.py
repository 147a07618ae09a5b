"""A model on a CUDA device, beside safetensors: save, load, `apply`, `load_into` and the stall of a background save."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import transformers

import tensorstore_ckpt as tc

from . import background, load_into, report
from .devices import seconds_on
from .measure import flush, in_turns, median_ratio, remove
from .models import MODELS, SMOLLM, State, check_exact, cloned, copy_into, live_model

_SAVE, _LOAD, _APPLY = "Durable save", "Warm load", "`apply` of a step, or a load into the same tensors"
_OURS, _THEIRS = "**ours**", "safetensors"


def _model(repo: str) -> tuple[str, torch.nn.Module]:
    """The nodes of a cluster often cannot reach the Hub."""
    try:
        return repo, live_model(repo)
    except OSError:
        torch.manual_seed(0)
    if repo == SMOLLM:
        sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
        model = transformers.LlamaForCausalLM(config).bfloat16()
    else:
        model = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig())
    return f"random weights in the shapes of {repo}, which could not be downloaded", model


def _stepped(state: State) -> State:
    """One element in a hundred changes a little, as in bf16 after an optimizer's step."""
    torch.manual_seed(0)
    return {name: torch.where(torch.rand(t.shape, device=t.device) < 0.01, t * 1.01, t) for name, t in state.items()}


def _transfers(label: str, base: State, device: str, folder: Path, rounds: int) -> None:
    state, live = _stepped(base), cloned(base)
    ours, theirs, delta = folder / "state.tsckpt", folder / "state.safetensors", folder / "delta.tsckpt"
    remove(delta)  # That of the model before, which a delta on a base in memory may not replace.
    tc.save(state, delta, base=base)
    load_ours = partial(tc.load, ours, device=device)
    load_theirs = partial(safetensors.torch.load_file, theirs, device=device, backend="pread")

    def save(path: Path, action: Callable[[], object]) -> float:
        remove(path)
        return seconds_on(device, action)

    def update(who: str, action: Callable[[], object]) -> float:
        copy_into(live, base)
        took = seconds_on(device, action)
        check_exact(who, live, state)
        return took

    turns = {
        (_SAVE, _OURS): partial(save, ours, partial(tc.save, state, ours)),
        (_SAVE, _THEIRS): partial(save, theirs, lambda: (safetensors.torch.save_file(state, theirs), flush(theirs))),
        (_LOAD, _OURS): partial(seconds_on, device, load_ours),
        (_LOAD, _THEIRS): partial(seconds_on, device, load_theirs),
        (_APPLY, _OURS): partial(update, "`apply`", partial(tc.apply, delta, live)),
        (_APPLY, _THEIRS): partial(update, _THEIRS, lambda: copy_into(live, load_theirs())),
    }
    times = in_turns(turns, rounds)
    for who, load in (("`load`", load_ours), (_THEIRS, load_theirs)):
        check_exact(who, loaded := load(), state)
        if any(loaded[name].device != tensor.device for name, tensor in state.items()):
            raise SystemExit(f"{who} did not put the weights on {device}.")

    def cell(what: str, who: str) -> str:
        ratio = median_ratio(times[what, who], times[what, _THEIRS])
        return f"{report.median_milliseconds(times[what, who])} ({ratio:.2f})"

    rows = ([what, cell(what, _OURS), cell(what, _THEIRS)] for what in (_SAVE, _LOAD, _APPLY))
    report.table(f"To and from {device}: {label}", ["", _OURS, f"{_THEIRS}, torch with pread"], rows)


def run_on(device: str, folder: Path, rounds: int) -> None:
    for label, model in map(_model, MODELS):
        # Unlike `state_dict`, it lists a tied weight once, as safetensors needs.
        state = {name: parameter.detach() for name, parameter in model.to(device).named_parameters()}
        _transfers(label, state, device, folder, rounds)
        load_into.compare(label, model, device, folder, rounds)
        background.stalls(label, state, device, folder, rounds)


def run(folder: Path, rounds: int) -> None:
    if not torch.cuda.is_available():
        print("\nThe section gpu measures nothing: torch sees no CUDA device.")
        return
    print(f"\nOn {torch.cuda.get_device_name()}, with torch {torch.__version__}.")
    run_on("cuda", folder, rounds)
