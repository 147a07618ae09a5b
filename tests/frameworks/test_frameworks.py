"""torch and JAX in and out."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import tensorstore_ckpt as tc
from support import ALL_TYPES, SUB_BYTE_BITS, assert_same, random_bits, run_python, torch_bytes, weights

TORCH_TYPES = [dtype for dtype in ALL_TYPES if hasattr(torch, dtype.name) and dtype not in SUB_BYTE_BITS]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")


def _tensor(array):
    return torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, array.dtype.name)).reshape(array.shape)


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_torch_keeps_every_bit(dtype):
    array = random_bits(dtype, (30, 41))
    tensor = _tensor(array)
    state = {"plain": tensor, "strided": tensor.T[::2], "0-d": tensor[3, 4], "empty": tensor[:0]}
    data = tc.dumps(state, chunk_size=1000)
    assert_same(tc.loads(data), state)
    assert_same(tc.loads(data, "numpy")["strided"], array.T[::2])
    assert_same(tc.loads(tc.dumps(array), "torch"), tensor)
    lazy = tc.open(data, "torch")["plain"]
    assert lazy.dtype == tensor.dtype
    assert_same(lazy[torch.tensor([7, 2]), 3:], _tensor(array[[7, 2], 3:]))


def test_conjugate_and_negative_views_are_not_tied_to_their_base():
    roots = torch.randn(20, 20, dtype=torch.complex64)
    state = {"roots": roots, "conj": roots.conj(), "imag": roots.imag, "neg": roots.conj().imag}
    assert (state["conj"].is_conj(), state["neg"].is_neg()) == (True, True)
    assert_same(tc.loads(tc.dumps(state)), state)


def test_float4_is_pairs_in_torch_and_elements_in_numpy():
    pairs = torch.arange(32, dtype=torch.uint8).reshape(2, 16).view(torch.float4_e2m1fn_x2)
    data = tc.dumps({"x": pairs})
    assert_same(tc.loads(data)["x"], pairs)
    elements = tc.loads(data, "numpy")["x"]
    assert (elements.shape, elements[0, :6].tolist()) == ((2, 32), [0, 0, 0.5, 0, 1, 0])
    with pytest.raises(tc.UnsupportedError, match="'x'.*in pairs"):
        tc.open(data, "torch")["x"][:, :3]


def _training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(30, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 30))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])


def _train(model, optimizer, scheduler):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(30, (16,))).square().mean().backward()
        optimizer.step()
        scheduler.step()


def test_training_resumes_exactly(path):
    first = _training()
    _train(*first)
    state = {"parts": [part.state_dict() for part in first], "rng": torch.get_rng_state()}
    tc.save(state, path, {"torch": torch.__version__})
    loaded = tc.load(path)
    assert_same(loaded, state)
    assert loaded["parts"][0]._metadata == state["parts"][0]._metadata
    assert loaded["parts"][0]["0.weight"].data_ptr() == loaded["parts"][0]["2.weight"].data_ptr()
    _train(*first)
    second = _training()
    for part, saved in zip(second, loaded["parts"], strict=True):
        part.load_state_dict(saved)
    torch.set_rng_state(loaded["rng"])
    _train(*second)
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_sparse_momentum(path):
    embedding = torch.nn.Embedding(50, 4, sparse=True)
    optimizer = torch.optim.SGD(embedding.parameters(), lr=0.1, momentum=0.9)
    embedding(torch.tensor([3, 7, 3])).square().sum().backward()
    optimizer.step()
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"]
    state = {"loose": momentum, "tight": momentum.coalesce(), "empty": torch.zeros(2, 3).to_sparse()}
    tc.save(state, path)
    loaded = tc.load(path)
    assert_same(loaded, state)
    assert [tensor.is_coalesced() for tensor in loaded.values()] == [False, True, True]
    assert_same(tc.load(path, "numpy"), {name: tensor.to_dense().numpy() for name, tensor in state.items()})
    assert_same(tc.open(path)["loose"][3:8, 1], momentum.to_dense().numpy()[3:8, 1])
    assert (tc.verify(path).ok, tc.diff(path, state).equal) == (True, True)


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype|deprecated|invariant)")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.empty(3, device="meta"), "no values"),
        (lambda: torch.nn.LazyLinear(3).weight, "no values"),
        (lambda: torch.eye(3).to_mkldnn(), "to_dense"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.quint4x2), "dequantize"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "NestedTensor"),
        (lambda: torch.nn.Linear(2, 2), r"state_dict\(\)"),
        (lambda: jax.ShapeDtypeStruct((2,), "f4"), "abstract"),
    ],
)
def test_tensors_with_no_plain_values_are_refused(make, message):
    with pytest.raises(tc.UnsupportedError, match=r"state\['x'\].*" + message):
        tc.dumps({"x": make()})


def test_device_dtype_out_and_mmap_with_torch(path):
    parameter = torch.nn.Parameter(torch.randn(40, 30))
    tc.save({"w": parameter, "rng": np.arange(3)}, path, codec="none")
    moved = tc.load(path, device="meta")
    assert (moved["w"].is_meta, type(moved["rng"])) == (True, np.ndarray)
    assert_same(tc.load(path, dtype=torch.bfloat16)["w"], parameter.detach().bfloat16())
    tc.load(path, mmap=True)["w"].zero_()
    for out in (torch.nn.Parameter(torch.zeros(40, 30)), torch.zeros(30, 40).T):
        version = out._version
        tc.open(path)["w"].read(out=out)
        assert (torch_bytes(out), out._version > version) == (torch_bytes(parameter), True)
    with pytest.raises(tc.UsageError, match="cannot use the device 'nowhere'"):
        tc.load(path, device="nowhere")
    with pytest.raises(tc.UsageError, match="NumPy arrays cannot be on 'cuda'"):
        tc.load(path, "numpy", device="cuda")
    with pytest.raises(tc.UnsupportedError, match="'x': torch has no type float6_e2m3fn"):
        tc.loads(tc.dumps({"x": np.zeros(4, ml_dtypes.float6_e2m3fn)}), "torch")


@pytest.mark.gpu
def test_cuda_tensors(path):
    tensor = torch.randn(3000, 500, device="cuda", dtype=torch.bfloat16)
    state = {"w": tensor, "tied": tensor, "transposed": tensor.T}
    tc.save(state, path)
    loaded = tc.load(path, device="cuda")
    assert_same(loaded, state)
    assert (loaded["w"].is_cuda, loaded["w"] is loaded["tied"]) == (True, True)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_a_data_loaders_workers_read_lazily(tmp_path, start):
    tc.save({"rows": np.arange(400_000.0).reshape(100, -1)}, tmp_path / "x.tsckpt")
    code = """
        import sys, torch, tensorstore_ckpt as tc
        rows = tc.open(sys.argv[1], "torch")["rows"]
        rows[...]
        loader = torch.utils.data.DataLoader(rows, 10, num_workers=2, multiprocessing_context=sys.argv[2])
        print(torch.equal(torch.cat(list(loader)), rows[...]))
    """
    assert run_python(code, tmp_path / "x.tsckpt", start) == "True\n"


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in ALL_TYPES if hasattr(jnp, dtype.name) and SUB_BYTE_BITS.get(dtype) != 6], ids=str
)
def test_jax_keeps_every_bit(dtype):
    array = random_bits(dtype, (30, 41))
    with jax.enable_x64():
        loaded = tc.loads(tc.dumps({"x": jax.device_put(array)}))["x"]
    assert isinstance(loaded, jax.Array)
    assert_same(np.asarray(loaded), array)


def test_jax_never_narrows_in_silence():
    with pytest.raises(tc.UnsupportedError, match="'ids': JAX would narrow its int64.*jax_enable_x64"):
        tc.loads(tc.dumps({"ids": np.array([2**40])}), "jax")


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_jax_random_keys(impl):
    keys = jax.random.split(jax.random.key(5, impl=impl), 3)
    data = tc.dumps({"keys": keys})
    for loaded in (tc.loads(data), tc.loads(data, like={"keys": keys})):
        assert jax.random.normal(loaded["keys"][1]) == jax.random.normal(keys[1])
    assert_same(tc.loads(data, "numpy")["keys"], np.asarray(jax.random.key_data(keys)))


def test_the_template_picks_each_framework():
    array = weights((3, 4))
    data = tc.dumps([array, array + 1, array + 2])
    loaded = tc.load(data, like=[torch.empty(3, 4, device="meta"), jax.ShapeDtypeStruct((3, 4), "f4"), None])
    assert [type(value) for value in loaded] == [torch.Tensor, type(jnp.ones(1)), np.ndarray]
    assert_same([np.asarray(value) for value in loaded], [array, array + 1, array + 2])


def test_frameworks_are_imported_on_first_use(tmp_path):
    tc.save({"w": torch.ones(3)}, tmp_path / "x.tsckpt")
    code = """
        import sys, tensorstore_ckpt as tc
        print(tc.load(sys.argv[1], "numpy"), {"torch", "jax", "zarr", "h5py", "rich", "numcodecs"} & set(sys.modules))
        sys.modules["torch"] = None
        try:
            tc.load(sys.argv[1])
        except tc.UnsupportedError as error:
            print(error)
    """
    first, second = run_python(code, tmp_path / "x.tsckpt").splitlines()
    assert first == "{'w': array([1., 1., 1.], dtype=float32)} set()"
    assert second.endswith("Run `pip install torch`, or pass framework='numpy'.")
