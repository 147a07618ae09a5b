"""A training step that holds a PEFT adapter alone: its config, its export, and the model that it loads as."""

import json

import peft
import pytest
import torch
import transformers

import tensorstore_ckpt as tc
from tensorstore_ckpt.foreign.model_files import files_of_model, unpack_files

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("base"))
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, pad_token_id=0)).save_pretrained(folder)
    return folder


def stock(base, kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(base, **options)


def lora(**settings):
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "up_proj"]} | settings
    return peft.LoraConfig(r=2, **settings)


def settings_of(text):
    return {key: sorted(value) if isinstance(value, list) else value for key, value in json.loads(text).items()}


@pytest.mark.parametrize(
    "config", [lora(), lora(task_type=None), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)]
)
def test_the_config_is_the_one_that_peft_writes(base, tmp_path, config):
    model = peft.get_peft_model(stock(base), config)
    files = files_of_model(model)
    assert not model.active_peft_config.inference_mode
    assert files_of_model(torch.nn.DataParallel(torch.compile(model, backend="eager"))) == files
    model.save_pretrained(tmp_path)
    assert list(files) == ["adapter_config.json"]
    assert settings_of(files["adapter_config.json"]) == settings_of((tmp_path / "adapter_config.json").read_text())
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == base


def test_a_publisher_describes_the_whole_model_and_a_step_the_adapter(base, tmp_path):
    model = stock(base)
    model.add_adapter(lora())
    settings = json.loads(files_of_model(model)["adapter_config.json"])
    assert (settings["base_model_name_or_path"], settings["target_modules"]) == (base, ["q_proj", "up_proj", "v_proj"])
    for name, whole, expected in (
        ("added", model, ["config.json", "generation_config.json"]),
        ("wrapped", peft.get_peft_model(stock(base), lora()), []),
    ):
        with tc.Publisher(tmp_path / name) as publisher:
            publisher.publish(whole)
        with tc.open(tmp_path / name / "full-00000001.tsckpt") as version:
            assert list(unpack_files(version.metadata, name)) == expected
