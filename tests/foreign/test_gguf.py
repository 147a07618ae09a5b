"""GGUF as a source and as a target, against the gguf package."""

import pickle
import random
import sys
import warnings

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

import tensorstore_ckpt as tc
from support import assert_same, flip_bit, random_bits, weights

PLAIN = {name: random_bits(name, (3, 5)) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
Q4 = gguf.quantize(weights((300, 1024)), Type.Q4_0)
Q4_FLOATS = gguf.dequantize(Q4, Type.Q4_0)
BLOCK_TYPES = [kind for kind in gguf.quants._type_traits if kind != Type.BF16]
FIELDS = {
    "llama.block_count": (2, Value.UINT32),
    "llama.rope.freq_base": (10000.5, Value.FLOAT32),
    "tokenizer.ggml.tokens": (["a", "é", ""], Value.ARRAY, Value.STRING),
    "tokenizer.ggml.token_type": ([1, 2, 3], Value.ARRAY, Value.INT32),
    "half a letter": ([b"\xc3", "b"], Value.ARRAY, Value.STRING),
    "flags": ([True, False], Value.ARRAY, Value.BOOL),
    "nested": ([[1, 2], ["x"]], Value.ARRAY),
    **{kind.name: (7, kind) for kind in Value if "INT" in kind.name or "FLOAT" in kind.name},
}


def write(path, tensors, fields=None, alignment=None, **options):
    """A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, field in (fields or {}).items():
        writer.add_key_value(key, *field)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf", {"blk.0.q": (Q4, Type.Q4_0), "norm": PLAIN["f4"]}, FIELDS)


@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
def test_plain_tensors_and_metadata(tmp_path, endianess):
    state = PLAIN | {"scalar": np.array(2.5, "f4"), "empty": np.ones((0, 3), "f4")}
    half = weights((4, 6), ml_dtypes.bfloat16)
    path = write(tmp_path / "x", state | {"bf16": (half.view("u2"), Type.BF16)}, FIELDS, endianess=endianess)
    for source in (path, path.read_bytes(), pickle.loads(pickle.dumps(tc.open(path)))):
        assert_same(tc.load(source), state | {"bf16": half})
    with tc.open(path) as checkpoint:
        assert_same(checkpoint["bf16"][1:, ::-2], half[1:, ::-2])
        assert {key: checkpoint.metadata[key] for key in FIELDS} == {key: field[0] for key, field in FIELDS.items()}


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_a_round_trip_gives_the_same_bytes(tmp_path, alignment):
    # These two have blocks of the same size, so only their notes tell them apart.
    tensors = {"a": (Q4, Type.Q4_0), **PLAIN, "b": (Q4[:3], Type.IQ4_NL)}
    path = write(tmp_path / "x.gguf", tensors, FIELDS, alignment)
    assert_same(tc.load(path), {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors})
    tc.convert(path, tmp_path / "full.tsckpt")
    tc.convert(path, tmp_path / "delta.zarr", base=tmp_path / "full.tsckpt")
    for ours in ("full.tsckpt", "delta.zarr"):
        tc.convert(tmp_path / ours, tmp_path / "back.gguf")
        assert (tmp_path / "back.gguf").read_bytes() == path.read_bytes()


def test_blocks_keep_their_type_under_another_name_and_other_metadata(model, tmp_path):
    tc.convert(model, tmp_path / "part.tsckpt", select="blk*", rename={"blk.0.q": "q"}, metadata={"n": 3})
    tc.convert(tmp_path / "part.tsckpt", tmp_path / "part.gguf")
    reader = gguf.GGUFReader(tmp_path / "part.gguf")
    assert [(t.name, t.tensor_type, t.data.tobytes()) for t in reader.tensors] == [("q", Type.Q4_0, Q4.tobytes())]
    assert (reader.fields["n"].contents(), reader.fields["n"].types) == (3, [Value.UINT32])


def test_every_type_of_blocks_as_floats(tmp_path):
    blocks = {kind: random_bits("u1", (2, 3, 2 * gguf.GGML_QUANT_SIZES[kind][1])) for kind in BLOCK_TYPES}
    path = write(tmp_path / "x.gguf", {kind.name: (array, kind) for kind, array in blocks.items()})
    with np.errstate(all="ignore"):
        expected = {kind.name: gguf.dequantize(array, kind) for kind, array in blocks.items()}
    assert_same(tc.load(path, dtype="float32"), expected)


@pytest.mark.parametrize("ours", [False, True])
def test_each_way_to_ask_for_floats(model, tmp_path, ours):
    if ours:
        tc.convert(model, model := tmp_path / "x.tsckpt", chunk_size=10_000)
    halves = Q4_FLOATS.astype("f2")
    assert_same(tc.load(model, dtype="float16", mmap=True)["blk.0.q"], halves)
    assert_same(tc.load(model, dtype="float16", select="blk*", like={"blk.0.q": halves})["blk.0.q"], halves)
    with tc.open(model) as checkpoint:
        tensor, index = checkpoint["blk.0.q"], np.s_[::7, 45:1001:3]
        assert_same(tensor[5:9], Q4[5:9])
        assert_same(tensor.read(index, dtype="float32"), Q4_FLOATS[index])
        assert_same(tensor.read(2, out=np.empty(1024, "f2"), dtype="float16"), halves[2])
        assert_same(dict(checkpoint.stream(dtype="float32"))["blk.0.q"], Q4_FLOATS)
    for name, expected in (("f.safetensors", Q4_FLOATS), ("f.tsckpt", Q4_FLOATS), ("f.gguf", halves)):
        tc.convert(model, tmp_path / name, select="blk*", rules=tc.Rule("*", dtype=expected.dtype.name))
        assert_same(tc.load(tmp_path / name, "numpy"), {"blk.0.q": expected})
    with pytest.warns(tc.CheckpointWarning, match="blocks of 'blk.0.q' become bytes of no type"):
        tc.convert(model, tmp_path / "bytes.safetensors")


def test_thousands_of_small_tensors_of_blocks_as_floats(tmp_path):
    path = write(tmp_path / "x.gguf", {f"t{number}": (Q4[0], Type.Q4_0) for number in range(1100)})
    tc.convert(path, tmp_path / "x.tsckpt")
    assert_same(tc.load(tmp_path / "x.tsckpt", dtype="float32")["t500"], Q4_FLOATS[0])


def test_blocks_that_the_library_cannot_read_as_floats(tmp_path):
    blocks = random_bits("u1", (2, gguf.GGML_QUANT_SIZES[Type.Q8_K][1]))
    path = write(tmp_path / "x.gguf", {"w": (blocks, Type.Q8_K)})
    assert_same(tc.load(path), {"w": blocks})
    with pytest.raises(tc.UnsupportedError, match="cannot turn Q8_K into floats"):
        tc.load(path, dtype="float32")


def test_diff(model, tmp_path):
    other = write(tmp_path / "other.gguf", {"blk.0.q": (Q4[::-1].copy(), Type.Q4_0), "norm": PLAIN["f4"]}, FIELDS)
    (change,), moved = tc.diff(model, other).changed, Q4_FLOATS.view("u4") != Q4_FLOATS[::-1].view("u4")
    assert (change.name, change.after, change.changed_fraction) == ("blk.0.q", "uint8 Q4_0 [300, 576]", moved.mean())
    assert change.max_difference == pytest.approx(np.abs(Q4_FLOATS - Q4_FLOATS[::-1]).max())
    assert tc.diff(model, model).equal
    assert tc.diff(model, tc.load(model)).equal
    write(other, {"blk.0.q": (Q4, Type.IQ4_NL), "norm": PLAIN["f4"]})
    assert [change.after for change in tc.diff(model, other).changed] == ["uint8 IQ4_NL [300, 576]"]


def test_blocks_are_counted_by_their_values(model, tmp_path, monkeypatch, tsckpt):
    assert "Q4_0 (307,200), float32 (15)" in tsckpt("info", model)
    assert tc.open(model)["blk.0.q"].sparsity() == (Q4_FLOATS == 0).mean()
    assert tc.estimate(model).parameters == Q4_FLOATS.size + 15
    other = write(tmp_path / "other.gguf", {"blk.0.q": (Q4[::-1].copy(), Type.Q4_0), "norm": PLAIN["f4"]})
    tc.convert(model, model := tmp_path / "x.tsckpt")
    tc.convert(other, other := tmp_path / "y.tsckpt")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert tc.estimate(model).parameters == Q4.size + 15
    assert [change.max_difference for change in tc.diff(model, other).changed] == [None]


def test_a_split_model(tmp_path):
    write(tmp_path / "x.gguf", PLAIN, split_max_tensors=3)
    first, second, third = sorted(tmp_path.iterdir())
    tc.convert(first, tmp_path / "merged.gguf")
    assert (tmp_path / "merged.gguf").read_bytes() == write(tmp_path / "whole.gguf", PLAIN).read_bytes()
    with pytest.warns(tc.CheckpointWarning, match="only one of a model's 3 files"):
        assert list(tc.load(second)) == ["i1", "i2", "i4"]
    second.rename(third)
    with pytest.raises(tc.CorruptError, match="lacks.*00002-of-00003"):
        tc.open(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(tc.CorruptError, match="is damaged"):
        tc.open(first)


def test_any_state_returns_and_what_gguf_lacks_is_refused(tmp_path):
    state, metadata = {"model": {"w": PLAIN["f4"]}, "step": 3}, {"lr": 0.1, "big": 2**70, 5: (1, None), "e": []}
    with pytest.warns(tc.CheckpointWarning, match="other readers see only tensors"):
        tc.convert(tc.dumps(state, metadata), tmp_path / "x.gguf")
    assert_same(tc.load(tmp_path / "x.gguf"), state)
    assert tc.open(tmp_path / "x.gguf").metadata == metadata
    assert [tensor.name for tensor in gguf.GGUFReader(tmp_path / "x.gguf").tensors] == ["model/w"]
    with pytest.raises(tc.UnsupportedError, match="the type uint8 of 'w'"):
        tc.convert(tc.dumps({"w": Q4}), tmp_path / "y.gguf")
    with pytest.raises(tc.UnsupportedError, match="the metadata 'n' as UINT8"):
        tc.convert(tc.dumps(PLAIN, {"n": 300, "tensorstore_ckpt.gguf_types": {"n": "UINT8"}}), tmp_path / "y.gguf")
    with pytest.warns(tc.CheckpointWarning, match="llama.cpp will refuse 'w'"):
        tc.convert(tc.dumps({"w": weights((1, 1, 1, 1, 2))}), tmp_path / "y.gguf")


def test_what_is_not_read_is_named(model, tmp_path, monkeypatch):
    path = write(tmp_path / "x", {"new": (PLAIN["f2"], 200), "old": PLAIN["f4"]})
    with pytest.warns(tc.CheckpointWarning, match=r"without 'new' \(of the type 200"):
        assert_same(tc.load(path), {"old": PLAIN["f4"]})
    with pytest.warns(tc.CheckpointWarning), pytest.raises(tc.UsageError, match="in place"):
        tc.convert(path, path, format="gguf")
    write(path, {"q": (Q4, Type.Q4_0), "old": PLAIN["f4"]}, endianess=gguf.GGUFEndian.BIG)
    with pytest.warns(tc.CheckpointWarning, match=r"without 'q' \(big-endian blocks"):
        assert_same(tc.load(path), {"old": PLAIN["f4"]})
    with pytest.raises(tc.UnsupportedError, match="version 4 of GGUF"):
        tc.open(b"GGUF\4" + model.read_bytes()[5:])
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(tc.UnsupportedError, match="`pip install gguf`"):
        tc.open(model)


def test_a_file_that_is_cut_anywhere(tmp_path):
    data = write(tmp_path / "x", {"q": (Q4[:1], Type.Q4_0), "w": weights(8)}, FIELDS).read_bytes()
    for length in range(1, len(data)):
        with pytest.raises(tc.CorruptError, match="is cut short"):
            tc.open(data[:length])


def test_a_damaged_header_never_moves_values_in_silence(tmp_path):
    path = write(tmp_path / "x", {"q": (Q4[:4], Type.Q4_0), "w": weights((8, 32))}, FIELDS)
    expected, chooser, noticed = [array.tobytes() for array in tc.load(path).values()], random.Random(0), 0
    for offset in range(gguf.GGUFReader(path).data_offset):
        flip_bit(path, offset, bit := chooser.randrange(8))
        try:
            with warnings.catch_warnings(action="error"):
                assert [array.tobytes() for array in tc.load(path.read_bytes()).values()] == expected
        except (tc.CheckpointError, tc.CheckpointWarning):
            noticed += 1
        flip_bit(path, offset, bit)
    assert noticed > 100
