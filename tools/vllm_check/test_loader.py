"""Models that are loaded through vLLM's registry have the very bits that its safetensors loader gives them."""

import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

import tensorstore_ckpt as tc
from support.servers import Bucket

from .models import CLASSES, SMALL_ENGINE, State, as_safetensors, damage, tiny_model, trained, without_weights

pytestmark = pytest.mark.usefixtures("stock")


class Tiny(NamedTuple):
    state: State
    original: Path
    # It has the config alone.
    folder: Path
    class_name: str

    def load(self, **extra: Any) -> State:
        return parameters(self.folder, self.class_name, "tsckpt", **extra)

    def assert_loads(self, state: State, **extra: Any) -> None:
        expected = as_safetensors(state, self.original, self.folder.with_name("expected"))
        assert_equal(self.load(**extra), parameters(expected, self.class_name, "safetensors"))


def built(folder: Path, load_format: str, extra: dict[str, Any], **options: Any) -> tuple[Any, Any]:
    """vLLM's config and its model."""
    options |= {"load_format": load_format, "model_loader_extra_config": extra}
    config = EngineArgs(str(folder), skip_tokenizer_init=True, **options, **SMALL_ENGINE).create_engine_config()
    with set_current_vllm_config(config):
        return config, get_model(vllm_config=config)


def parameters(folder: Path, class_name: str, load_format: str, **extra: Any) -> State:
    _, model = built(folder, load_format, extra)
    assert type(model).__name__ == class_name
    return dict(model.named_parameters())


def assert_equal(found: State, expected: State) -> None:
    assert found.keys() == expected.keys()
    assert sum(tensor.numel() for tensor in found.values()) > 300_000
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.fixture(params=CLASSES)
def tiny(request: pytest.FixtureRequest, tmp_path: Path) -> Tiny:
    state = tiny_model(request.param, original := tmp_path / "original")
    return Tiny(state, original, without_weights(original, tmp_path / "model"), CLASSES[request.param])


def test_registering_again() -> None:
    from tensorstore_ckpt.integrations.vllm.plugin import register

    register()
    register()


def test_registering_imports_no_reader() -> None:
    code = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); "
        "print(*(name for name in sys.modules if name.startswith('tensorstore_ckpt.')))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.split(".")[1] for name in printed.splitlines()[-1].split()} == {"errors", "version", "integrations"}


def test_a_real_model(smollm: Path, tmp_path: Path) -> None:
    folder = without_weights(smollm, tmp_path / "model")
    tc.convert(smollm, folder / "model.tsckpt")
    assert_equal(parameters(folder, CLASSES["llama"], "tsckpt"), parameters(smollm, CLASSES["llama"], "safetensors"))


@pytest.mark.parametrize(
    ("kind", "class_name"),
    [
        ("gpt2", "GPT2LMHeadModel"),
        ("opt", "OPTForCausalLM"),
        ("gemma2", "Gemma2ForCausalLM"),
        ("gpt_neox", "TransformersForCausalLM"),
        ("phi3", "TransformersForCausalLM"),
    ],
)
def test_other_architectures(kind: str, class_name: str, tmp_path: Path) -> None:
    """Their `state_dict` has names that a safetensors file lacks, and our check for missing weights is the stricter."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    for name, value in {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}.items():
        if hasattr(config, name):
            setattr(config, name, value)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "original")
    tiny = Tiny({}, tmp_path / "original", without_weights(tmp_path / "original", tmp_path / "model"), class_name)
    tc.save(model.state_dict(), tiny.folder / "model.tsckpt")
    assert_equal(tiny.load(), parameters(tiny.original, class_name, "safetensors"))


def test_a_delta_whose_base_has_moved(tiny: Tiny, tmp_path: Path) -> None:
    tc.save(tiny.state, tmp_path / "base.tsckpt")
    new = trained(tiny.state, 1)
    assert tc.save(new, tiny.folder / "new.tsckpt", base=tmp_path / "base.tsckpt").residual_bytes
    moved = (tmp_path / "base.tsckpt").rename(tmp_path / "moved.tsckpt")
    with pytest.raises(tc.NotFoundError, match="base"):
        tiny.load()
    tiny.assert_loads(new, base=str(moved))


def test_a_delta_in_a_bucket(tiny: Tiny, s3: Bucket, monkeypatch: pytest.MonkeyPatch) -> None:
    new = trained(tiny.state, 1)
    tc.save(tiny.state, f"{s3.url}/base.tsckpt")
    tc.save(new, f"{s3.url}/new.tsckpt", base=f"{s3.url}/base.tsckpt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    tiny.assert_loads(new, path=f"{s3.url}/new.tsckpt", storage_options=s3.options)


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_a_wrapped_model_in_a_training_state(tiny: Tiny, suffix: str, tmp_path: Path) -> None:
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in tiny.state.items()}
    tc.save({"model": wrapped, "optimizer": {"moment": torch.ones(3)}, "step": 5}, tmp_path / f"step{suffix}")
    tiny.assert_loads(tiny.state, path=str(tmp_path / f"step{suffix}"))


def test_a_prefix(tiny: Tiny) -> None:
    average = trained(tiny.state, 1)
    tc.save({"policy": tiny.state, "average": average}, tiny.folder / "both.tsckpt")
    with pytest.raises(tc.UsageError, match=r"both.tsckpt.*'prefix'"):
        tiny.load()
    tiny.assert_loads(average, prefix="average")


def test_the_newest_of_a_published_folder(tiny: Tiny, tmp_path: Path) -> None:
    new = trained(tiny.state, 1)
    publisher = tc.Publisher(tmp_path / "live")
    publisher.publish(tiny.state)
    publisher.publish(new)
    publisher.close()
    tiny.assert_loads(new, path=str(tmp_path / "live"))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_head_of_its_own_that_the_config_calls_tied(tiny: Tiny, factor: int) -> None:
    state = tiny.state | {"lm_head.weight": tiny.state["lm_head.weight"] * factor}
    tc.save(state, tiny.folder / "model.tsckpt")
    tiny.assert_loads(state)
    assert ("lm_head.weight" in tiny.load()) == (factor == 2)


@pytest.mark.parametrize("factor", [None, 1, 2])
def test_a_head_in_the_safetensors_of_model_counts_for_nothing(tiny: Tiny, factor: int | None) -> None:
    save_file({name: tensor.clone() for name, tensor in tiny.state.items()}, tiny.folder / "model.safetensors")
    head = tiny.state.pop("lm_head.weight")
    state = tiny.state | ({"lm_head.weight": head * factor} if factor else {})
    tc.save(state, tiny.folder / "model.tsckpt")
    tiny.assert_loads(state)


@pytest.mark.parametrize(
    "name", ["norm", "layers.1.mlp.down_proj", "layers.1.mlp.up_proj", "layers.1.self_attn.k_proj", "embed_tokens"]
)
def test_a_missing_weight_is_refused(tiny: Tiny, name: str) -> None:
    del tiny.state[f"model.{name}.weight"]
    tc.save(tiny.state, tiny.folder / "model.tsckpt")
    with pytest.raises(tc.UsageError, match=r"model.tsckpt.*not initialized"):
        tiny.load()
    tiny.load(enable_weights_track=False)


def test_a_misshapen_weight_is_refused(tiny: Tiny) -> None:
    tc.save(tiny.state | {"model.layers.0.mlp.down_proj.weight": torch.ones(3, 3)}, tiny.folder / "model.tsckpt")
    with pytest.raises(tc.UsageError, match="Check that MODEL is the model that was saved"):
        tiny.load()


def test_damage_is_refused(tiny: Tiny) -> None:
    tc.save(tiny.state, tiny.folder / "model.tsckpt")
    damage(tiny.folder / "model.tsckpt")
    with pytest.raises(tc.CorruptError):
        tiny.load()


def test_bad_options_are_refused(tiny: Tiny) -> None:
    with pytest.raises(tc.NotFoundError, match="tsckpt convert"):
        tiny.load()
    with pytest.raises(tc.UsageError, match="Did you mean 'prefix'"):
        tiny.load(prefx="model")
