"""A real model that llama.cpp has quantized runs the same after a trip through our format. `make llama` runs this."""

import filecmp
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tensorstore_ckpt as tc
from support import hub_weights, program

pytestmark = pytest.mark.campaign

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(name, *arguments):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def completion(model):
    return run("llama-simple", "-m", model, "-n", 24, "The capital of France is")


def as_llama_cpp_has_it(weights):
    """The state and the metadata that llama.cpp's own converter would write."""
    config, tokenizer = (
        json.loads(Path(hf_hub_download(REPO, f"{name}.json")).read_text()) for name in ("config", "tokenizer")
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head, state = config["hidden_size"] // config["num_attention_heads"], {}
    for name, array in tc.load(weights, "numpy").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are neighbours.
            array = array.reshape(-1, 2, head // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        state[names.get_name(name, try_suffixes=(".weight",))] = array if array.ndim > 1 else array.astype("f4")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    return state, {
        "general.architecture": "llama",
        "llama.context_length": 256,
        "llama.block_count": config["num_hidden_layers"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": np.float32(config["rms_norm_eps"]).item(),
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.add_bos_token": False,
    }


def test_a_round_trip_runs_with_the_same_output(tmp_path):
    whole, quantized, ours, back = (tmp_path / name for name in ("bf16.gguf", "q4.gguf", "q4.tsckpt", "back.gguf"))
    program("llama-quantize")
    state, metadata = as_llama_cpp_has_it(hub_weights(REPO))
    tc.convert(tc.dumps(state, metadata), whole)
    run("llama-quantize", whole, quantized, "Q4_K_M")
    tc.convert(quantized, ours)
    tc.convert(ours, back)
    assert filecmp.cmp(back, quantized, shallow=False)
    expected = completion(quantized)
    assert "Paris" in expected
    assert completion(back) == expected

    run("llama-gguf-split", "--split-max-tensors", 100, quantized, tmp_path / "split")
    tc.convert(tmp_path / "split-00001-of-00003.gguf", back)
    assert completion(back) == expected

    # llama.cpp's own floats for the blocks, which owe nothing to the gguf package.
    run("llama-quantize", "--allow-requantize", quantized, whole, "F32")
    tc.convert(ours, back, rules=tc.Rule("*", dtype="float32"))
    assert tc.diff(whole, back).equal
    assert completion(back) == completion(whole)
