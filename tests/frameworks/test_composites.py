"""Compressed sparse layouts, quantized tensors and subclasses, which are stored as their parts."""

import json

import pytest
import torch
import torchao.optim
from torchao import quantization as ao

import tensorstore_ckpt as tc
from support import assert_same, editing_manifest
from tensorstore_ckpt.format.composites import composite_of
from tensorstore_ckpt.reading.checkpoint import opened
from tensorstore_ckpt.reading.fill_tree import TreeFill
from tools.gloo_ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta", "ignore:.*deprecated")


def assert_alike(found, expected):
    assert (type(found), found.dtype, found.layout) == (type(expected), expected.dtype, expected.layout)
    ours, theirs = composite_of(found), composite_of(expected)
    assert (ours.kind, ours.shape, ours.context) == (theirs.kind, theirs.shape, theirs.context)
    assert_same(ours.parts, theirs.parts)


def fill(template, data):
    with opened(data) as source:
        return TreeFill(template, source, True, 1).run(None, set())


def restore(model, data):
    tc.restore({"model": tc.loads(data)}, model=model, global_rng=False)


def torchs_own():
    dense = torch.arange(24.0).reshape(4, 6).remainder(3)
    scales, zeros = torch.rand(4, dtype=torch.float64) + 0.1, torch.arange(4)
    unsorted = (torch.tensor(x, dtype=torch.int32) for x in ([0, 2], [1, 0]))
    return {
        "csr": dense.bfloat16().to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 3)),
        "bsc": dense.to_sparse_bsc((2, 3)),
        "batched": torch.ones(2, 3, 4, 5).to_sparse_csr(dense_dim=1),
        "empty": torch.zeros(3, 2).to_sparse_csr(),
        "unsorted": torch.sparse_csr_tensor(*unsorted, torch.ones(2), (1, 2), check_invariants=False),
        "qint8": torch.quantize_per_tensor(dense.t(), 0.1, -3, torch.qint8),
        "qint32": torch.quantize_per_tensor(dense, 1e-3, 0, torch.qint32),
        "channels": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        "floats": torch.quantize_per_channel(dense, scales.float(), zeros / 3, 0, torch.quint8),
    }


def test_sparse_and_quantized_tensors_return_as_they_were(path):
    state = torchs_own()
    tc.save(state, path)
    for found in (tc.load(path), tc.load(path, like=state), tc.load(path, dtype="float16"), fill(dict(state), path)):
        for name, tensor in state.items():
            assert_alike(found[name], tensor)
    assert tc.load(path)["floats"].qscheme() == torch.per_channel_affine_float_qparams
    with opened(path) as source:
        assert source.manifest.features == ["composite_tensors"]
        assert source.names[:3] == ["csr/crow_indices", "csr/col_indices", "csr/values"]
    record = tc.load(path, "numpy")["csc"]
    assert (record.kind, record.shape, record.parts["values"].shape) == ("sparse_csc", (4, 6), (16,))
    assert tc.load(path, select="csr/values")["csr"].parts["col_indices"] is None
    assert tc.diff(tc.dumps(tc.load(path)), path).equal


def test_parts_that_do_not_fit_together_are_damage():
    state = torchs_own()
    for name, part, change in (
        ("csr", "col_indices", lambda x: x + 4),
        ("csr", "col_indices", lambda x: x - 2),
        ("csc", "ccol_indices", lambda x: x.flip(0)),
        ("csr", "crow_indices", lambda x: x[[0, 2, 1, 3, 4]]),
        ("csr", "crow_indices", lambda x: x.int()),
        ("bsr", "values", lambda x: x[:, :1]),
        ("batched", "values", lambda x: x[:1]),
        ("channels", "scales", lambda x: x[:2]),
        ("qint8", "codes", lambda x: x.float()),
        ("qint8", "codes", lambda x: x[:1]),
    ):
        record = composite_of(state[name])
        record.parts[part] = change(record.parts[part])
        with pytest.raises(tc.CorruptError, match=r"state\['x'\] is invalid"):
            tc.loads(tc.dumps({"x": record}))


def test_no_lossy_step_touches_a_part(tmp_path):
    state = {"q": torchs_own()["channels"], "w": torch.rand(4)}
    rules = [tc.Rule("*", dtype="bfloat16")]
    tc.convert(tc.dumps(state), tmp_path / "converted", rules=rules)
    with tc.Writer(tmp_path / "written", rules=rules) as writer:
        writer.add("w", state["w"])
        writer.add("q", state["q"])
    with tc.Publisher(tmp_path / "published", dtype="bfloat16") as publisher:
        publisher.publish(state)
    files = (tmp_path / name for name in ("converted", "written", "published/full-00000001.tsckpt"))
    for found in (tc.loads(tc.dumps(state, rules=rules)), tc.loads(tc.dumps(state), rules=rules), *map(tc.load, files)):
        assert_alike(found["q"], state["q"])
        assert found["w"].dtype == torch.bfloat16


def test_a_quantized_tensor_is_not_updated_through_a_copy():
    old, new = ({"q": torch.quantize_per_tensor(torch.rand(999), 0.01, 0, torch.qint8)} for _ in range(2))
    with pytest.raises(tc.UsageError, match="part of a quantized tensor"):
        tc.apply(tc.dumps(new), old)


def network(seed, config=None):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
    if config:
        ao.quantize_(model, config)
    return model


@pytest.mark.parametrize("load", [tc.load_into, restore, lambda model, data: model.load_state_dict(tc.loads(data))])
def test_a_module_that_torch_has_quantized_or_that_has_a_sparse_buffer(load):
    def made(seed):
        model = torch.ao.quantization.quantize_dynamic(network(seed))
        model.register_buffer("mask", torch.eye(3).roll(seed, 0).mul(seed + 1).to_sparse_csr())
        return model

    saved, model, x = made(0), made(1), torch.rand(3, 64)
    load(model, tc.dumps(saved.state_dict()))
    assert_same(model(x), saved(x))
    assert_alike(model.mask, saved.mask)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_recurrent_module_that_torch_has_quantized(dtype):
    def made():
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.LSTM(4, 3, 2)), dtype=dtype)

    saved, x = made(), torch.rand(5, 1, 4)
    for load in (tc.load_into, restore):
        load(model := made(), tc.dumps(saved.state_dict()))
        assert_same(model(x), saved(x))


@pytest.mark.parametrize(
    "config", [ao.Int8DynamicActivationInt8WeightConfig(), ao.IntxWeightOnlyConfig(), ao.Float8WeightOnlyConfig()]
)
def test_torchao_weights_are_filled_in_place(config):
    saved, x = network(0, config), torch.rand(3, 64)
    data = tc.dumps(saved.state_dict())
    record = tc.loads(data)["0.weight"]
    assert (record.context["class"], record.shape) == (type(saved[0].weight).__name__, (64, 64))
    assert tc.diff(tc.dumps(tc.loads(data)), data).equal

    def with_hook(model, data):
        model[0].register_load_state_dict_pre_hook(lambda *_: None)
        tc.load_into(model, data)

    for load in (
        tc.load_into,
        restore,
        with_hook,
        lambda model, data: fill(model.state_dict(), data),
        lambda model, data: model.load_state_dict(tc.loads(data, like=model.state_dict())),
    ):
        model = network(1, config)
        weight, address = model[0].weight, model[0].weight.qdata.data_ptr()
        load(model, data)
        assert (model[0].weight is weight, weight.qdata.data_ptr()) == (True, address)
        assert_same(model(x), saved(x))
    tc.load_into(model := network(1, config).to("meta"), data)
    assert_same(model(x), saved(x))


def test_a_model_that_is_quantized_otherwise_is_refused_and_unchanged():
    data = tc.dumps(network(0, ao.Int8WeightOnlyConfig()).state_dict())
    for config, cause in (
        (None, "an ordinary tensor, but a Int8Tensor"),
        (ao.Float8WeightOnlyConfig(), "a Float8Tensor, but"),
        (ao.Int8DynamicActivationInt8WeightConfig(), "has the settings"),
    ):
        model = network(1, config)
        before = tc.dumps(model.state_dict())
        for load in (
            tc.load_into,
            restore,
            lambda model, data: fill(model.state_dict(), data),
            lambda model, data: tc.loads(data, like=model.state_dict()),
        ):
            with pytest.raises(tc.UsageError, match=cause):
                load(model, data)
        assert tc.diff(before, tc.dumps(model.state_dict())).equal


def test_ordinary_weights_are_not_streamed_into_quantized_ones():
    with pytest.raises(tc.UnsupportedError, match="Load before you quantize"):
        tc.load_into(network(1, ao.Int8WeightOnlyConfig()), tc.dumps(network(0).state_dict()))


def train(model, optimizer, steps):
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step, which takes a minute.
        for step in steps:
            optimizer.zero_grad()
            model(torch.full((1, 64), step + 1.0).cumsum(1).sin()).square().sum().backward()
            optimizer.step()


@pytest.mark.parametrize("kind", [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8])
def test_a_fresh_low_bit_optimizer_resumes_exactly(kind, tmp_path):
    model = network(0)
    train(model, optimizer := kind(model.parameters()), range(2))
    state = tc.capture(model=model, optimizer=optimizer)
    tc.save(state, tmp_path / "a")
    pending = tc.save_async(state, tmp_path / "b")
    with tc.CheckpointManager(tmp_path / "run") as manager:
        manager.save(2, state)
        train(model, optimizer, range(2, 4))
    pending.result()
    for name in ("a", "b", "run/step-00000002.tsckpt"):
        resumed = network(1)
        tc.restore(tc.load(tmp_path / name), model=resumed, optimizer=(fresh := kind(resumed.parameters())))
        train(resumed, fresh, range(2, 4))
        assert_same(resumed.state_dict(), model.state_dict())
        assert_alike(fresh.state[resumed[0].weight]["exp_avg_sq"], optimizer.state[model[0].weight]["exp_avg_sq"])


def resume_on_a_rank(rank, folder):
    def job(seed):
        model = torch.nn.parallel.DistributedDataParallel(network(seed))
        return model, torchao.optim.AdamW8bit(model.parameters())

    model, optimizer = job(0)
    train(model, optimizer, range(2))
    others = torchs_own() | {"weights": network(0, ao.Int8WeightOnlyConfig()).state_dict(), "type": torch.int8}
    with tc.CheckpointManager(folder, process_group=torch.distributed.group.WORLD) as manager:
        manager.save(2, tc.capture(model=model, optimizer=optimizer, global_rng=False) | others)
        train(model, optimizer, range(2, 4))
        manager.wait()
        resumed, fresh = job(1)
        quantized = network(1, ao.Int8WeightOnlyConfig())
        state = {"model": resumed.state_dict(), "optimizer": fresh.state_dict(), "weights": quantized.state_dict()}
        manager.load(into=state)
    fresh.load_state_dict(state["optimizer"])
    train(resumed, fresh, range(2, 4))
    assert_same(resumed.state_dict(), model.state_dict())
    assert_alike(quantized.state_dict()["0.weight"], others["weights"]["0.weight"])
    assert_alike(tc.load(folder / "step-00000002.tsckpt")["channels"], others["channels"])


def test_replicas_take_part_in_a_sharded_save(tmp_path):
    assert on_ranks(2, resume_on_a_rank, tmp_path) == [None, None]
    index = json.loads((tmp_path / "step-00000002.tsckpt/tsckpt-index.json").read_bytes())
    assert index["features"] == ["composite_tensors", "typed_values"]


def test_a_file_cannot_name_a_class_beyond_the_list(tmp_path):
    tc.save(torchao.optim.subclass_8bit.OptimState8bit.zeros((256,)), path := tmp_path / "a.zarr")
    for name in ("torch", "get_qmap_signed", "Tensor", ["OptimState8bit"]):
        with editing_manifest(path) as document:
            document["tree"]["$composite"]["context"]["class"] = name
        assert tc.load(path).context["class"] == name


def test_apply_compares_what_the_parts_mean():
    data = tc.dumps(network(0, ao.Int8WeightOnlyConfig()).state_dict())
    other = network(1, ao.Int8DynamicActivationInt8WeightConfig())
    before = tc.dumps(other.state_dict())
    with pytest.raises(tc.BaseMismatchError, match="'0.weight/qdata' has the settings"):
        tc.apply(data, other)
    assert tc.diff(before, other.state_dict()).equal
    tc.apply(data, alike := network(1, ao.Int8WeightOnlyConfig()))
    assert tc.diff(data, alike.state_dict()).equal


def test_apply_writes_no_index_that_is_out_of_range():
    live, new = ({"m": torch.eye(3).roll(shift, 0).to_sparse_csr()} for shift in (0, 1))
    with pytest.raises(tc.BaseMismatchError, match=r"has the shape \(3, 3\), but \(3, 4\)"):
        tc.apply(tc.dumps({"m": torch.eye(3, 4).to_sparse_csr()}), live)
    record = composite_of(new["m"])
    record.parts["col_indices"] = record.parts["col_indices"] + 10**9
    with pytest.raises(tc.CorruptError, match="out of range"):
        tc.apply(tc.dumps({"m": record}), live)
    assert live["m"].col_indices().tolist() == [0, 1, 2]
    tc.apply(tc.dumps(new), live)
    assert_alike(live["m"], new["m"])


def test_a_tensor_that_cannot_be_built_here_is_no_damage(monkeypatch):
    state = torchs_own()
    for name, record in tc.loads(tc.dumps(state), device="meta").items():
        assert (record.shape, {part.is_meta for part in record.parts.values()}) == (state[name].shape, {True})
    halves = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.GRU(2, 2)), dtype=torch.float16)
    data = tc.dumps(halves.state_dict())
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    with pytest.raises(tc.UnsupportedError, match="cannot pack"):
        tc.loads(data)


def test_a_quantized_embedding_is_filled():
    def made():
        settings = {torch.nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Embedding(5, 4)), settings)

    saved = made()
    for load in (tc.load_into, restore):
        load(model := made(), tc.dumps(saved.state_dict()))
        assert_same(model(torch.arange(5)), saved(torch.arange(5)))


def test_a_subclass_that_records_its_device_leaves_the_meta_device():
    def made():
        model = torch.nn.Linear(64, 4, bias=False)
        model.weight = torch.nn.Parameter(ao.to_nf4(model.weight.data, 64, 2), False)
        return model

    saved = made()
    tc.load_into(model := made().to("meta"), tc.dumps(saved.state_dict()))
    assert model.weight.device.type == "cpu"
    assert_same(model.weight.get_original_weight(), saved.weight.get_original_weight())
