"""The calls that fill live tensors agree with each other, and with a module's own `load_state_dict`."""

import copy
import cProfile
import pstats
import warnings

import accelerate
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorstore_ckpt as tc
from support import assert_same, weights
from tensorstore_ckpt.integrations.distributed import TensorstoreLoadPlanner, TensorstoreReader

# Of torch's older quantization and weight_norm, and of a DCP load in one process.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Please use quant_min", "ignore:torch.distributed is"
)
INPUT = torch.linspace(-1, 1, 12).reshape(3, 4)


def _load_into(model, saved, folder):
    assert tc.check_fit(model, tc.dumps(saved)).ok
    assert tc.load_into(model, tc.dumps(saved)).ok


def _restore(model, saved, folder):
    tc.restore(tc.loads(tc.dumps({"model": saved})), model=model, global_rng=False)


def _run_load(model, saved, folder):
    with tc.CheckpointManager(folder / "run") as run:
        run.save(1, {"model": saved})
        run.load(into={"model": model.state_dict()})


def _dcp_load(model, saved, folder):
    tc.save({"model": saved}, folder / "saved")
    reader = TensorstoreReader(folder / "saved")
    dcp.load({"model": model.state_dict()}, storage_reader=reader, planner=TensorstoreLoadPlanner(), no_dist=True)


def _apply(model, saved, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could use the base")
        delta = tc.dumps(saved, base=copy.deepcopy(model.state_dict()))
    tc.apply(delta, into=model)


OF_MODULES = [_load_into, _restore]
OF_TENSORS = [*OF_MODULES, _run_load, _dcp_load, _apply]


def plain(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model(torch.randn(8, 4))
    return model.eval()


def state_of(model):
    return copy.deepcopy(model.state_dict())


def _qat(seed):
    model = nn.Sequential(quantization.QuantStub(), plain(seed)[0], quantization.DeQuantStub()).train()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def _trained_qat():
    model = _qat(1)
    model(INPUT)
    return _qat(2), model.state_dict()


def _old_weight_norm():
    old, new = nn.utils.weight_norm(plain(1)[0]), nn.utils.parametrizations.weight_norm(plain(2)[0])
    return nn.Sequential(new, plain(2)[2]), nn.Sequential(old, plain(1)[2]).state_dict()


def _old_batch_norm():
    return plain(2), {name: value for name, value in plain(1).state_dict().items() if "tracked" not in name}


def _renaming_hook():
    def rename(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T

    model, saved = plain(2), plain(1).state_dict()
    model[2].register_load_state_dict_pre_hook(rename)
    saved["2.kernel"] = saved.pop("2.weight").T
    return model, saved


def _forgiving_hook():
    model, saved = plain(2), plain(1).state_dict()
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    del saved["2.bias"]
    return model, saved


def _old_scalar_and_whole_floats():
    model, saved = plain(2), plain(1).state_dict()
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("positions", torch.zeros(2, dtype=torch.int64))
    return model, {**saved, "count": torch.tensor([7]), "positions": torch.tensor([1.0, 2.0])}


@pytest.mark.parametrize("fill", OF_MODULES)
@pytest.mark.parametrize(
    "case",
    [_trained_qat, _old_weight_norm, _old_batch_norm, _renaming_hook, _forgiving_hook, _old_scalar_and_whole_floats],
)
def test_what_torch_takes_gives_the_same_outputs(case, fill, tmp_path):
    (expected, saved), (model, _) = case(), case()
    expected.load_state_dict(saved)
    fill(model, saved, tmp_path)
    assert_same(model.state_dict(), expected.state_dict())
    assert torch.equal(model(INPUT), expected(INPUT))


def _compiled_layer(model):
    model[2] = torch.compile(model[2])
    return model


def _checkpointed_layer(model):
    model[0] = checkpoint_wrapper(model[0])
    return model


@pytest.mark.parametrize("fill", OF_TENSORS)
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, _compiled_layer, _checkpointed_layer])
def test_wrappers_on_either_side_make_no_difference(wrap, fill, tmp_path):
    bare, inner = plain(2), plain(3)
    fill(bare, wrap(plain(1)).state_dict(), tmp_path / "1")
    layers = nn.Sequential(*inner)
    fill(wrap(inner), plain(1).state_dict(), tmp_path / "2")
    assert_same([dict(bare.state_dict()), dict(layers.state_dict())], [dict(plain(1).state_dict())] * 2)


def test_hooks_and_gradients_get_their_names_without_the_wrappers():
    model, saved = _old_weight_norm()
    gradients = {"_orig_mod.1.bias": torch.ones(2)}
    state = {"model": {f"_orig_mod.{name}": value for name, value in saved.items()}, "gradients": {"model": gradients}}
    tc.restore(state, model=model, global_rng=False)
    assert torch.equal(model[0].parametrizations.weight.original1, saved["0.weight_v"])
    assert torch.equal(model[1].bias.grad, torch.ones(2))


@pytest.mark.parametrize("fill", OF_TENSORS)
def test_an_offloaded_model_is_refused(fill, tmp_path):
    model = accelerate.cpu_offload(plain(2)[0], "cpu")
    with pytest.raises((tc.CheckpointError, dcp.CheckpointException), match="offloaded|no values"):
        fill(model, plain(1)[0].state_dict(), tmp_path) if fill is not _load_into else tc.load_into(
            model, tc.dumps(plain(1)[0].state_dict())
        )
    assert torch.equal(model(INPUT), plain(2)[0](INPUT))


@pytest.mark.parametrize("strict", [True, False])
def test_a_4_bit_layer_is_refused_with_nothing_changed(strict):
    import bitsandbytes

    def quantized(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(64, 64), bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu"))

    model, saved = quantized(2), quantized(1).state_dict()
    assert "1.weight.absmax" in saved
    with pytest.raises(tc.UsageError, match="does not take"):
        tc.load_into(model, tc.dumps(saved), strict=strict)
    with pytest.raises(tc.UsageError, match="does not take"):
        tc.restore({"model": saved}, model=model, global_rng=False)
    assert_same(model.state_dict(), quantized(2).state_dict())


@pytest.mark.parametrize("spoil", [lambda saved: saved.pop("1.bias"), lambda saved: saved.update({"1.bias": INPUT})])
def test_a_misfit_that_only_the_hooks_can_tell_changes_nothing(spoil):
    (model, saved), other = _trained_qat(), plain(2)
    spoil(saved)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(tc.UsageError, match="1.bias"):
        tc.restore({"other": plain(1).state_dict(), "model": saved}, other=other, model=model, global_rng=False)
    with pytest.raises(tc.UsageError, match="1.bias"):
        tc.load_into(model, tc.dumps(saved))
    assert_same([model.state_dict(), other.state_dict()], [_qat(2).state_dict(), plain(2).state_dict()])
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_without_strict_a_hooked_part_loads_what_fits():
    model, saved = plain(2), plain(1).state_dict() | {"1.bias": torch.ones(9), "1.spare": torch.ones(1)}
    expected = tc.check_fit(model, tc.dumps(saved))
    assert_same(model.state_dict(), plain(2).state_dict())
    assert tc.load_into(model, tc.dumps(saved), strict=False) == expected
    assert (expected.missing, expected.unexpected, list(expected.misshapen)) == ((), ("1.spare",), ["1.bias"])
    assert_same(dict(model.state_dict()), dict(plain(1).state_dict()) | {"1.bias": plain(2)[1].bias.data})


@pytest.mark.parametrize("fill", [*OF_MODULES, _apply])
def test_a_hook_runs_once_and_sees_the_new_weights(fill, tmp_path):
    model, seen = plain(2), []
    model[0].register_load_state_dict_post_hook(lambda module, keys: seen.append(module.weight.data.clone()))
    fill(model, plain(1).state_dict(), tmp_path)
    assert_same(seen, [plain(1)[0].weight.data])


class Cached(nn.Linear):
    """It computes with what it derives from its weight as it loads."""

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings.update(state)
        self.cache = self.weight.data * self.settings["scale"]


def _cached(seed):
    model = plain(seed).append(Cached(2, 2))
    model[3].settings = {"scale": seed}
    model.append(nn.ReLU())[4].register_load_state_dict_post_hook(
        lambda module, keys: setattr(module, "seen", model[0].weight.data.clone())
    )
    return model


@pytest.mark.parametrize("fill", OF_MODULES)
def test_extra_state_and_hooks_come_after_all_the_weights(fill, tmp_path):
    model, saved = _cached(2), _cached(3)
    with pytest.raises(tc.UsageError, match="1.bias"):
        tc.load_into(model, tc.dumps(saved.state_dict() | {"1.bias": torch.ones(9)}))
    assert_same(model.state_dict(), _cached(2).state_dict())
    fill(model, saved.state_dict(), tmp_path)
    assert_same([model[3].cache, model[4].seen], [saved[3].weight.data * 3, saved[0].weight.data])


def test_a_meta_model_is_filled_through_its_hooks():
    (expected, saved), (model, _) = _old_weight_norm(), _old_weight_norm()
    expected.load_state_dict(saved)
    assert tc.load_into(model.to("meta"), tc.dumps(saved)).ok
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("fill", OF_MODULES)
def test_a_model_with_a_load_state_dict_of_its_own(fill, tmp_path):
    class Own(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    with torch.inference_mode():
        model = Own(4, 4)
    saved = plain(1)[0].state_dict()
    with pytest.raises(tc.UsageError, match="spare"):
        tc.load_into(model, tc.dumps(saved | {"spare": INPUT}))
    fill(model, saved, tmp_path)
    assert_same(model.state_dict(), saved)


@pytest.mark.parametrize("fill", OF_MODULES)
def test_lazy_modules_get_their_shapes_from_a_load_and_not_from_a_check(fill, tmp_path):
    saved = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).state_dict()
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    assert tc.check_fit(model, tc.dumps(saved)).ok
    assert model[0].has_uninitialized_params()
    fill(model, saved, tmp_path)
    assert_same(model.state_dict(), saved)


def test_apply_does_not_take_a_tensor_for_the_base_by_its_wrapper():
    old = weights(900)
    into = {"w": old * 2, "ema": {"module.w": old.copy()}}
    with pytest.raises(tc.BaseMismatchError, match="several places"):
        tc.apply(tc.dumps({"module.w": old + 1e-6}, base={"module.w": old}), into=into)
    assert_same(into["w"], old * 2)


def test_a_delta_against_other_names_applies_to_them():
    old = weights(900)
    delta, base = tc.dumps({"model.w": old + 1e-6}, base={"module.w": old}), {"module.w": old.copy()}
    tc.apply(delta, into=base)
    assert_same(base["module.w"], old + 1e-6)
    with pytest.raises(tc.BaseMismatchError, match="no place"):
        tc.apply(tc.dumps({"student.w": old}), into={"teacher.w": old * 2})


def test_restore_fills_tensors_in_place():
    saved = tc.loads(tc.dumps(tc.capture(ema=[torch.ones(3), np.ones(2)], scale=torch.tensor(2.0))))
    ema, scale = [torch.zeros(3), np.zeros(2)], torch.tensor(0.0)
    with pytest.raises(tc.UsageError, match=r"\['scale'\] is a tensor of torch.float32 \(4,\)"):
        tc.restore(saved, ema=ema, scale=torch.zeros(4))
    assert not ema[0].any()
    tc.restore(saved, ema=ema, scale=scale)
    assert_same([ema, scale], [saved["ema"], saved["scale"]])


@pytest.mark.parametrize("view", [lambda whole: whole[1:], lambda whole: whole.T])
def test_tensors_that_overlap_warn_only_if_their_values_conflict(view, tmp_path):
    saved, live = torch.randn(3, 3), torch.zeros(3, 3)
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, {"whole": saved, "part": view(saved)})
        run.load(into={"whole": live, "part": view(live)})
        assert_same(live, saved)
        run.save(2, {"whole": saved, "part": view(saved) + 1})
        with pytest.warns(tc.CheckpointWarning, match=r"\['whole'\] and state\['part'\] share their memory"):
            run.load(into={"whole": live, "part": view(live)})


def test_untied_weights_in_a_tied_model_load_as_in_torch_with_a_warning():
    untied, model, expected = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3))
    model[1].weight, expected[1].weight = model[0].weight, expected[0].weight
    expected.load_state_dict(untied.state_dict())
    with pytest.warns(tc.CheckpointWarning, match=r"'0.weight'\] and .*'1.weight'\] share their memory"):
        tc.restore(tc.capture(model=untied), model=model)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("target", [lambda model: model, lambda model: model.state_dict()])
def test_tied_weights_on_a_device_with_no_addresses_are_updated_once(target):
    from torch._lazy import ts_backend

    if not hasattr(ts_backend, "started"):
        ts_backend.started = ts_backend.init()
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
    model[1].weight = model[0].weight
    old = state_of(model)
    new = {name: value + 1e-6 for name, value in old.items()}
    model.to("lazy")
    model[1].weight = model[0].weight
    tc.apply(tc.dumps(new, base=old), into=target(model))
    assert_same({name: value.cpu() for name, value in model.state_dict().items()}, new)


def test_a_meta_tensor_that_no_hook_fills_stays_on_the_meta_device():
    model, saved = _forgiving_hook()
    model[2].register_load_state_dict_pre_hook(lambda *arguments: None)
    with pytest.warns(tc.CheckpointWarning, match=r"no values for \['2.bias'\]"):
        tc.load_into(model.to("meta"), tc.dumps(saved))
    assert model[2].bias.is_meta
    assert torch.equal(model[2].weight, saved["2.weight"])


@pytest.mark.parametrize("fill", OF_MODULES)
def test_fractions_that_a_hooked_part_drops_are_told(fill, tmp_path):
    model = nn.Module()
    model.register_buffer("codes", torch.zeros(2, dtype=torch.int8))
    model.register_load_state_dict_pre_hook(lambda *arguments: None)
    with pytest.warns(tc.CheckpointWarning, match="torch.int8 cannot hold"):
        fill(model, {"codes": torch.tensor([0.25, 1.5])}, tmp_path)


@pytest.mark.parametrize("fill", OF_MODULES)
def test_a_trial_leaves_no_trace(fill, tmp_path):
    def convert(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").mul_(state[f"{prefix}_extra_state"]["scale"])
        module.add_module(f"grown{len(module._modules)}", nn.ReLU())

    model, saved = _cached(2).append(torch.jit.script(nn.Linear(2, 2))), _cached(3).append(nn.Linear(2, 2)).state_dict()
    model[3].register_load_state_dict_pre_hook(convert)
    saved["3.kernel"] = saved.pop("3.weight")
    expected = saved["3.kernel"] * 3
    fill(model, saved, tmp_path)
    assert_same([model[3].weight.data, list(model[3]._modules)], [expected, ["grown0"]])


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] * 10
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.cache = self.weight.data + 1


@pytest.mark.parametrize("version", [None, 1, 2])
def test_a_module_learns_the_version_that_was_saved(version):
    def saved(wrap):
        state = wrap(nn.Sequential(original)).state_dict()
        for entry in state._metadata.values():
            entry["version"] = version
        return tc.dumps(state if version else dict(state))

    original = Versioned(4, 4)
    for wrap, prefix in ((nn.Sequential, "0"), (torch.compile, None), (nn.DataParallel, None)):
        model = nn.Sequential(Versioned(4, 4))
        tc.load_into(model, saved(wrap), prefix)
        assert torch.equal(model[0].bias, original.bias * (1 if version == 2 else 10))


@pytest.mark.parametrize("fill", [*OF_MODULES, _apply])
def test_what_a_module_derives_as_it_loads_is_not_left_stale(fill, tmp_path):
    model, saved = nn.Sequential(Versioned(4, 4)), nn.Sequential(Versioned(4, 4)).state_dict()
    fill(model, saved, tmp_path)
    assert_same([model.state_dict(), model[0].cache], [saved, saved["0.weight"] + 1])


@pytest.mark.parametrize("fill", OF_MODULES)
def test_extra_state_that_resets_a_child_comes_before_the_child(fill, tmp_path):
    class Resetting(nn.Sequential):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            self[0].reset_parameters()

    model, saved = Resetting(*plain(2)), Resetting(*plain(1)).state_dict()
    fill(model, saved, tmp_path)
    assert_same(model.state_dict(), saved)


def test_restore_goes_in_the_order_of_its_keywords():
    class Resetting:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            model[0].reset_parameters()

    model = plain(2)
    tc.restore(tc.capture(first=Resetting(), model=plain(1)), first=Resetting(), model=model)
    assert_same(model.state_dict(), plain(1).state_dict())


def test_names_that_only_state_dict_changes_are_refused_with_nothing_changed():
    def renaming(seed):
        model = plain(seed)
        model[2].register_state_dict_post_hook(lambda module, state, *_: state.update(kernel=state.pop("2.weight")))
        return model

    model = renaming(2)
    with pytest.raises(tc.UsageError, match="does not take.*Nothing was changed"):
        tc.load_into(model, tc.dumps(renaming(1).state_dict()))
    assert_same(model.state_dict(), renaming(2).state_dict())


def test_a_model_that_saves_only_some_weights_loads_with_no_warning():
    def partial_model(seed):
        model = plain(seed)
        model.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("0.weight"))
        return model

    model = partial_model(2)
    assert tc.load_into(model, tc.dumps(partial_model(1).state_dict())).ok
    assert_same(model.state_dict(), partial_model(1).state_dict())


def test_missing_names_in_a_wrapped_layer_are_those_of_its_state_dict():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 4)))
    assert tc.check_fit(model, tc.dumps({"other": INPUT})).missing == ("0.weight", "0.bias")
    with pytest.raises(tc.UsageError, match="Nothing in"):
        tc.load_into(model, tc.dumps({"other": INPUT}), strict=False)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_long_list_is_captured_and_filled_with_no_call_for_each_value(kind, tmp_path):
    saved, own = kind(range(50_000)), kind([0.5] * 40_000)
    live = {"w": np.zeros(3), "log": {"losses": own}}
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, {"w": np.ones(3), "log": {"losses": saved}})
        with cProfile.Profile() as profile:
            captured = tc.capture(log={"losses": saved}, global_rng=False)
            run.load(into=live)
    assert captured == {"log": {"losses": saved}} == {"log": live["log"]}
    assert (live["log"]["losses"] is own) == (kind is list)
    assert pstats.Stats(profile).total_calls < 40_000
