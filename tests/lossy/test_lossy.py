"""Casting, quantization and pruning."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorstore_ckpt as tc
from support import DISTILBERT, assert_same, hub_weights, weights

STATE = {"a": weights((70, 90)), "b": (weights((5, 4, 33), seed=1) * 9).astype("bfloat16"), "step": 3}
UNTOUCHED = {"ids": np.arange(99), "mask": np.ones(9, bool), "roots": weights(9, "c8"), "0-d": np.array(1001, "f4")}
LOSSY = [
    {"dtype": "fp16"},
    {"bits": 4},
    {"prune": 0.5},
    {"prune_below": 0.01},
    {"prune": 0.3, "bits": 8, "dtype": "f2"},
]


@pytest.mark.parametrize("options", LOSSY, ids=str)
def test_save_load_and_convert_agree_and_report_the_true_error(path, options):
    rules = [tc.Rule("*", **options)]
    report = tc.save(STATE | UNTOUCHED, path, rules=rules, chunk_size=1000)
    saved, exact = tc.load(path), tc.dumps(STATE | UNTOUCHED)
    assert_same(tc.load(exact, rules=rules), saved)
    tc.convert(exact, path.with_stem("converted"), rules=rules)
    assert_same(tc.load(path.with_stem("converted")), saved)
    assert_same({name: saved[name] for name in UNTOUCHED}, UNTOUCHED)
    assert_same(tc.open(path)["a"][3:60:7, [80, 2]], saved["a"][3:60:7, [80, 2]])
    assert (report.losses.keys(), report.raw_bytes) == ({"a", "b"}, tc.save(STATE | UNTOUCHED, path).raw_bytes)
    for name, loss in report.losses.items():
        errors = saved[name].astype("f8") - STATE[name].astype("f8")
        expected = (np.linalg.norm(errors) / np.linalg.norm(STATE[name].astype("f8")), np.abs(errors).max())
        assert (loss.relative_error, loss.max_error) == pytest.approx(expected, rel=1e-4)
    assert tc.verify(path.with_stem("converted")).ok


@pytest.mark.parametrize(("dtype", "largest"), [("fp16", 65504), ("fp8", 448), ("float8_e5m2", 57344)])
def test_a_cast_clamps_and_reports_overflow(dtype, largest):
    array = np.array([1, 1e6, -1e6, math.nan], "f4")
    with pytest.warns(tc.CheckpointWarning, match=r"2 values in \['x'\] overflowed"):
        data = tc.dumps({"x": array}, rules=[tc.Rule("x", dtype=dtype)])
    np.testing.assert_equal(tc.loads(data)["x"].astype("f4"), [1, largest, -largest, math.nan])
    with pytest.warns(tc.CheckpointWarning, match="overflowed"):
        tc.load(tc.dumps({"x": array}), rules=[tc.Rule("x", dtype=dtype)])


def test_a_cast_rounds_as_torch_does():
    tensor = torch.randn(100_000)
    assert_same(tc.loads(tc.dumps(tensor, rules=[tc.Rule("*", dtype=torch.bfloat16)])), tensor.bfloat16())


@given(
    data=st.data(),
    dtype=st.sampled_from(["f2", "f4", "f8", "bfloat16"]),
    shape=hnp.array_shapes(max_dims=3, max_side=9),
    bits=st.sampled_from([8, 4, 2]),
    group_size=st.sampled_from([None, 1, 5, 1000, "channel"]),
)
def test_each_value_is_within_one_step_and_zero_stays_zero(data, dtype, shape, bits, group_size):
    info = ml_dtypes.finfo(np.dtype(dtype))
    values = (
        st.floats(-float(info.max), float(info.max))
        | st.floats(-1, 1)
        | st.sampled_from([0, float(info.smallest_subnormal)])
    )
    array = data.draw(hnp.arrays("f8", shape, elements=values)).astype(dtype)
    tensor = tc.open(tc.dumps(array, rules=[tc.Rule("*", bits=bits, group_size=group_size)]))[""]
    found, parts = tensor[...], tensor.quantized()
    assert (found.dtype, found.shape, parts.codes.shape, int(parts.codes.max()) < 1 << bits) == (
        dtype,
        shape,
        shape,
        True,
    )
    steps = parts.scales[np.arange(array.size) // parts.group_size].reshape(shape)
    assert (np.abs(found.astype("f8") / 2 - array.astype("f8") / 2) <= steps.astype("f8") / 2 + 5e-324).all()
    assert not found[array == 0].astype("f8").any()


@pytest.mark.parametrize("constant", [0, 0.1, -3e30])
def test_a_constant_tensor_returns_exactly(constant):
    array = np.full((9, 50), constant, "f4")
    assert_same(tc.loads(tc.dumps(array, rules=[tc.Rule("*", bits=2)])), array)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_nan_and_infinity_are_refused_by_name(path, bad):
    with pytest.raises(tc.UnsupportedError, match="quantize the tensor 'late'.*NaN or infinity.*Exclude"):
        tc.save(STATE | {"late": np.array([1, bad])}, path, rules=[tc.Rule("*", bits=8)])
    assert list(path.parent.iterdir()) == []


def test_codes_and_scales_by_channel(tmp_path, bytes_read):
    array = weights((2000, 3, 500)) * np.arange(1, 2001, dtype="f4")[:, None, None]
    tc.save({"w": array}, tmp_path / "x.zarr", rules=[tc.Rule("w", bits=4, group_size="channel")], chunk_size=100_000)
    tensor = tc.open(tmp_path / "x.zarr")["w"]
    codes, scales, zero_points, bits, group_size = tensor.quantized()
    assert (bits, group_size, scales.shape, tensor.nbytes) == (4, 1500, (2000,), array.nbytes)
    expected = (codes.astype("f4") - zero_points[:, None, None]) * scales[:, None, None]
    assert_same(tensor[...], expected)
    bytes_read.clear()
    assert_same(tensor[1234], expected[1234])
    assert sum(bytes_read) < 300_000
    assert sorted(zarr.open_group(tmp_path / "x.zarr", mode="r")["w"]) == ["codes", "scales", "zero_points"]
    with pytest.raises(tc.UsageError, match="not quantized"):
        tc.open(tc.dumps(array[0]))[""].quantized()


def test_a_lazy_copy_loses_nothing_more_and_keeps_the_record(path, tsckpt):
    rules = [tc.Rule("a", prune=0.25, bits=4), tc.Rule("b", bits=8)]
    first = tc.open(tc.dumps(STATE | {"tied": STATE["a"]}, rules=rules))
    assert tc.save(first.tree, path, rules=rules[1:]).id == first.id
    loaded = tc.load(path)
    assert loaded["tied"] is loaded["a"]
    assert "pruned to 0.25 of the tensor, then quantized to 4 bits (1 tensor)" in tsckpt("info", path)
    assert "float32 quantized" in tsckpt("ls", path)


def test_a_delta_of_quantized_states(path):
    rules = [tc.Rule("*", bits=8)]
    tc.save(STATE, path, rules=rules)
    new = STATE | {"a": STATE["a"] * np.where(np.arange(70) == 5, 2, 1).astype("f4")[:, None]}
    report = tc.save(new, path.with_stem("delta"), base=path, rules=rules)
    assert report.same_bytes + report.residual_bytes > 7000
    assert_same(tc.load(path.with_stem("delta")), tc.loads(tc.dumps(new, rules=rules)))


@pytest.mark.parametrize("dtype", ["f8", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("fraction", [0, 0.37, 1])
def test_pruning_each_tensor_hits_its_fraction(dtype, fraction):
    state = {"a": (weights(600_000) * 99).astype(dtype), "constant": np.ones(100, dtype)}
    checkpoint = tc.open(tc.dumps(state, rules=[tc.Rule("*", prune=fraction)]))
    for name, array in state.items():
        pruned = checkpoint[name][...]
        gone = pruned.astype("f4") == 0
        assert checkpoint[name].sparsity() == gone.mean() == pytest.approx(max(fraction, (array == 0).mean()), abs=1e-5)
        assert_same(pruned[~gone], array[~gone])
        assert np.abs(array[gone].astype("f4")).max(initial=0) <= np.abs(array[~gone].astype("f4")).min(initial=9e9)


def test_pruning_over_the_whole_model(path, tsckpt):
    state = {"small": weights(300_000, "bfloat16"), "large": weights(200_000, seed=1) * 4, "spared": weights(999)}
    rule = tc.Rule("*", prune=0.6, prune_scope="model", exclude="spared")
    tc.save(state, path, rules=[rule])
    small, large, spared = (row["sparsity"] for row in json.loads(tsckpt("ls", path, "--sparsity", "--json")))
    assert (0.6 * small + 0.4 * large, small > 2 * large, spared) == (pytest.approx(0.6, abs=1e-5), True, 0)
    assert tsckpt("ls", path, "--sparsity").endswith("59.9% zeros\n")
    with tc.Writer(path, rules=[tc.Rule("x", codec="none"), rule]) as writer:
        writer.add("x", state["small"])
        with pytest.raises(tc.UsageError, match="cannot prune over the whole model"):
            writer.add("y", state["small"])
        writer.abort()


def test_pruning_by_threshold_spares_nan():
    array = np.array([0.4, -0.5, math.nan, -0.1, math.inf], "f4")
    for rule in (tc.Rule("*", prune_below=0.5), tc.Rule("*", prune=0.4)):
        np.testing.assert_equal(tc.loads(tc.dumps(array, rules=rule)), [0, -0.5, math.nan, 0, math.inf])


def test_a_writer_applies_rules_to_buffers_that_are_reused(path):
    buffer = np.empty(5000, "f4")
    with tc.Writer(path, rules=[tc.Rule("*", bits=8)]) as writer:
        for number in range(3):
            buffer[...] = number
            writer.add(str(number), buffer)
    assert [array[-1] for array in tc.load(path).values()] == [0, 1, 2]
    assert list(writer.report.losses) == ["0", "1", "2"]


def test_a_lossy_rule_that_changes_nothing_warns():
    with pytest.warns(tc.CheckpointWarning, match=r"Rule\('ids', bits=8\) applies to no tensor"):
        tc.dumps(UNTOUCHED, rules=[tc.Rule("ids", bits=8)])


@pytest.mark.parametrize(
    "options",
    [
        *({"bits": 3}, {"bits": True}, {"group_size": 8}, {"bits": 8, "group_size": 0}, {"bits": 8, "chunks": [1]}),
        *({"prune": 50}, {"prune": "half"}, {"prune": 0.5, "prune_below": 1}, {"prune_scope": "model"}),
        *({"prune_below": -1}, {"dtype": "int8"}, {"dtype": "float8_e8m0fnu"}, {"chunks": 5}, {"exclude": [1]}),
    ],
    ids=str,
)
def test_bad_rules(options):
    with pytest.raises(tc.UsageError, match=next(reversed(options))):
        tc.Rule("*", **options)


RULES_FILE = """\
# Embeddings are sensitive.
[[rule]]
pattern = "a"
dtype = "bf16"

[[rule]]
pattern = "*"
bits = 4
exclude = ["a*"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rules_file(tmp_path, encoding):
    (tmp_path / "rules.toml").write_text(RULES_FILE, encoding, newline="\r\n")
    expected = tc.loads(tc.dumps(STATE, rules=[tc.Rule("a", dtype="bf16"), tc.Rule("*", bits=4)]))
    assert_same(tc.loads(tc.dumps(STATE, rules=tmp_path / "rules.toml")), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bits", "bist", "unknown key 'bist'. Did you mean 'bits'"),
        ("[[rule]]", "[[rules]]", "Did you mean 'rule'"),
        ("= 4", "= 5", "rule 2: .*bits must be 8, 4 or 2"),
        ('pattern = "a"', "", "rule 1: .*the pattern must be"),
        ('"bf16"', "bf16", "not valid TOML.*line 4"),
    ],
)
def test_a_bad_rules_file(tmp_path, old, new, message):
    (tmp_path / "rules.toml").write_text(RULES_FILE.replace(old, new))
    with pytest.raises(tc.UsageError, match=message):
        tc.dumps(STATE, rules=tmp_path / "rules.toml")


@pytest.mark.parametrize(("bits", "most"), [(8, 0.29), (4, 0.16), (2, 0.10)])
def test_a_real_model(tmp_path, bits, most):
    report = tc.convert(hub_weights(DISTILBERT), tmp_path / "x", rules=[tc.Rule("*", bits=bits)])
    assert report.stored_bytes < most * report.raw_bytes
    with tc.open(tmp_path / "x") as checkpoint:
        for name, array in safetensors.numpy.load_file(hub_weights(DISTILBERT)).items():
            errors = np.abs(checkpoint[name][...] - array).ravel()
            assert (errors <= checkpoint[name].quantized().scales.repeat(64)[: array.size]).all()
            assert bits != 8 or np.linalg.norm(errors) < 0.02 * np.linalg.norm(array)


def test_a_type_with_no_infinity_gets_its_largest_value():
    data = tc.dumps(np.array([0, -math.inf, 1000], "f4"))
    with pytest.warns(tc.CheckpointWarning, match="2 values"):
        assert tc.load(data, rules=tc.Rule("*", dtype="fp8")).tolist() == [0, -448, 448]
    assert tc.load(data, dtype="fp8").tolist() == [0, -448, 448]
    assert tc.load(data, rules=tc.Rule("*", dtype="fp16")).tolist() == [0, -math.inf, 1000]


def test_a_quantized_tensor_is_read_about_once_and_can_be_cached(tmp_path, bytes_read):
    report = tc.save([weights(4_000_000)], tmp_path / "x", rules=tc.Rule("*", bits=4))
    bytes_read.clear()
    tc.load(tmp_path / "x", threads=1)
    assert sum(bytes_read) < 1.1 * report.stored_bytes
    checkpoint = tc.open(tmp_path / "x", cache_bytes=20_000_000)
    assert_same(checkpoint["0"][...], checkpoint["0"][...])
    stats = checkpoint.cache_stats()
    assert (stats.hits, stats.bytes_read) == (stats.misses, pytest.approx(report.stored_bytes, rel=0.01))


@pytest.mark.parametrize("target", ["y.tsckpt", "y.safetensors", "y.pt", "y.npz"])
def test_the_command_applies_its_flags_for_any_target(tsckpt, tmp_path, target):
    state = {"a": weights((700, 900)), "b": weights(500, seed=1), "spared": weights(500, seed=2)}
    tc.save(state, tmp_path / "x")
    flags = ["--bits", 4, "--group-size", 32, "--prune", 0.5, "--prune-scope", "model", "--exclude", "sp*"]
    assert "Changed 2 tensors. The largest L2 error" in tsckpt("convert", tmp_path / "x", tmp_path / target, *flags)
    rule = tc.Rule("*", bits=4, group_size=32, prune=0.5, prune_scope="model", exclude="sp*")
    assert_same(tc.load(tmp_path / target, "numpy"), tc.load(tmp_path / "x", rules=rule))
    assert "need --dtype" in tsckpt("convert", tmp_path / "x", tmp_path / target, "--pattern", "a", status=2)
    assert "cannot go with" in tsckpt(
        "convert", tmp_path / "x", tmp_path / target, "--rules", "r", "--bits", 8, status=2
    )


def test_a_file_of_rules_lies_wherever_a_checkpoint_may(web, monkeypatch):
    (web.folder / "rules.toml").write_text("[[rule]]\npattern = '*'\ndtype = 'float16'\n")
    monkeypatch.setenv("HOME", str(web.folder))
    for rules in ("~/rules.toml", f"{web.url}/rules.toml?token=SECRET"):
        assert tc.loads(tc.dumps({"w": np.ones(9)}, rules=rules))["w"].dtype == np.float16
    with pytest.raises(tc.NotFoundError) as raised:
        tc.dumps({}, rules=f"{web.url}/other.toml?token=SECRET")
    assert "SECRET" not in str(raised.value)


def test_an_exclude_that_matches_nothing(path):
    state, rule = {"model": {"embed.weight": weights((9, 9))}}, tc.Rule("*", bits=4, exclude="embed.*")
    with pytest.warns(tc.CheckpointWarning, match="matches no tensor"):
        tc.dumps(state, rules=[rule])
    tc.save(state, path)
    with pytest.raises(tc.UsageError, match="matches no tensor"):
        tc.convert(path, path, rules=[rule])
    assert_same(tc.load(path), state)
    assert tc.convert(path, path, rules=iter([tc.Rule("*", bits=4)])).losses
