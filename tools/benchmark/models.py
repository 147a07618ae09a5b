"""Real weights, as torch tensors and as NumPy views of the same memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

State = dict[str, Any]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
MODELS = (SMOLLM, DISTILBERT)


def weights_path(repo: str) -> str:
    return hf_hub_download(repo, "model.safetensors")


def weights(repo: str) -> State:
    return load_file(weights_path(repo), backend="pread")


def live_model(repo: str) -> torch.nn.Module:
    import transformers  # It takes seconds, which the sections with no live model need not spend.

    kind = transformers.AutoModelForCausalLM if repo == SMOLLM else transformers.AutoModelForMaskedLM
    return kind.from_pretrained(repo, dtype="auto")


def token_rows(count: int, length: int = 64) -> torch.Tensor:
    """Real text to train SmolLM2 on."""
    import transformers

    text = (Path(__file__).parents[2] / "FORMAT.md").read_text()[:10_000]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids
    return torch.tensor(tokens[: count * length]).view(count, length)


def cloned(state: State) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def copy_into(target: State, state: State) -> None:
    for name, tensor in state.items():
        target[name].copy_(tensor)


def raw_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def as_numpy(state: State, bfloat16: Any = ml_dtypes.bfloat16) -> State:
    return {
        name: tensor.view(torch.int16).numpy().view(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
        for name, tensor in state.items()
    }


def _bytes(tensor: Any) -> bytes:
    return np.asarray(tensor.cpu().reshape(-1).view(torch.uint8) if torch.is_tensor(tensor) else tensor).tobytes()


def check_exact(who: str, found: State, expected: State) -> None:
    if found.keys() != expected.keys() or any(_bytes(found[name]) != _bytes(expected[name]) for name in expected):
        raise SystemExit(f"{who} did not return the weights bit for bit.")
