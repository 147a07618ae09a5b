"""Real models through every format, read back by us and by each format's own library."""

import base64
import json
import shutil
import warnings

import blosc2
import flax.serialization
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import transformers

import tensorstore_ckpt as tc
from support import SMOLLM, assert_same, hub_weights, torch_bytes

RESNET = "timm/resnet50.a1_in1k"


def _json_arrays(path):
    document = json.loads(path.read_bytes())
    for name, node in document["state"].items():
        entry = document["tensors"][node["$tensor"]]
        if "values" in entry:
            yield name, np.array(entry["values"], entry["dtype"]).reshape(entry["shape"])
        else:
            yield name, np.frombuffer(base64.b64decode(entry["base64"]), entry["dtype"]).reshape(entry["shape"])


def _torch_arrays(path):
    for name, tensor in torch.load(path, weights_only=True).items():
        yield name, np.frombuffer(torch_bytes(tensor), str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def _npz_arrays(path):
    with np.load(path) as archive:
        return {name: array.view("bfloat16") if array.dtype == "u2" else array for name, array in archive.items()}


def _onnx_arrays(path):
    onnx.checker.check_model(path)
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in onnx.load(path).graph.initializer}


OWN_READERS = {
    "safetensors": safetensors.numpy.load_file,
    "pt": _torch_arrays,
    "npz": _npz_arrays,
    "json": _json_arrays,
    "msgpack": lambda path: flax.serialization.msgpack_restore(path.read_bytes()),
    "onnx": _onnx_arrays,
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("repo", [RESNET, pytest.param(SMOLLM, marks=pytest.mark.campaign)])
def test_a_model_passes_through_every_format_bit_for_bit(folder, repo):
    source = hub_weights(repo)
    expected = sorted(safetensors.numpy.load_file(source).items())
    previous = folder / "in.tsckpt"
    original_id = tc.convert(source, previous).id
    for suffix, read in OWN_READERS.items():
        target = folder / f"model.{suffix}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*unsigned integers with the bits")
            tc.convert(previous, target)
        previous.unlink()
        assert_same(sorted(dict(read(target)).items()), expected)
        previous = target
    assert tc.convert(previous, folder / "out.tsckpt").id == original_id
    assert_same(sorted(tc.load(folder / "out.tsckpt", "numpy").items()), expected)


@pytest.mark.parametrize(
    ("repo", "name", "suffix"),
    [(RESNET, "fc.weight", "npy"), (RESNET, "fc.weight", "b2nd"), (SMOLLM, "model.embed_tokens.weight", "b2nd")],
)
def test_the_formats_of_one_array(folder, repo, name, suffix):
    expected, target = safetensors.safe_open(hub_weights(repo), "numpy").get_tensor(name), folder / f"w.{suffix}"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unsigned integers with the bits")
        tc.convert(hub_weights(repo), target, select=name)
    theirs = np.load(target) if suffix == "npy" else blosc2.open(str(target), mode="r")[...]
    assert_same(theirs.view(expected.dtype), expected)
    assert_same(tc.load(target), expected if suffix == "npy" else {name: expected})


def _generated(location):
    tokenizer = transformers.AutoTokenizer.from_pretrained(location)
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        location, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Name a planet."}], add_generation_prompt=True, return_tensors="pt"
    )
    return model.generate(**prompt, max_new_tokens=12, do_sample=False).tolist()


def test_a_converted_model_generates_the_same_tokens(folder):
    hub_weights(SMOLLM)
    expected = _generated(SMOLLM)
    with warnings.catch_warnings(action="ignore", category=tc.CheckpointWarning):  # Of its copies for ONNX.
        tc.convert(f"hf://{SMOLLM}", folder / "model.tsckpt")
    for format, max_shard_size in (("safetensors", None), ("safetensors", 100_000_000), ("torch", 100_000_000)):
        out = folder / "out"
        tc.convert(folder / "model.tsckpt", out, format=format, max_shard_size=max_shard_size)
        assert len(list(out.glob("*-of-00003.*"))) == (3 if max_shard_size else 0)
        assert _generated(out) == expected
        assert tc.diff(out, hub_weights(SMOLLM)).equal
        shutil.rmtree(out)
