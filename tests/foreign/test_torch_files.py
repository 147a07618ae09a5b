"""Files of `torch.save`, which must give what `torch.load` and then `save` would."""

import argparse
import collections
import datetime
import io
import warnings
import zipfile
import zoneinfo
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import assert_same, run_python
from tensorstore_ckpt.arrays import strided
from tools.trust.torch_specimens import tar_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse|ComplexHalf|TypedStorage|torch.quantize_per|torch.ao.quantization"
)
TYPES = ("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16")
TYPES += ("float32", "float64", "complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e8m0fnu")


def saved(state, protocol=2, zipped=True):
    torch.save(state, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def rezipped(data, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return file.getvalue()


def assert_reads_as(data, state):
    """The copy has the same id, tree and ties as a save of `state`, and so it would load the same."""
    tc.convert(data, copy := io.BytesIO())
    found, expected = tc.open(copy.getvalue()), tc.open(tc.dumps(state))
    assert (found.id, list(found)) == (expected.id, list(expected))
    assert found._source.manifest.tree == expected._source.manifest.tree
    kinds = [[each._source.named(name).kind for name in each] for each in (found, expected)]
    assert (kinds[0], found._source.ties()) == (kinds[1], expected._source.ties())
    assert tc.diff(tc.load(data), state).equal


def noise(dtype, *shape):
    dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(0)
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize), generator=generator).byte().view(dtype)


def tensors():
    whole, waves = torch.arange(60.0).view(3, 4, 5), torch.randn(3, 4, dtype=torch.complex64)
    matrix, pairs = torch.eye(4) * 3, noise("float4_e2m1fn_x2", 4, 6)
    marked = torch.nn.Parameter(torch.ones(2))
    marked.note = "not kept"
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], torch.randn(3, 2), (4, 2))
    return {
        "types": {name: noise(name, 3, 5) for name in TYPES},
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "tied": [whole, whole, whole.detach(), torch.nn.Parameter(whole), whole.clone(), sparse, sparse],
        "views": [whole[1], whole.permute(2, 0, 1), whole[:, ::2, 1:], whole[2, 1, 3], whole[0, :1].expand(7, 5)],
        "empty": [torch.ones(0), torch.ones(3, 0).T, whole[3:], torch.ones(0, dtype=torch.int8)],
        "marks": [
            waves,
            waves.conj(),
            waves.clone().conj().imag,
            waves.conj().T,
            waves._neg_view(),
            waves.conj()._neg_view(),
        ],
        "negative": torch.arange(3)._neg_view(),
        "float4": [pairs, pairs.T],
        "parameters": [marked, torch.nn.Buffer(torch.ones(2))],
        "sparse": [sparse.coalesce(), matrix.to_sparse_csr(), matrix.to_sparse_csc(), matrix.to_sparse_bsr(2)],
        "quantized": [
            torch.quantize_per_tensor(matrix, 0.1, 3, torch.quint8),
            torch.quantize_per_tensor(matrix[:2], 0.1, -3, torch.qint32).T,
            torch.quantize_per_channel(matrix, torch.rand(4) + 1, torch.arange(4), 1, torch.qint8),
            torch.quantize_per_channel(matrix, torch.rand(4) + 1, torch.rand(4), 0, torch.quint8),
        ],
    }


def values():
    array, buffer = np.arange(24.0).reshape(2, 3, 4), io.BytesIO(b"abc")
    buffer.seek(1)
    zones = (None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-2)), zoneinfo.ZoneInfo("Europe/Oslo"))
    return {
        "numbers": [None, True, -1, 2**70, 1.5, float("inf"), 1 - 2j, "é\n\\", b"", b"\xff\0", bytearray(b"a")],
        "containers": [(), {1, 2}, frozenset({(1, "a")}), {(1, 2): 3, None: 4, 5: 6}, collections.Counter("aab")],
        "more": [collections.defaultdict(list, a=[1]), collections.deque([1], 5), collections.deque(), range(1, 9, 2)],
        "records": [argparse.Namespace(lr=0.1, out=Path("runs/a")), SimpleNamespace(a=1), argparse.Namespace(), buffer],
        "times": [datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.timedelta(1, 2, 3)],
        "moments": [datetime.datetime(2020, 1, 2, 3, tzinfo=zone) for zone in zones],
        "torch": [torch.bfloat16, torch.qint8, torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 3])],
        "arrays": [array, array, array.T.copy("F"), array.transpose(1, 0, 2).copy("K"), array.astype(">i4")],
        "odd": [np.ones(1, "u1"), np.ones(1, "u1"), np.array(2.5), np.ones((0, 2)), np.ones(3, ml_dtypes.bfloat16)],
        "scalars": [np.float32(1.5), np.bool_(True), np.str_("é"), ml_dtypes.bfloat16(2), np.dtype("i2"), np.float16],
        "rng": np.random.RandomState(0).get_state(),
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_tensor_and_value_in_every_protocol(protocol, zipped):
    state = tensors() | values()
    if protocol < 2:  # Python cannot pickle it so.
        state["records"].pop()
    assert_reads_as(saved(state, protocol, zipped), state)


def test_it_agrees_with_torch_load():
    data = saved(tensors())
    theirs, ours = torch.load(io.BytesIO(data), weights_only=True), tc.load(data)
    assert_reads_as(rezipped(data, method=zipfile.ZIP_DEFLATED), theirs)
    for name in ("types", "views", "empty", "marks", "negative"):
        assert_same(ours[name], theirs[name])
    for found, expected in zip(ours["sparse"] + ours["quantized"], theirs["sparse"] + theirs["quantized"], strict=True):
        assert found.layout == expected.layout
        assert torch.equal(*(t.dequantize() if t.is_quantized else t.to_dense() for t in (found, expected)))


def test_numpy_s_text_and_jax_s_arrays():
    import jax.numpy as jnp

    data = saved({"labels": np.array([["a", "bc"]], ">U2"), "raw": np.array([b"x"]), "jax": jnp.arange(3.0)})
    found = tc.load(data)
    assert (found["labels"], found["raw"], type(found["jax"])) == ([["a", "bc"]], [b"x"], type(jnp.ones(1)))
    assert found["jax"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_dynamically_quantized_model(dtype):
    model = torch.nn.Sequential(torch.nn.LSTM(2, 3), torch.nn.Linear(3, 2))
    state = torch.ao.quantization.quantize_dynamic(model, dtype=dtype).state_dict()
    assert tc.diff(saved(state), state).equal


@pytest.mark.parametrize("dtype", ["int16", "uint32", "bfloat16", "float64", "complex32", "complex128", "bool"])
def test_the_other_byte_order(dtype):
    whole = noise(dtype, 4, 6)
    state, width = [whole, whole.T[1:], whole.conj()], whole.itemsize // (2 if whole.is_complex() else 1)

    def swapped(name, content):
        if name.startswith("data/"):
            return np.frombuffer(content, f"u{width}").byteswap().tobytes()
        return b"big" if name == "byteorder" else content

    assert_reads_as(rezipped(saved(state), swapped), state)


def test_the_tar_of_the_first_releases(tmp_path):
    layouts = {10: (1, 0, (3, 4), (4, 1)), 11: (2, 1, (2, 2), (1, 2))}
    data = tar_of(np.arange(12, dtype="f4"), (2, 1, 4, 6), layouts, collections.OrderedDict(w=10, v=11, tied=10))
    (tmp_path / "old.pth").write_bytes(data)
    assert_reads_as(data, torch.load(tmp_path / "old.pth", "cpu", weights_only=False))
    for length in range(1100, data.rindex(b"(") - 100, 499):
        with pytest.raises(tc.CorruptError, match="cut short"):
            tc.load(data[:length])


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_the_forms_of_earlier_releases_and_other_devices():
    whole, utils = torch.arange(6.0), torch._utils
    storage, one = whole._typed_storage(), torch.sparse_coo_tensor([[1]], [2.0], (3,))
    state = [
        Reduced(utils._rebuild_tensor, (storage, 1, (2, 2), (1, 2))),
        Reduced(torch.nn.Parameter, (whole, False)),
        Reduced(torch.FloatTensor, (), (storage, 2, (3,), (1,))),
        Reduced(torch.LongTensor, ([[1, 2]],)),
        Reduced(collections.OrderedDict, ([["a", whole]],)),
        Reduced(utils._rebuild_sparse_tensor, (torch.sparse_coo, (one._indices(), one._values(), one.shape))),
        Reduced(utils._rebuild_device_tensor_from_numpy, (np.float32([1.5, 3]), torch.bfloat16, "xla:0", False)),
        Reduced(utils._rebuild_device_tensor_from_cpu_tensor, (whole[1:], torch.float32, "xla:0", False)),
    ]
    data = saved(state)
    assert_reads_as(data, torch.load(io.BytesIO(data), "cpu", weights_only=False))


def test_python_2_s_strings():
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\2\x85cnumpy\ndtype\n"
    array += b"U\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89U\2%btb"
    pickled = b"\x80\2](U\2\xc3\xa9" + array % b"\xff\1" + array % b"\xc3\xa9" + b"c__builtin__\nxrange\nK\3\x85Re."
    data = rezipped(saved(0), lambda name, content: pickled if name == "data.pkl" else content)
    assert_same(tc.load(data), ["é", np.uint8([255, 1]), np.uint8([195, 169]), range(3)])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 70)), max_size=4), st.integers(0, 9), st.data())
def test_any_strides_and_any_box(axes, start, data):
    shape, steps = [length for length, _ in axes], [step for _, step in axes]
    tensor = torch.arange(2400, dtype=torch.int32).as_strided(shape, steps, start)
    box = tuple(slice(*sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n))))) for n in shape)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("_MOST_READ_BYTES", 200), ("_LEAST_GAP_BYTES", 40), ("_BAND_BYTES", 300)):
            patch.setattr(strided, name, value)
        tc.convert(file := saved([tensor]), copy := io.BytesIO(), chunk_size=128)
        assert_same(tc.open(file, "torch")["0"][box], tensor[box])
    assert_same(tc.loads(copy.getvalue()), [tensor])


def test_opening_reads_no_values_and_a_slice_little(tmp_path, bytes_read):
    whole = torch.rand(200, 10_000)
    for zipped in (True, False):
        (tmp_path / "x.pt").write_bytes(saved({"w": whole, "columns": whole.T}, zipped=zipped))
        bytes_read.clear()
        with tc.open(tmp_path / "x.pt", "torch") as checkpoint:
            assert_same([checkpoint["w"][5], checkpoint["columns"][:, 7]], [whole[5], whole[7]])
        assert sum(bytes_read) < whole.nbytes / 3


def test_the_commands_need_no_torch(tmp_path):
    state = tensors() | values()
    torch.save(state, tmp_path / "x.pt", pickle_protocol=4)
    code = """
        import sys
        sys.modules["torch"] = None
        from tensorstore_ckpt.cli.main import main
        for arguments in (["ls", sys.argv[1]], ["convert", *sys.argv[1:]]):
            try:
                main(arguments)
            except SystemExit as end:
                assert not end.code
    """
    assert "model/running_mean" in run_python(code, tmp_path / "x.pt", tmp_path / "x.tsckpt")
    assert tc.diff(tmp_path / "x.tsckpt", state).equal


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "layout",
    [(1, (6,), (1,)), (0, (7,), (1,)), (0, (2, 3), (4, 1)), (-1, (2,), (1,)), (5, (2,), (-1,)), (0, (2, 3), (1,))],
)
def test_a_view_must_lie_in_its_storage(layout, zipped):
    view = Reduced(torch._utils._rebuild_tensor_v2, (torch.ones(6)._typed_storage(), *layout, False, {}))
    with pytest.raises(tc.CorruptError, match="invalid _rebuild_tensor_v2"):
        tc.open(saved([view, torch.ones(100)], zipped=zipped))


def test_a_storage_must_lie_in_its_entry():
    data = saved([torch.ones(6), torch.ones(6)])
    with pytest.raises(tc.CorruptError, match="needs 24 bytes of a storage that has 20"):
        tc.open(rezipped(data, lambda name, content: content[:20] if name == "data/0" else content))
    with pytest.raises(tc.CorruptError, match="'archive/data/1' is missing"):
        tc.open(data.replace(b"data/1", b"data/2"))


def test_a_pickle_that_fails_its_checksum():
    with pytest.warns(tc.CheckpointWarning, match="fails its checksum"):
        tc.open(saved({"weight": torch.ones(1)}).replace(b"weight", b"height"))
    with warnings.catch_warnings(action="error"), torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert tc.load(saved([1])) == [1]


def test_a_file_on_a_server_is_read_by_range(web, tmp_path):
    state = {f"w{number}": torch.rand(30, 20).T for number in range(50)}
    torch.save(state, tmp_path / "served/x.pt")
    with tc.open(f"{web.url}/x.pt", "torch") as checkpoint:
        assert len(web.seen) < 10
        assert_same(checkpoint["w7"].read(), state["w7"])
