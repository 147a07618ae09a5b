"""A model's folder that we write loads with its own library, or is not written."""

import peft
import pytest
import torch
import transformers

import tensorstore_ckpt as tc
from support import assert_same
from support.killed_trainer import make_trainer, tiny_model
from tensorstore_ckpt.foreign.model_files import FILES_KEY, config_files, pack_files


def config_metadata(model):
    return {FILES_KEY: pack_files(config_files(model))}


pytestmark = pytest.mark.filterwarnings("ignore:.*each tied tensor", "ignore:.*no place for the metadata")


@pytest.fixture(params=["safetensors", "torch"])
def format(request):
    return request.param


def assert_loads_as(folder, model):
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


def test_a_trainers_step_gives_its_model(tmp_path, format):
    trainer = make_trainer(tmp_path / "run", max_steps=1)
    trainer.train()
    step, out = tc.CheckpointManager(tmp_path / "run", readonly=True).path(1), tmp_path / "out"
    with pytest.raises(tc.CheckpointError, match="prefix="):
        tc.convert(step, f"{out}/", format=format, prefix="")
    assert not out.exists()
    random_state = torch.get_rng_state()
    tc.convert(step, f"{out}/", format=format)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_loads_as(out, trainer.model)


@pytest.mark.parametrize(
    ("rename", "select", "message"),
    [
        (lambda name: f"module.{name}", None, "a wrapper has added .*prefix='module'"),
        (lambda name: f"_orig_mod.{name}", None, "prefix='_orig_mod'"),
        (lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module."), None, r"open\(rename=\)"),
        (lambda name: f"state_dict/{name}", None, "nested.*prefix='state_dict'"),
        (lambda name: f"net.{name}", None, "from random values, and has no use for 'net."),
        (lambda name: name.replace("ln_f.bias", "ln_f.b"), None, "start 'transformer.ln_f.bias' from random"),
        (str, "*.weight", "from random values"),
    ],
)
def test_names_that_transformers_would_not_find(tmp_path, format, rename, select, message):
    model = tiny_model()
    data = tc.dumps({rename(name): value for name, value in model.state_dict().items()}, config_metadata(model))
    with pytest.raises(tc.UsageError, match=f"would not load as a model: .*{message}"):
        tc.convert(data, f"{tmp_path}/out/", format=format, select=select)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_lacks_a_layer_itself_can_be_copied(tmp_path):
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path / "bert")
    with pytest.warns(tc.CheckpointWarning, match="finds no 'pooler"):
        tc.convert(tmp_path / "bert", tmp_path / "copy", format="safetensors")
    assert tc.diff(tmp_path / "bert", tmp_path / "copy").equal


def test_shapes_that_the_config_contradicts(tmp_path):
    model = tiny_model()
    data = tc.dumps(model.state_dict() | {"transformer.wpe.weight": torch.ones(3, 16)}, config_metadata(model))
    with pytest.raises(tc.UsageError, match="other shapes for 'transformer.wpe.weight'"):
        tc.convert(data, tmp_path / "out", format="safetensors")


def test_names_that_transformers_maps_are_written(tmp_path, capfd):
    model = tiny_model()
    data = tc.dumps(model.transformer.state_dict(), config_metadata(model))
    capfd.readouterr()
    tc.convert(data, tmp_path / "out", format="safetensors")
    assert capfd.readouterr() == ("", "")
    assert_loads_as(tmp_path / "out", model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The copy leaves out 'README.md' of")
def test_an_adapter_keeps_the_name_that_peft_looks_for(tmp_path, format):
    adapted = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    tc.convert(tmp_path / "adapter", f"{tmp_path}/out/", format=format)
    loaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out", local_files_only=True)
    assert_same(dict(loaded.state_dict()), dict(adapted.state_dict()))
    with pytest.raises(tc.UsageError, match="PEFT reads no shards"):
        tc.convert(tmp_path / "adapter", tmp_path / "shards", format=format, max_shard_size=10)
