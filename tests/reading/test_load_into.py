"""`load_into` and `check_fit`."""

import dataclasses
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorstore_ckpt as tc
from support import assert_same, chunk_place, damage_chunk, run_python


class Counting(nn.Module):
    """Has state that is no tensor of its own."""

    def __init__(self, seed):
        super().__init__()
        self.seen = {"count": seed, "sum": torch.full((seed + 1,), 1.0, device="cpu")}

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def model_of(seed, width=8):
    torch.manual_seed(seed)
    parts = {"embed": nn.Embedding(50, width), "norm": nn.BatchNorm1d(8), "head": nn.Linear(width, 50)}
    model = nn.ModuleDict(parts | {"conv": nn.Conv2d(3, 4, 2), "counting": Counting(seed)})
    model.head.weight = model.embed.weight
    model.norm.num_batches_tracked += 1000 + seed
    return model


def test_it_fills_the_tensors_that_the_model_has(path):
    saved, model = model_of(1), model_of(2)
    model.conv.to(memory_format=torch.channels_last)
    tc.save({"model": saved.state_dict(), "step": 3}, path)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    assert tc.load_into(model, path, prefix="model").ok
    assert_same(model.state_dict(), saved.state_dict())
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_it_casts_as_torch_does(dtype):
    saved, model, expected = model_of(1), model_of(2).to(dtype), model_of(3).to(dtype)
    expected.load_state_dict(saved.state_dict())
    tc.load_into(model, tc.dumps(saved.state_dict()))
    assert_same(model.state_dict(), expected.state_dict())


def test_a_model_on_the_meta_device():
    saved = model_of(1).to(torch.bfloat16)
    with torch.device("meta"):
        model = model_of(2).to(torch.bfloat16)
        model.register_buffer("rotations", torch.ones(3), persistent=False)
    model.conv.requires_grad_(False)
    with pytest.warns(tc.CheckpointWarning, match=r"\['rotations'\], which stay on the meta device"):
        tc.load_into(model, tc.dumps(model_of(1).state_dict()))
    assert_same(model.state_dict(), saved.state_dict())
    assert model.head.weight is model.embed.weight
    assert (model.head.weight.requires_grad, model.conv.weight.requires_grad) == (True, False)


@pytest.mark.gpu
def test_a_model_on_a_gpu():
    with torch.device("meta"):
        empty = model_of(2)
    for model in (empty, model_of(2).cuda()):
        tc.load_into(model, tc.dumps(model_of(1).state_dict()), device="cuda")
        assert all(weight.is_cuda for weight in model.parameters())
        assert_same(model.state_dict(), model_of(1).state_dict())


def test_a_lazy_module():
    saved, model = nn.Linear(3, 4), nn.LazyLinear(4)
    tc.load_into(model, tc.dumps(saved.state_dict()))
    assert_same(model.weight.data, saved.weight.data)


def test_every_misfit_is_reported_before_anything_changes():
    state, model = model_of(1, width=6).state_dict(), model_of(2)
    state["spare"] = state.pop("conv.bias")
    data = tc.dumps(state)
    with pytest.raises(tc.UsageError, match=r"(?s)Missing.*conv.bias.*Unexpected.*spare.*\(50, 8\).*\(50, 6\)"):
        tc.load_into(model, data)
    assert_same(model.state_dict(), model_of(2).state_dict())
    report = tc.load_into(model, data, strict=False)
    assert report == tc.check_fit(model, data)
    assert not report
    assert (report.missing, report.unexpected) == (("conv.bias",), ("spare",))
    assert report.misshapen == dict.fromkeys(["embed.weight", "head.weight"], ((50, 8), (50, 6)))
    assert_same(model.conv.weight.data, state["conv.weight"])
    assert_same(model.embed.weight.data, model_of(2).embed.weight.data)


def test_it_suggests_a_prefix_or_a_submodule():
    model = nn.Sequential(nn.Linear(2, 2))
    wrapped = nn.ModuleDict({"module": model})
    data = tc.dumps({"model": wrapped.state_dict()})
    with pytest.raises(tc.UsageError, match="prefix='model/module'"):
        tc.load_into(model, data)
    assert tc.check_fit(model, data, "model/module").ok
    assert tc.check_fit(model, data, "model", rename=lambda name: name.removeprefix("module.")).ok
    report = tc.check_fit(wrapped, tc.dumps(model.state_dict()))
    assert (report.suggested_prefix, report.suggested_submodule) == (None, "module")


def test_the_check_needs_neither_the_tensors_nor_the_base(tmp_path, bytes_read):
    model = nn.Linear(500, 500)
    tc.save(model.state_dict(), tmp_path / "base")
    nn.init.normal_(model.weight)
    tc.save(model.state_dict(), tmp_path / "delta", base=tmp_path / "base", codec="none")
    (tmp_path / "base").unlink()
    bytes_read.clear()
    assert tc.check_fit(model, tmp_path / "delta").ok
    assert 0 < sum(bytes_read) < 5000 < chunk_place(tmp_path / "delta", "weight")[2]


def test_tied_weights_in_a_safetensors_file(tmp_path):
    saved, model = model_of(1), model_of(2)
    del saved["counting"], model["counting"]
    state = {name: tensor.clone() for name, tensor in saved.state_dict().items()}
    assert tc.load_into(model, safetensors.torch.save(state)).ok
    state["head.weight"][-1, -1] += 1
    with pytest.raises(tc.UsageError, match="one tensor in the model, but were saved with different values"):
        tc.load_into(model, safetensors.torch.save(state))
    del state["head.weight"]
    assert tc.load_into(model, safetensors.torch.save(state)).ok
    assert_same(model.state_dict(), saved.state_dict())


def test_damage_and_misuse(tmp_path):
    tc.save(model_of(1).state_dict(), tmp_path / "model")
    with pytest.raises(tc.UsageError, match="torch.nn.Module first"):
        tc.load_into(tmp_path / "model", model_of(1))
    damage_chunk(tmp_path / "model", "conv.weight")
    with pytest.raises(tc.CorruptError, match="partly overwritten"):
        tc.load_into(model_of(2), tmp_path / "model")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_it_holds_no_second_copy_of_the_model(tmp_path):
    script = """
        import pathlib, sys, torch, tensorstore_ckpt as tc
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(32)))
        tc.save(model.state_dict(), sys.argv[1], threads=1)
        def memory(field):
            return int(pathlib.Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) / 1024
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        tc.load_into(model, sys.argv[1])
        print(memory("VmHWM") - before)
    """
    assert float(run_python(script, tmp_path / "model")) < 128 / 3


def test_loading_nothing_is_an_error_even_if_not_strict():
    with pytest.raises(tc.UsageError, match="(?s)Nothing in .* fits.*prefix='model'"):
        tc.load_into(nn.Linear(2, 2), tc.dumps({"model": nn.Linear(2, 2).state_dict()}), strict=False)


def test_a_wrapper_that_does_not_take_its_own_names_back():
    class Wrapper(nn.Sequential):
        def state_dict(self, **options):
            return self[0].state_dict()

    model = Wrapper(nn.Linear(2, 2))
    with pytest.raises(tc.UsageError, match=r"does not take \['weight', 'bias'\]"):
        tc.load_into(model, tc.dumps(model.state_dict()))


def test_hooks_see_the_new_weights():
    model, other = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    other(torch.randn(3, 2))
    saved, seen = other.state_dict(), []
    model[0].register_load_state_dict_post_hook(lambda module, keys: seen.append(module.weight.data.clone()))
    tc.load_into(model, tc.dumps(saved))
    assert_same([seen, model.state_dict()], [[saved["0.weight"]], saved])


def test_a_module_is_no_state_and_no_template():
    @dataclasses.dataclass(eq=False)
    class Net(nn.Module):
        width: int = 2

    with pytest.raises(tc.UnsupportedError, match="state_dict"):
        tc.dumps({"model": Net()})
    with pytest.raises(tc.UsageError, match="Use load_into"):
        tc.loads(tc.dumps(nn.Linear(2, 2).state_dict()), like=nn.Linear(2, 2))
