"""Models and their later versions."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import tensorstore_ckpt as tc

State = dict[str, torch.Tensor]
SMALL_ENGINE: dict[str, Any] = {"enforce_eager": True, "max_model_len": 512, "kv_cache_memory_bytes": 100 << 20}
# The class that vLLM gives each. It has none of its own for Llama.
CLASSES = {"qwen3": "Qwen3ForCausalLM", "llama": "TransformersForCausalLM"}


def tiny_model(kind: str, folder: Path) -> State:
    """Writes it with safetensors. Its heads and its widths can be split between two workers."""
    config = transformers.AutoConfig.for_model(
        kind,
        head_dim=32,
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    model.save_pretrained(folder)
    return dict(model.state_dict())


def trained(state: State, seed: int) -> State:
    """A tenth of the values of every tensor have moved. Tied tensors stay so."""
    random, new = torch.Generator().manual_seed(seed), {}
    for tensor in state.values():
        if tensor.data_ptr() not in new:
            chosen = torch.rand(tensor.shape, generator=random) < 0.1
            new[tensor.data_ptr()] = torch.where(chosen, tensor * 1.05, tensor)
    return {name: new[tensor.data_ptr()] for name, tensor in state.items()}


def without_weights(model: Path, folder: Path) -> Path:
    return Path(shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors")))


def as_safetensors(state: State, model: Path, folder: Path) -> Path:
    """As transformers would write it: with only the first name of a tied tensor."""
    first = {tensor.data_ptr(): name for name, tensor in reversed(state.items())}
    save_file({name: state[name] for name in first.values()}, without_weights(model, folder) / "model.safetensors")
    return folder


def publish(folder: Path, state: State) -> int:
    publisher = tc.Publisher(folder)
    version = publisher.publish(state)
    publisher.close()
    return version


def damage(path: Path) -> None:
    """Flips bits all over the first half of the file, where the chunks are."""
    data = bytearray(path.read_bytes())
    for place in range(len(data) // 8, len(data) // 2, 997):
        data[place] ^= 1
    path.write_bytes(data)
