"""A training step with a model, or with a PEFT adapter alone: its config, its export, and what it loads as."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers

import tensorstore_ckpt as tc
from tensorstore_ckpt.foreign.model_files import FILES_KEY, files_of_model, pack_files, read_given_files, unpack_files
from tensorstore_ckpt.integrations.transformers import TensorstoreTrainer, from_pretrained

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


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("?abc")}, "?"))
    templates = {"default": "{{ messages[0].content }}", "tools": "T{{ messages[0].content }}"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates, eos_token="c")


def save_run(folder, model, processor=(), change=lambda weights: weights, **settings):
    """Two steps as the Trainer saves them, each after a change of all that is trained."""
    with tc.CheckpointManager(folder) as run, warnings.catch_warnings(action="ignore", category=UserWarning):
        for step in (1, 2):
            with torch.no_grad():
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight += torch.randn_like(weight) / 8
            files = files_of_model(model) | read_given_files(processor, None)
            if settings:
                files["adapter_config.json"] = json.dumps(json.loads(files["adapter_config.json"]) | settings).encode()
            weights = peft.get_peft_model_state_dict(model) if isinstance(model, peft.PeftModel) else model.state_dict()
            state = {"model": change(weights), "optimizer": {"state": {0: torch.ones(3)}}, "trainer": {"step": step}}
            run.save(step, state, metadata={FILES_KEY: pack_files(files)})
    return folder


def train(model, run):
    tokens = torch.arange(1, 7)
    arguments = transformers.TrainingArguments(run, max_steps=2, learning_rate=0.1, report_to=[], use_cpu=True)
    TensorstoreTrainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    return run


def logits(model):
    return model.eval()(input_ids=torch.tensor([[1, 2, 3, 5]])).logits.detach()


def test_a_run_exports_as_a_folder_that_transformers_loads(base, tmp_path, tsckpt):
    model = stock(base)
    run = save_run(tmp_path / "run", model, tokenizer())
    for _ in range(2):  # The second replaces the first.
        tsckpt("convert", run, tmp_path / "model", "--format", "safetensors")
    assert torch.equal(logits(stock(tmp_path / "model")), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == tokenizer().chat_template
    assert torch.equal(logits(from_pretrained(run)), logits(model))
    tc.convert(tmp_path / "model", tmp_path / "again.tsckpt")
    with tc.open(tmp_path / "again.tsckpt") as again:
        assert "additional_chat_templates/tools.jinja" in again.metadata[FILES_KEY]
    (tmp_path / "model/additional_chat_templates/mine.jinja").write_text("")
    with pytest.raises(tc.UsageError, match="mine.jinja', which is no part of this export"):
        tc.convert(run, tmp_path / "model", format="safetensors")
    with pytest.warns(tc.CheckpointWarning):  # One file gets the whole state, as it always did.
        tc.convert(run, tmp_path / "whole.safetensors")
    assert tc.diff(run, tmp_path / "whole.safetensors").equal


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # transformers leaves named templates open.
def test_a_processor_with_two_tokenizers_survives(base, tmp_path):
    images = transformers.BlipImageProcessor(size={"height": 8, "width": 8})
    processor = transformers.InstructBlipProcessor(images, tokenizer(), tokenizer(), num_query_tokens=3)
    processor.qformer_tokenizer.chat_template = None
    tc.convert(save_run(tmp_path / "run", stock(base), processor), tmp_path / "model", format="safetensors")
    loaded = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    assert (type(loaded), loaded.num_query_tokens, loaded.image_processor.size.width) == (type(processor), 3, 8)
    assert loaded.qformer_tokenizer.get_vocab() == tokenizer().get_vocab()


def test_files_that_are_not_kept_are_named_and_none_leaves_its_folder():
    class Odd:
        def save_pretrained(self, folder):
            for name in ("tokenizer.json", "tokenization_odd.py"):
                Path(folder, name).write_text("{}")

    with pytest.warns(tc.CheckpointWarning, match="tokenization_odd.py"):
        assert list(read_given_files(Odd(), None)) == ["tokenizer.json"]
    for name in ("../config.json", "/config.json", "a/b_tokenizer/vocab.txt", "additional_chat_templates/a.py"):
        with pytest.raises(tc.CorruptError, match="no config or tokenizer file"):
            unpack_files({FILES_KEY: pack_files({name: b""})}, "it")


def test_an_adapter_run_exports_loads_and_merges(base, tmp_path, tsckpt):
    model = peft.get_peft_model(stock(base), lora(modules_to_save=["norm"]))
    run, expected = save_run(tmp_path / "run", model, tokenizer()), logits(model)
    assert not torch.allclose(expected, logits(stock(base)), atol=1e-3)
    tsckpt("convert", run, tmp_path / "adapter", "--format", "safetensors")
    model.save_pretrained(tmp_path / "theirs")
    assert tc.diff(tmp_path / "adapter/adapter_model.safetensors", tmp_path / "theirs").equal
    for loaded in (
        peft.PeftModel.from_pretrained(stock(base), tmp_path / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        from_pretrained(run),
        from_pretrained(tmp_path / "theirs"),
        from_pretrained(run, base_model=stock(base)),
        from_pretrained(run, base_model=Path(base)),
    ):
        assert type(loaded) is peft.PeftModelForCausalLM
        assert not loaded.training
        assert torch.equal(logits(loaded), expected)
    shutil.copytree(base, tmp_path / "base")
    (tmp_path / "base/special_tokens_map.json").write_text('{"eos_token": "a"}')
    with warnings.catch_warnings(action="default"):
        printed = tsckpt("convert", tmp_path / "base", tmp_path / "merged", "--lora", run, "--format", "safetensors")
    assert "leaves out 'special_tokens_map.json'" in printed
    assert torch.allclose(logits(stock(tmp_path / "merged")), expected, atol=1e-6)
    merged = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (merged.eos_token, merged.chat_template) == ("c", tokenizer().chat_template)


def with_second_adapter(base):
    model = peft.get_peft_model(stock(base), lora(target_modules=["k_proj"], modules_to_save=["lm_head"]))
    model.add_adapter("second", lora())
    model.set_adapter("second")
    return model


def added(base):
    (model := stock(base)).add_adapter(lora())
    return model


def nameless(base):
    return peft.get_peft_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), lora())


@pytest.mark.parametrize("make", [with_second_adapter, added, nameless])
def test_no_reader_drops_the_base_weights_that_a_step_holds(base, tmp_path, make):
    model, run = make(base), tmp_path / "run"
    for name, weight in model.named_parameters():
        weight.requires_grad |= name.endswith(("norm.weight", "proj.base_layer.weight", "original_module.weight"))
    with warnings.catch_warnings(action="ignore"):
        train(model, run)
    with warnings.catch_warnings(record=True, action="always", category=tc.CheckpointWarning) as caught:
        loaded = [from_pretrained(run, base_model=base)]
        for prefix in (None, "model"):
            tc.convert(run, tmp_path / "adapter", format="safetensors", prefix=prefix)
            loaded.append(peft.PeftModel.from_pretrained(stock(base), tmp_path / "adapter"))
        with tc.merge_lora(base, run) as merged:
            tc.convert(merged, tmp_path / "merged", format="safetensors")
    assert all(torch.equal(logits(each), logits(model)) for each in loaded)
    assert torch.allclose(logits(stock(tmp_path / "merged")), logits(model), atol=1e-5)
    assert ["without 3 tensors" in str(each.message) for each in caught] == [True] * 4 * (make is with_second_adapter)


def resized(base):
    model = stock(base)
    model.resize_token_embeddings(30, mean_resizing=False)
    return model


def classifier(base):
    return stock(base, transformers.AutoModelForSequenceClassification)


@pytest.mark.parametrize(
    ("make_base", "config"),
    [
        (resized, lora()),
        (resized, lora(modules_to_save=["embed_tokens", "lm_head"])),
        (resized, lora(target_modules=["embed_tokens", "lm_head", "q_proj"])),
        (resized, lora(trainable_token_indices=[3, 28])),
        (classifier, lora(task_type="SEQ_CLS")),
        (classifier, lora(task_type=None, modules_to_save=["score"], use_dora=True)),
        (stock, peft.IA3Config(task_type="CAUSAL_LM")),
        (stock, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        (stock, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    ],
)
def test_other_adapters_load_as_they_were(base, tmp_path, make_base, config):
    model = peft.get_peft_model(make_base(base), config)
    assert torch.equal(logits(from_pretrained(save_run(tmp_path, model))), logits(model))


def test_a_narrower_base_does_not_round_what_the_adapter_replaces(base, tmp_path):
    stock(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(stock(str(tmp_path / "base"), dtype=torch.float32), lora(modules_to_save=["lm_head"]))
    assert torch.equal(logits(from_pretrained(save_run(tmp_path / "run", model))), logits(model))


@pytest.mark.parametrize(
    ("saving", "message"),
    [
        ({"change": lambda weights: dict(list(weights.items())[1:])}, r"(?s)does not fit.*q_proj.lora_A"),
        ({"target_modules": ["q_proj"]}, r"(?s)does not fit.*v_proj.lora_A"),
        ({"r": 3}, r"(?s)does not fit.*size mismatch"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "http://127.0.0.1:1/model"}, "no folder here and no name on the Hub"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "never run"),
        ({"peft_type": "NEW"}, "Upgrade PEFT"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_whole_is_refused(base, tmp_path, saving, message):
    run = save_run(tmp_path, peft.get_peft_model(stock(base), lora()), **saving)
    with pytest.raises(tc.CheckpointError, match=message):
        from_pretrained(run)


def test_a_base_that_cannot_be_used_is_refused(base, tmp_path):
    model = peft.get_peft_model(stock(base), lora())
    run = save_run(tmp_path / "run", model)
    with tc.open(base) as whole:
        tc.convert(whole, tmp_path / "part.tsckpt", select="model.*")
    for options, message in (
        ({"base_model": tmp_path / "part.tsckpt"}, "lm_head.weight"),
        ({"base_model": tmp_path / "absent"}, "Cannot find the base"),
        ({"base_model": model}, "has an adapter already"),
        ({"base_model": stock(base), "dtype": "bf16"}, "built already"),
    ):
        with pytest.raises(tc.CheckpointError, match=message):
            from_pretrained(run, **options)
    with pytest.raises(tc.UsageError, match="is no PEFT adapter"):
        from_pretrained(base, base_model=base)
    headless = save_run(
        tmp_path / "headless", peft.get_peft_model(resized(base), lora(target_modules=["embed_tokens"]))
    )
    with pytest.raises(tc.UsageError, match="another vocabulary, but no 'lm_head.weight'"):
        from_pretrained(headless)


def tied_model(folder, untie=False):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)).save_pretrained(folder)
    model = stock(folder)
    if untie:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.config.tie_word_embeddings = untie != "config"
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("untie", [None, "weights", "config"])
@pytest.mark.parametrize(
    ("trained", "targets"),
    [
        (["lm_head"], ["q_proj"]),
        (["embed_tokens"], ["q_proj"]),
        (["lm_head", "embed_tokens"], ["q_proj"]),
        (["lm_head", "embed_tokens"], ["lm_head", "embed_tokens"]),
        (["embed_tokens"], ["embed_tokens"]),
        (["lm_head"], ["embed_tokens"]),
    ],
)
def test_a_head_that_was_trained_apart_from_its_embedding_loads_apart(tmp_path, untie, trained, targets):
    model, run = tied_model(tmp_path, untie), tmp_path / "run"
    layers = {"lm_head": model.lm_head, "embed_tokens": model.model.embed_tokens}
    model = peft.get_peft_model(model, lora(target_modules=targets))
    for name in trained:
        layers[name].weight.requires_grad = True
    loaded = from_pretrained(train(model, run))
    assert torch.equal(logits(loaded), logits(model))
    if untie and len(targets) == 2:
        merged = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        with tc.merge_lora(stock(tmp_path).state_dict(), run) as weights:
            tc.load_into(merged, weights)
        assert torch.allclose(logits(merged), logits(model), atol=1e-4)
    if untie:
        loaded.tie_weights()
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == (untie is None)


@pytest.mark.filterwarnings("ignore")
def test_a_later_adapter_on_the_head_leaves_it_tied(tmp_path):
    train(model := peft.get_peft_model(tied_model(tmp_path), lora()), tmp_path / "first")
    model.add_adapter("second", lora(modules_to_save=["lm_head"]))
    model.set_adapter("default")
    loaded = from_pretrained(train(model, tmp_path / "second"))
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


@pytest.mark.filterwarnings("ignore")
def test_trainable_tokens_of_an_untied_model_do_not_reach_a_tied_head(tmp_path):
    base = tied_model(tmp_path, "config")
    spare = copy.deepcopy(base)
    run = train(model := peft.get_peft_model(base, lora(trainable_token_indices=[1, 2])), tmp_path / "run")
    with pytest.raises(tc.UsageError, match="a base whose head is untied"):
        from_pretrained(run)
    assert torch.equal(logits(from_pretrained(run, base_model=spare)), logits(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
def test_trainable_tokens_of_a_tied_model_load(tmp_path, layer):
    model = peft.get_peft_model(tied_model(tmp_path), lora(trainable_token_indices={layer: [1, 2]}))
    assert torch.equal(logits(from_pretrained(train(model, tmp_path / "run"))), logits(model))
