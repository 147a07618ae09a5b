"""Types, devices, enums, times, deques, ranges and buffers in a state."""

import dataclasses
import datetime as dt
import enum
import io
import json
import warnings
from collections import deque
from zoneinfo import ZoneInfo

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorstore_ckpt as tc
from support import assert_same, editing_manifest, run_python
from tensorstore_ckpt.format import manifest
from tensorstore_ckpt.reading.checkpoint import opened
from tensorstore_ckpt.reading.fill_tree import TreeFill

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta")


class Phase(enum.Enum):
    WARM = 1
    COLD = (2, "two")
    CODE = print


class Switch(enum.Flag):
    A = 1
    B = 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    losses: deque


PARIS = ZoneInfo("Europe/Paris")
VALUES = {
    "types": [torch.bfloat16, torch.qint8, np.dtype("float16"), np.dtype(jnp.bfloat16)],
    "devices": [torch.device("cpu"), torch.device("cuda:3")],
    "times": [
        dt.datetime(2026, 1, 2, 3, 4, 5, 6),
        dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
        dt.datetime(1, 1, 2, tzinfo=dt.timezone(-dt.timedelta(hours=3, seconds=7))),
        dt.datetime(2026, 1, 2, tzinfo=dt.UTC),
        dt.date(2026, 1, 2),
        dt.time(1, 2, tzinfo=PARIS),
        dt.timedelta(-3, 4, 5),
    ],
    "ranges": [range(0), range(2**70, 3, -2)],
    "window": deque([1.5, None], maxlen=3),
    "keys": {torch.float16: 1, dt.date(2026, 1, 2): {range(3)}},
}


def features_of(path):
    with opened(path) as source:
        return source.manifest.features


def fill(template, data):
    with opened(data) as source:
        return TreeFill(template, source, True, 1).run(None, set())


def test_values_return_as_they_were(path):
    buffer = io.BytesIO(b"abc")
    buffer.seek(1)
    tc.save(VALUES | {"buffer": buffer, "tensors": deque([np.arange(2)])}, path, VALUES)
    state = tc.load(path)
    assert (state["buffer"].read(), state.pop("buffer").getvalue()) == (b"bc", b"abc")
    assert_same(list(state.pop("tensors")), [np.arange(2)])
    with tc.open(path) as checkpoint:
        assert repr(state) == repr(checkpoint.metadata) == repr(VALUES)
    assert features_of(path) == ["typed_values"]
    assert tc.loads(tc.dumps([np.float32, jnp.bfloat16])) == [np.float32, jnp.bfloat16]


def test_only_a_file_that_needs_the_feature_lists_it(monkeypatch):
    plain = {"text": '{"$dtype":', "$dtype": 1, "member": enum.IntEnum("Level", "LOW").LOW}
    assert features_of(tc.dumps(plain, plain)) == []
    files = [tc.dumps(range(1)), tc.dumps({}, {"at": dt.date.max})]
    monkeypatch.setattr(manifest, "KNOWN_FEATURES", {"delta", "quantized"})
    for data in files:
        with pytest.raises(tc.UnsupportedError, match="lacks: .'typed_values'"):
            tc.loads(data)


def test_an_enum_takes_its_class_from_a_live_object():
    members = [Phase.COLD, Phase.CODE, Switch.A | Switch.B, Switch(0)]
    state = {"members": members, "by": {Phase.WARM: np.ones(1)}, "progress": Progress(Phase.COLD, deque([1, 2], 5))}
    data = tc.dumps(state)
    stand_ins = tc.loads(data)
    assert (stand_ins["members"], stand_ins["members"][0].value) == (members, (2, "two"))
    assert (stand_ins["members"][0] != Phase.WARM, isinstance(stand_ins["members"][0], enum.Enum)) == (True, False)
    assert tc.diff(data, tc.dumps(stand_ins)).equal
    for load in (lambda like: tc.loads(data, like=like), lambda like: fill(like, data)):
        template = {"members": [], "by": {}, "progress": Progress(Phase.WARM, deque(maxlen=5))}
        template["members"] = [Phase.WARM, Phase.WARM, Switch.A, Switch.A]
        found = load(template)
        assert all(ours is theirs for ours, theirs in zip(found["members"], members, strict=True))
        assert (next(iter(found["by"])) is Phase.WARM, found["progress"].phase is Phase.COLD) == (True, True)
        assert repr(found["progress"].losses) == "deque([1, 2], maxlen=5)"
    renumbered = enum.Enum("Phase", "NEW WARM")
    assert tc.loads(tc.dumps(Phase.WARM), like=renumbered.NEW) is renumbered.WARM
    with pytest.raises(tc.UsageError, match="no member 'COLD'"):
        tc.loads(tc.dumps(Phase.COLD), like=renumbered.NEW)


def test_a_deque_is_filled_in_place_however_full_it_is():
    data = tc.dumps({"window": deque([np.ones(2), np.zeros(2)], 4)})
    for count in (0, 1, 2, 3):
        window = deque([np.full(2, 7.0) for _ in range(count)], 4)
        assert_same(list(tc.loads(data, like={"window": window})["window"]), [np.ones(2), np.zeros(2)])
        assert fill({"window": window}, data)["window"] is window
        assert_same(list(window), [np.ones(2), np.zeros(2)])


class Stateful(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(1, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_returns_to_a_module():
    for load in (tc.load_into, lambda model, data: tc.restore({"m": tc.loads(data)}, m=model, global_rng=False)):
        load(model := Stateful(io.BytesIO()), tc.dumps(Stateful(io.BytesIO(b"scales")).state_dict()))
        assert model.extra.getvalue() == b"scales"
        load(model := Stateful({"phase": Phase.WARM}), tc.dumps(Stateful({"phase": Phase.COLD}).state_dict()))
        assert model.extra["phase"] is Phase.COLD


def test_restore_takes_classes_from_the_objects():
    class Schedule(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    saved = tc.capture(schedule=Schedule(phase=Phase.COLD), pair=TwoTensor(torch.ones(1), torch.ones(1) * 2))
    schedule, pair = Schedule(phase=Phase.WARM), TwoTensor(torch.zeros(1), torch.zeros(1))
    tc.restore(tc.loads(tc.dumps(saved)), schedule=schedule, pair=pair)
    assert (schedule["phase"] is Phase.COLD, pair.a.item(), pair.b.item()) == (True, 1, 2)


def test_a_history_holds_no_tag_that_an_older_release_would_take_for_damage(tmp_path):
    with tc.CheckpointManager(tmp_path) as manager:
        manager.save(1, {}, metadata={"day": dt.date.max})
    assert b'{"$date"' not in (tmp_path / "step.history.jsonl").read_bytes()
    (tmp_path / "step-00000001.tsckpt").unlink()
    with tc.CheckpointManager(tmp_path) as manager:
        assert [record.metadata for record in manager.history] == [{"day": dt.date.max}]


def test_what_would_not_return_is_refused():
    closed = io.BytesIO()
    closed.close()
    for value in (closed, {io.BytesIO(): 1}, {np.float32: 1}, np.dtype(">f4"), np.dtype("U3"), float, Phase):
        with pytest.raises(tc.UnsupportedError, match=r"Cannot store state\['x'\]"):
            tc.dumps({"x": value})


def test_a_zone_that_is_unknown_here_keeps_the_instant(tmp_path):
    moment = dt.datetime(2026, 7, 1, tzinfo=PARIS)
    tc.save(moment, path := tmp_path / "a.zarr")
    for zone in ("../../x", "Asia/Tokyo"):
        with editing_manifest(path) as document:
            document["tree"]["$datetime"][2] = zone
        assert tc.load(path).isoformat() == moment.isoformat()


def test_torch_is_imported_only_by_a_load_and_is_not_needed(tmp_path):
    state = {"type": torch.bfloat16, "on": torch.device("cpu"), "w": np.ones(2)}
    tc.save(state, tmp_path / "a", {"type": torch.int8})
    script = """
        import contextlib, sys, warnings
        import tensorstore_ckpt as tc
        from tensorstore_ckpt.cli.main import main
        a, folder = sys.argv[1] + "/a", sys.argv[1]
        warnings.simplefilter("ignore")
        for command in (["ls", a], ["info", a, "--json"], ["verify", a], ["convert", a, folder + "/b.safetensors"]):
            with contextlib.suppress(SystemExit):
                main(command)
        assert not tc.verify(a).problems and "torch" not in sys.modules
        sys.modules["torch"] = None
        tc.save(tc.load(a), folder + "/c")
    """
    printed = run_python(script, tmp_path)
    assert ('"torch.int8"' in printed, "float64" in printed) == (True, True)
    for name in ("b.safetensors", "c"):
        assert_same(tc.load(tmp_path / name), state)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".json", ".msgpack"])
def test_an_export_keeps_them(tmp_path, suffix):
    state = VALUES | {"phase": Phase.WARM, "w": torch.eye(2).to_sparse_csr()}
    with warnings.catch_warnings(action="ignore"):
        tc.convert(tc.dumps(state), tmp_path / f"a{suffix}")
    assert repr(tc.load(tmp_path / f"a{suffix}")) == repr(state)
    if suffix == ".json":  # Release 1.0 then asks for an upgrade.
        assert json.loads((tmp_path / "a.json").read_text())["tensorstore_ckpt"] == 2


def test_a_torch_file_keeps_its_own_values_and_the_export_names_the_others(tmp_path):
    kept = {"type": torch.bfloat16, "on": torch.device("cpu"), "w": torch.eye(2).to_sparse_csr()}
    others = {"phase": Phase.WARM, "day": dt.date(2026, 1, 2), "window": deque([1]), "by": {Phase.COLD: range(2)}}
    with pytest.warns(tc.CheckpointWarning) as caught:
        tc.convert(tc.dumps(kept | others), tmp_path / "a.pt")
    said = " ".join(str(warning.message) for warning in caught)
    assert [name for name in kept | others if f"['{name}']" in said] == list(others)
    expected = kept | {"phase": "WARM", "day": "2026-01-02", "window": [1], "by": {"COLD": "range(0, 2)"}}
    assert repr(tc.load(tmp_path / "a.pt")) == repr(expected)


def test_a_template_neither_changes_a_member_nor_refuses_none():
    @dataclasses.dataclass
    class Size:
        width: int

    class Preset(Size, enum.Enum):
        SMALL = 1
        LARGE = 2

    data = tc.dumps({"preset": Preset.SMALL, "phase": None})
    for load in (lambda like: tc.loads(data, like=like), lambda like: fill(like, data)):
        found = load({"preset": Preset.LARGE, "phase": Phase.WARM})
        assert (found["preset"] is Preset.SMALL, found["phase"], Preset.LARGE.width) == (True, None, 2)


def test_flags_with_no_name_stay_apart():
    bits = enum.Flag("Bits", "A", boundary=enum.KEEP)
    counts = {bits(0): 1, bits(2): 2}
    assert tc.loads(tc.dumps(counts)) == counts
