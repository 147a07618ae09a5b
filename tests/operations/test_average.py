"""`average`."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk


def noise(seed, shape=(40, 30), dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_mean_of_any_sources_is_rounded_once(tmp_path, dtype):
    a, b, c = (noise(seed, dtype=dtype) for seed in range(3))
    tc.save({"w": a, "step": 1}, tmp_path / "a.tsckpt", chunk_size=256)
    tc.convert(tc.dumps({"w": b}), tmp_path / "b.safetensors")
    expected = (a.astype("f8") / 4 + b.astype("f8") / 4 + c.astype("f8") / 2).astype(dtype)
    with tc.average([tmp_path / "a.tsckpt", tmp_path / "b.safetensors", {"w": c, "step": 3}], [1, 1, 2]) as mean:
        assert_same(tc.load(mean), {"w": expected, "step": 3})
        assert_same(mean["w"][3:20, ::7], expected[3:20, ::7])
        tc.convert(mean, tmp_path / "mean.h5", chunk_size=512)
    assert_same(tc.load(tmp_path / "mean.h5")["w"], expected)


def test_narrow_types_do_not_overflow_or_drop_small_terms():
    halves = [{"w": np.array([60000, value], np.float16)} for value in (2048, 1, 1, 2)]
    assert tc.load(tc.average(halves))["w"].tolist() == [60000, 513]


def test_what_all_agree_on_keeps_its_bits():
    state = {"frozen": noise(0, dtype="f8"), "mask": np.array([-np.inf, -0.0]), "z": np.array(1j), "none": np.ones(0)}
    assert_same(tc.load(tc.average([state] * 3, [2.3, -1, 0.4])), state)


def test_other_types_and_quantized_sources_give_a_type_that_holds_them():
    quantized = tc.dumps({"w": noise(0, (64, 64))}, rules=tc.Rule("*", bits=4))
    half = noise(1, (64, 64), np.float16)
    expected = ((tc.loads(quantized)["w"].astype("f8") + half) / 2).astype("f4")
    assert_same(tc.load(tc.average([quantized, {"w": half}]))["w"], expected)


def test_a_source_of_no_weight_does_not_count():
    assert tc.load(tc.average([{"w": np.ones(1)}, {"w": np.full(1, np.nan)}], [1, 0]))["w"].tolist() == [1]


def test_it_matches_torchs_averaged_model_and_takes_counters_from_the_last():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    stock, saved = torch.optim.swa_utils.AveragedModel(model, use_buffers=True), []
    for _ in range(3):
        model(torch.randn(8, 4))[0].sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        stock.update_parameters(model)
        saved.append(tc.dumps(model.state_dict()))
    with pytest.warns(tc.CheckpointWarning, match="1.num_batches_tracked"):
        tc.load_into(model, tc.average(saved))
    stock.module[1].num_batches_tracked.fill_(3)
    torch.testing.assert_close(model.state_dict(), stock.module.state_dict())


def test_a_tie_holds_only_if_every_source_has_it():
    a, b = noise(0), noise(1)
    tied = tc.load(tc.average([{"x": a, "y": a}, {"x": b, "y": b}]))
    assert tied["x"] is tied["y"]
    apart = tc.load(tc.average([{"x": a, "y": b}, {"x": b, "y": b}]))
    assert_same(apart, {"x": tied["x"], "y": b})


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ("a.tsckpt", None, "list of one or more"),
        ([], None, "list of one or more"),
        ([{"w": noise(0)}] * 2, [1], "2 finite numbers"),
        ([{"w": noise(0)}] * 2, [1, np.nan], "2 finite numbers"),
        ([{"w": noise(0)}] * 3, [0.1, 0.2, -0.3], "add up to zero"),
        ([{"w": noise(0), "b": noise(0)}, {"w": noise(0)}], None, "has 'b', which"),
        ([{"w": noise(0)}, {"w": noise(0), "b": noise(0)}], None, "has 'b', which"),
        ([{"w": noise(0)}, {"w": noise(0, (1, 30))}], None, r"float32 \[1, 30\]"),
        ([{"w": noise(0, dtype="i4")}, {"w": noise(0)}], None, "is int32"),
        ([{"w": noise(seed, dtype="i4")} for seed in (0, 1)], None, "has no mean"),
        (
            [{"w": noise(seed, dtype=ml_dtypes.float8_e4m3fn), "w_scale_inv": noise(seed, 1)} for seed in (0, 1)],
            None,
            "has no mean",
        ),
        ([{"w": torch.from_numpy(noise(seed)).to_sparse()} for seed in (0, 1)], None, "has no mean"),
    ],
)
def test_what_has_no_mean_is_refused(sources, weights, message):
    with pytest.raises(tc.UsageError, match=message):
        tc.average(sources, weights)


def test_it_is_lazy_streams_and_goes_to_another_process(tmp_path):
    paths = [tmp_path / f"{seed}.tsckpt" for seed in range(3)]
    for seed, path in enumerate(paths):
        tc.save({"big": np.full((2048, 2048), seed, np.float32), "w": noise(seed)}, path, chunk_size=65536)
    damage_chunk(paths[0], "w")
    with tc.average(paths) as mean, pickle.loads(pickle.dumps(mean)) as sent:
        tracemalloc.start()
        tc.convert(sent, tmp_path / "mean.tsckpt", select="big", threads=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with pytest.raises(tc.CorruptError):
            mean["w"][...]
    assert peak < 8_000_000
    assert (tc.load(tmp_path / "mean.tsckpt")["big"] == 1).all()


def test_the_command_gives_a_folder_that_transformers_loads(tsckpt, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, bos_token_id=0, eos_token_id=0)
    a, b = (transformers.GPT2LMHeadModel(config) for _ in "ab")
    a.save_pretrained(tmp_path / "a")
    b.save_pretrained(tmp_path / "b")
    (tmp_path / "b" / "tokenizer.json").write_bytes(vocabulary := b" " * 100_000)
    arguments = ("average", tmp_path / "a", tmp_path / "b", "--weights", "3,1", "--output")
    tsckpt(*arguments, tmp_path / "mean", "--format", "safetensors")
    assert (tmp_path / "mean" / "tokenizer.json").read_bytes() == vocabulary
    mean = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "mean")
    torch.testing.assert_close(mean.lm_head.weight, a.lm_head.weight * 0.75 + b.lm_head.weight * 0.25)
    assert "Choose another name" in tsckpt(*arguments, tmp_path / "a" / "model.safetensors", status=2)
    assert "Choose another name" in tsckpt(*arguments, tmp_path / "b", "--format", "safetensors", status=2)


def test_the_mean_of_steps_is_no_step(tsckpt, tmp_path):
    with tc.CheckpointManager(tmp_path / "run", keep_last=1, keep_every=1, trim_older_to="model") as manager:
        for step in (1, 2):
            manager.save(step, {"model": {"w": np.full(2, step, "f4")}, "moment": np.ones(2)}, metrics={"loss": 1})
    arguments = ("average", manager.path(1), manager.path(2), "--output")
    assert "prefix='model'" in tsckpt(*arguments, tmp_path / "mean.tsckpt", status=2)
    tsckpt(*arguments, manager.path(2), "--prefix", "model", status=2)
    tsckpt(*arguments, tmp_path / "run", "--prefix", "model", status=2)
    tsckpt(*arguments, tmp_path / "mean.tsckpt", "--prefix", "model")
    with tc.open(tmp_path / "mean.tsckpt") as mean:
        assert (mean["w"][...].tolist(), mean.metadata) == ([1.5, 1.5], {})
