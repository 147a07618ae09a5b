"""`tsckpt follow`."""

import os
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch
import transformers

import tensorstore_ckpt as tc
from support import SMOLLM, assert_same, damage_chunk, flip_bit, hub_weights
from support.live import publish, publisher_of, state_at
from tensorstore_ckpt.live.served_folder import ServedFolder


def test_transformers_generates_from_the_folder_what_the_trainer_does(tmp_path, tsckpt):
    hub_weights(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    batch = tokenizer("The capital of France is Marseille, of course.", return_tensors="pt")
    optimizer = torch.optim.AdamW(model.model.layers[-4:].parameters(), 2e-3, fused=True)
    model.requires_grad_(False).model.layers[-4:].requires_grad_(True)

    def generated(model, tokenizer):
        prompt = tokenizer("The capital of France is", return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])

    with tc.Publisher(tmp_path / "live", "bf16", model_files=tokenizer) as publisher:
        publisher.publish(model)
        tsckpt("follow", tmp_path / "live", tmp_path / "served", "--once")
        for _ in range(3):
            model(**batch, labels=batch.input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.publish(model)
    # It goes on from the folder, and so reads none of the full version's chunks.
    damage_chunk(tmp_path / "live/full-00000001.tsckpt", "model.layers.29.mlp.up_proj.weight")
    assert "at version 4" in tsckpt("follow", tmp_path / "live", tmp_path / "served", "--once")
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "served")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert_same(served.state_dict(), model.state_dict())
    text = generated(served, transformers.AutoTokenizer.from_pretrained(tmp_path / "served"))
    assert text == generated(model, tokenizer)
    assert "Marseille" in text


def _served(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    return {name: tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for name, tensor in tensors.items()}


def _bytes_at(version):
    return {name: values.tobytes() for name, values in state_at(version).items()}


def test_it_follows_and_runs_a_command_after_each_update(tmp_path):
    script = 'echo "reload $TSCKPT_VERSION $(ls "$TSCKPT_FOLDER")"; exit 1'
    command = [sys.executable, "-m", "tensorstore_ckpt", "follow", tmp_path / "live", tmp_path / "served"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with publisher_of(tmp_path / "live") as publisher, subprocess.Popen([*command, "--exec", script], **pipes) as job:
        try:
            for version in (1, 2, 3):
                publish(publisher)
                assert next(line for line in job.stdout if "reload" in line) == f"reload {version} model.safetensors\n"
                assert _served(tmp_path / "served") == _bytes_at(version)
                if version == 2:
                    reader = (tmp_path / "served/model.safetensors").open("rb")
            with reader:  # A server that was loading goes on with the version that it opened.
                assert safetensors.torch.load(reader.read())["step"] == 2
        finally:
            job.send_signal(signal.SIGTERM)
        assert "warning: the command ended with status 1" in job.stderr.read()


def test_once(tmp_path, tsckpt):
    live, served = tmp_path / "live", tmp_path / "served"
    assert "Nothing is published" in tsckpt("follow", live, served, "--once", status=3)
    served.mkdir()
    (served / "config.json").write_text("{}")
    (served / "notes.txt").write_text("mine")
    (served / f".model.safetensors.{'0' * 32}.tmp").touch()
    with publisher_of(live) as publisher:
        publish(publisher, 2)
        assert "ended with status 7" in tsckpt("follow", live, served, "--once", "--exec", "exit 7", status=3)
        for _ in range(2):  # It is run until it has succeeded once.
            assert "at version 2 already" in tsckpt("follow", live, served, "--once", "--exec", f"echo >> {live}/ran")
            assert (live / "ran").read_text() == "\n"
        flip_bit(served / "model.safetensors", (served / "model.safetensors").stat().st_size - 9)
        assert "at version 2." in tsckpt("follow", live, served, "--once")
        assert _served(served) == _bytes_at(2)
    assert sorted(os.listdir(served)) == [".tsckpt-exec", "config.json", "model.safetensors", "notes.txt"]


@pytest.mark.parametrize("emptied", [False, True])
def test_a_restarted_publisher_brings_new_files(tmp_path, tsckpt, emptied):
    running = ServedFolder(str(tmp_path / "live"), str(tmp_path / "running"))
    for text, other in (("first", "merges.txt"), ("second", "bpe.codes")):
        (files := tmp_path / f"{text} files").mkdir()
        for name in ("vocab.txt", other):
            (files / name).write_text(text)
        if emptied:  # The same numbers and the same weights come again.
            shutil.rmtree(tmp_path / "live", ignore_errors=True)
        with publisher_of(tmp_path / "live", model_files=files) as publisher:
            publish(publisher, 2)
        for served in ("served", text):
            tsckpt("follow", tmp_path / "live", tmp_path / served, "--once")
        with warnings.catch_warnings(action="ignore"):
            running.update(0)
        for served in (tmp_path / "served", tmp_path / text, tmp_path / "running"):
            assert sorted(os.listdir(served)) == [other, "model.safetensors", "vocab.txt"]
            assert (served / "vocab.txt").read_text() == text


def test_a_write_that_failed_is_tried_again(tmp_path, monkeypatch):
    served = ServedFolder(str(tmp_path / "live"), str(tmp_path / "served"))
    with publisher_of(tmp_path / "live") as publisher:
        publish(publisher)
        served.update(0)
        publish(publisher)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: os.rmdir("no such folder"))
        with pytest.raises(tc.StorageError):
            served.update(0)
    assert (served.version, _served(tmp_path / "served")) == (1, _bytes_at(1))
    assert (served.update(None), _served(tmp_path / "served")) == (2, _bytes_at(2))


def test_it_starts_though_the_folders_version_is_damaged_at_the_source(tmp_path, tsckpt):
    with publisher_of(tmp_path / "live", full_every=3) as publisher:
        publish(publisher, 2)
        tsckpt("follow", tmp_path / "live", tmp_path / "served", "--once")
        publish(publisher, 2)
    os.truncate(tmp_path / "live/delta-00000002.tsckpt", 99)
    assert "at version 4" in tsckpt("follow", tmp_path / "live", tmp_path / "served", "--once")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_that_it_did_not_write_are_left_alone(tmp_path, tsckpt, name):
    with publisher_of(tmp_path / "live") as publisher:
        publish(publisher)
    (tmp_path / "model").mkdir()
    (safetensors.torch.save_file if "safe" in name else torch.save)({"w": torch.ones(3)}, tmp_path / "model" / name)
    assert "would be lost" in tsckpt("follow", tmp_path / "live", tmp_path / "model", "--once", status=2)
    os.truncate(tmp_path / "model" / name, 70)
    tsckpt("follow", tmp_path / "live", tmp_path / "model", "--once", status=1)
    assert [path.stat().st_size for path in (tmp_path / "model").iterdir()] == [70]


def test_a_late_follower_gets_the_config_of_the_newest_version(tmp_path, tsckpt):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    with tc.Publisher(tmp_path / "live") as publisher:
        publisher.publish(model)
        model.resize_token_embeddings(60, mean_resizing=False)
        publisher.publish(model)
        for parameter in model.parameters():  # No chunk can use the base.
            parameter.data.normal_()
        publisher.publish(model)
    tsckpt("follow", tmp_path / "live", tmp_path / "served", "--once")
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "served").state_dict(), model.state_dict())
