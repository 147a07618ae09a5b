"""Objects in a torch file whose classes we do not know, and pickles that are made to do harm."""

import argparse
import collections
import dataclasses
import enum
import importlib
import io
import os
import pickle
import sys
import types
import typing
import zipfile
from collections.abc import Mapping

import numpy as np
import omegaconf
import pytest
import torch
from omegaconf import OmegaConf

import tensorstore_ckpt as tc
from support import assert_same
from tensorstore_ckpt.arrays.flat import FileArray
from tensorstore_ckpt.foreign.torch_pickle.layouts import read_state
from tensorstore_ckpt.storage.files import MemoryFile
from tools.trust.torch_specimens import TwoTensor

WEIGHTS = {"w": torch.arange(3.0)}


def saved(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


class Callback:
    def __init__(self):
        self.best, self.itself = torch.ones(2), self

    def __setstate__(self, state):
        pytest.fail("it was built")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Config:
    mode: Mode
    scale: torch.Tensor


class Settings(dict):
    pass


class Tagged(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_an_unknown_object_does_not_block_the_tensors_beside_it(protocol, zipped):
    state = {"state_dict": WEIGHTS, "callbacks": {Callback: {}, "kept": 1}, "all": [Callback(), 2], "step": 3}
    data = saved(state, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(tc.load(data, prefix="state_dict"), WEIGHTS)
    assert list(tc.open(data, prefix="state_dict")) == ["w"]
    named = r"Callback at state\['callbacks'\].*Callback at state\['all'\]\[0\]"
    for read in (tc.load, tc.open, lambda data: tc.convert(data, io.BytesIO())):
        with pytest.raises(tc.UnsupportedError, match=f"{named}.*prefix= may be 'state_dict'.*skip_unknown=True"):
            read(data)
    with pytest.raises(tc.UnsupportedError, match=r"holds \S*Callback at state\['all'\]\[0\]\. Both"):
        tc.load(data, prefix="all")
    with pytest.warns(tc.CheckpointWarning, match=named):
        tc.convert(data, copy := io.BytesIO(), skip_unknown=True)
    assert_same(tc.loads(copy.getvalue()), state | {"callbacks": {"kept": 1}, "all": [None, 2]})


def with_versions(versions):
    state = collections.OrderedDict(a=1)
    state._metadata = versions
    return state


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def with_scale(tensor):
    tensor.scale = torch.ones(1)
    return tensor


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested|torch.quantize_per|TypedStorage")
@pytest.mark.parametrize(
    ("make", "named", "left"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear", {}),
        (lambda: torch.ones(1, device="meta"), "meta device", {}),
        (lambda: freed(torch.ones(2)), "memory was freed", {}),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "nested tensor", {}),
        (lambda: torch.ones(1).untyped_storage(), "storage with no tensor", {}),
        (lambda: torch.ones(1).byte().view(torch.bits8), "torch.bits8", {}),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.quint4x2), "torch.quint4x2", {}),
        (lambda: with_scale(torch.ones(1).as_subclass(Tagged)), "Tagged' with objects of its own", {}),
        (lambda: np.array([None]), r"numpy.dtype\('O8'\)", {}),
        (lambda: np.zeros(1, "i4,f4"), r"numpy.dtype\('V8'\)", {}),
        (lambda: np.ma.array([1]), "numpy.ma", {}),
        (lambda: {1, Mode.FAST}, "a set of .*Mode", {}),
        (lambda: {torch.ones(1): 1, (2, Callback): 2, 3: 3}, "tensor as a key.*Callback", {"x": {3: 3}}),
        (lambda: with_versions({"": Callback}), "_metadata", {"x": collections.OrderedDict(a=1)}),
        (lambda: argparse.Namespace(a=1, b=os.mkdir), "mkdir", {"x": argparse.Namespace(a=1, b=None)}),
    ],
)
def test_what_is_not_read_is_named_and_never_called_damage(make, named, left):
    data = saved(WEIGHTS | {"x": make()})
    with pytest.raises(tc.UnsupportedError, match=named):
        tc.load(data)
    with pytest.warns(tc.CheckpointWarning, match=named):
        assert_same(tc.load(data, skip_unknown=True), WEIGHTS | left)


def test_omegaconf_s_values_but_not_its_expressions():
    values = {"lr": 0.1, "model": {"sizes": [1, {"a": None}], "name": "x"}}
    data = saved([OmegaConf.create(values), OmegaConf.create({"a": 1, "b": "${a}"}), collections.UserDict(a=1)])
    with pytest.warns(tc.CheckpointWarning, match=r"expression '\${a}' at state\[1\]\['b'\]"):
        assert_same(tc.load(data, skip_unknown=True), [values, {"a": 1}, {"a": 1}])


def test_a_whole_model_cannot_be_skipped():
    with pytest.raises(tc.UnsupportedError, match="Linear at state. If you trust it"):
        tc.load(saved(torch.nn.Linear(1, 1), _use_new_zipfile_serialization=False), skip_unknown=True)


def test_the_raw_state_shows_what_an_object_was_to_be_made_of():
    callback, mode = read_state(MemoryFile(saved([Callback(), Mode.FAST])))
    assert (callback.class_name, callback.arguments) == (f"{__name__}.Callback", ())
    assert callback.state["itself"].state["best"].dense().values().view("f4").tolist() == [1, 1]
    assert (mode.arguments, mode.state) == ((1,), None)


def test_classes_that_the_program_has_allowed_read_as_save_takes_them():
    state = [Config(Mode.FAST, torch.ones(2)), Settings(a=1), Point(1, torch.ones(1)), {Mode.FAST: 1}]
    state.append(with_scale(torch.ones(1).as_subclass(Tagged)))
    with torch.serialization.safe_globals([Config, Mode, Settings, Point, Tagged, Callback]):
        assert repr(tc.load(saved(state))) == repr(tc.loads(tc.dumps(state)))
        with pytest.raises(tc.UnsupportedError, match="Callback"):
            tc.load(saved(Callback()))


@dataclasses.dataclass
class Halved:
    w: torch.Tensor

    def __getstate__(self):
        return {"half": self.w / 2}

    def __setstate__(self, state):
        self.w = state["half"] * 2


class Widened(Mapping):
    def __init__(self, **values):
        self.narrow = values

    def __getitem__(self, key):
        return value.float() if torch.is_tensor(value := self.narrow[key]) else value

    def __iter__(self):
        return iter(self.narrow)

    def __len__(self):
        return len(self.narrow)


class Widening(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value.float() if torch.is_tensor(value) else value)


class Reduced:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_code_of_an_allowed_class_gets_real_tensors(protocol):
    w = WEIGHTS["w"]
    state = [Halved(w), Widened(w=w.half()), Widening(w=w.half()), Reduced(Halved, w)]
    with torch.serialization.safe_globals([Halved, Widened, Widening]):
        assert_same(tc.load(saved(state, pickle_protocol=protocol)), [WEIGHTS] * 4)


def test_an_allowed_class_with_no_code_stays_lazy_and_lets_an_unknown_object_be_skipped():
    data = saved(Config(Callback(), Settings(WEIGHTS)))
    with torch.serialization.safe_globals([Config, Settings]):
        assert type(read_state(MemoryFile(data))["scale"]["w"].dense()) is FileArray
        with pytest.warns(tc.CheckpointWarning, match="Callback"):
            assert_same(tc.load(data, skip_unknown=True), {"scale": WEIGHTS})


def test_omegaconf_resolves_its_expressions_once_it_is_allowed():
    classes = [omegaconf.DictConfig, omegaconf.ListConfig, omegaconf.AnyNode, omegaconf.base.ContainerMetadata]
    classes += [omegaconf.base.Metadata, typing.Any, collections.defaultdict, dict, list, int]
    data = saved([OmegaConf.create({"a": 1, "b": [{"c": "${a}"}]}), OmegaConf.create({"a": 1, "b": "???"})])
    with torch.serialization.safe_globals(classes), pytest.warns(tc.CheckpointWarning, match=r"'\?\?\?'"):
        assert tc.load(data, skip_unknown=True) == [{"a": 1, "b": [{"c": 1}]}, {"a": 1}]


def test_what_libraries_allow_unasked_is_never_called(monkeypatch):
    called = []

    def record(self, *arguments):
        called.append(type(self))

    def of_module(module):
        kind = dataclasses.make_dataclass("Config", [], namespace={"__post_init__": record})
        monkeypatch.setattr(importlib.import_module(module), "Config", kind, raising=False)
        kind.__module__ = module
        return kind

    monkeypatch.setitem(sys.modules, "torchao", sys.modules.get("torchao") or types.ModuleType("torchao"))
    monkeypatch.setattr(Tagged, "__init__", record)
    kinds = [Tagged, *map(of_module, ["torch", "torchao", "numpy"])]
    objects = [*map(Reduced, kinds), Reduced(getattr, "text", "__doc__"), Callback()]
    with torch.serialization.safe_globals([*kinds, getattr, Halved]):
        for state in (*objects, *(Reduced(Halved, each) for each in objects)):
            with pytest.raises(tc.UnsupportedError, match="needs code"):
                tc.load(saved([state]))
    assert not called


def test_torch_s_version_is_text():
    assert_same(tc.load(saved([torch.__version__])), [str(torch.__version__)])


def test_a_subclass_with_its_own_memory_is_an_ordinary_tensor():
    assert_same(tc.load(saved([torch.ones(2).as_subclass(Tagged)])), [torch.ones(2)])


def test_a_subclass_that_wraps_tensors():
    state = {"w": TwoTensor(torch.ones(2), torch.zeros(2))}
    with torch.serialization.safe_globals([TwoTensor]):
        assert tc.diff(saved(state), state).equal
    found = tc.load(saved(state), like={"w": TwoTensor(torch.rand(2), torch.rand(2))})["w"]
    assert_same([found.a, found.b], [torch.ones(2), torch.zeros(2)])


@pytest.mark.parametrize("is_imported", [True, False])
def test_torchao_s_weights_and_moments(is_imported, monkeypatch):
    from torchao.optim.subclass_4bit import OptimState4bit
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

    def model(config=Int8DynamicActivationInt8WeightConfig):
        quantize_(layers := torch.nn.Sequential(torch.nn.Linear(32, 32)), config())
        return layers

    first, second, moment = model(), model(), OptimState4bit.zeros((4, 128))
    moment.copy_(torch.rand(4, 128))
    state = {"model": first.state_dict(), "moment": moment}
    if not is_imported:
        monkeypatch.setattr(torch.serialization, "get_safe_globals", list)
    tc.convert(saved(state), copy := io.BytesIO())
    assert tc.diff(copy.getvalue(), state).equal == is_imported
    tc.load_into(second, copy.getvalue(), "model")
    assert tc.diff(second.state_dict(), first.state_dict()).equal
    assert_same(tc.loads(copy.getvalue())["moment"].dequantize(), moment.dequantize())
    with pytest.raises(tc.UsageError, match="settings"):
        tc.load_into(model(Int8WeightOnlyConfig), copy.getvalue(), "model")


def archive_of(pickled, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a/data.pkl", pickled)
    return file.getvalue()


def test_a_vast_index_or_range_costs_nothing():
    assert tc.load(archive_of(b"]r\xff\xff\xff\xff.")) == []
    assert tc.load(archive_of(pickle.dumps(range(10**30)))) == range(10**30)


def test_a_pickle_that_inflates_is_refused():
    with pytest.raises(tc.UnsupportedError, match="would inflate"):
        tc.open(archive_of(b"]" * (17 << 20), zipfile.ZIP_DEFLATED))


@pytest.mark.filterwarnings("ignore:.*is read without")
def test_the_commands_get_past_an_unknown_object(tmp_path, tsckpt):
    torch.save({"state_dict": WEIGHTS, "callback": Callback}, path := tmp_path / "a.ckpt")
    tsckpt("convert", path, tmp_path / "a.tsckpt", "--prefix", "state_dict")
    tsckpt("convert", path, tmp_path / "b.tsckpt", "--skip-unknown")
    assert_same([tc.load(tmp_path / "a.tsckpt"), tc.load(tmp_path / "b.tsckpt")], [WEIGHTS, {"state_dict": WEIGHTS}])
    assert "state_dict/w" in tsckpt("ls", path)
    assert "--skip-unknown" in tsckpt("diff", path, tmp_path / "b.tsckpt", status=3)
    assert "Equal" in tsckpt("diff", path, tmp_path / "b.tsckpt", "--skip-unknown")
    assert tc.verify(path).ok
    with pytest.raises(tc.UsageError, match="objects that no copy can"):
        tc.convert(path, path, skip_unknown=True)
