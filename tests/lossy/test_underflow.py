"""A cast that turns values into zero counts them, and warns unless they are few."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorstore_ckpt as tc
from support import hub_weights, weights
from tools import simulated_ranks

HALF = [tc.Rule("*", dtype="float16")]
# Of four nonzero values, two are below half of float16's smallest.
STATE = {"v": np.array([0, 1, 1e-7, 1e-9, -1e-12, -0.0], "f4")}


def by_writer(path):
    with tc.Writer(path, rules=HALF) as writer:
        writer.add("v", STATE["v"])


def by_manager(path, background):
    with tc.CheckpointManager(path, rules=HALF, background=background) as run:
        run.save(1, STATE)


WAYS = {
    "save": lambda path: tc.save(STATE, path, rules=HALF),
    "save_async": lambda path: tc.save_async(STATE, path, rules=HALF).result(),
    "Writer": by_writer,
    "manager": lambda path: by_manager(path, False),
    "background": lambda path: by_manager(path, True),
    "sharded": lambda path: simulated_ranks.save([STATE, STATE], path, rules=HALF),
    "load": lambda path: tc.load(tc.dumps(STATE), rules=HALF),
    "convert": lambda path: tc.convert(tc.dumps(STATE), path, rules=HALF),
    "export": lambda path: tc.convert(tc.dumps(STATE), path.with_suffix(".safetensors"), rules=HALF),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_apply_a_rule_warns(tmp_path, way):
    with pytest.warns(tc.CheckpointWarning, match=r"2 values in \['v'\] underflowed.*50%.*bfloat16"):
        report = WAYS[way](tmp_path / "a")
    if isinstance(report, tc.SaveReport):
        assert (report.losses["v"].underflowed, report.losses["v"].underflowed_fraction) == (2, 0.5)


@pytest.mark.filterwarnings("ignore:bits= quantizes")
@pytest.mark.parametrize("options", [{}, {"bits": 8}], ids=str)
def test_the_second_moments_of_adam(tmp_path, options):
    torch.manual_seed(0)
    model = torch.nn.Linear(600, 500, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 600)).square().mean().backward()
    optimizer.step()
    state = optimizer.state[model.weight]
    tc.save(state, tmp_path / "a", rules=[tc.Rule("*exp_avg*", dtype="bfloat16", **options)])
    with pytest.warns(tc.CheckpointWarning, match=r"\['exp_avg_sq'\] underflowed"):
        report = tc.save(state, tmp_path / "b", rules=[tc.Rule("*exp_avg*", dtype="float16", **options)])
    kept, left = (int(tc.load(tmp_path / name)["exp_avg_sq"].count_nonzero()) for name in "ab")
    assert report.losses["exp_avg_sq"].underflowed == kept - left > 200_000


def test_the_few_in_real_weights_are_counted_and_give_no_warning(tmp_path):
    state = safetensors.numpy.load_file(hub_weights("sentence-transformers/all-MiniLM-L6-v2"))
    losses = tc.save(state, tmp_path / "a", rules=HALF, codec="none").losses
    expected = {name: np.count_nonzero(state[name]) - np.count_nonzero(state[name].astype("f2")) for name in losses}
    assert {name: loss.underflowed for name, loss in losses.items()} == expected
    assert sum(expected.values()) > 0


@pytest.mark.parametrize("options", [{"prune": 0.5}, {"prune_below": 0.01, "dtype": "fp8"}, {"bits": 2}], ids=str)
def test_zeros_made_on_purpose_do_not_count(tmp_path, options):
    report = tc.save({"w": weights(999)}, tmp_path / "a", rules=[tc.Rule("*", **options)])
    assert (report.losses["w"].underflowed, tc.open(tmp_path / "a")["w"].sparsity() > 0.1) == (0, True)


def test_a_load_into_a_narrower_model_warns():
    data = tc.dumps({"weight": STATE["v"][None]})
    tc.load_into(torch.nn.Linear(6, 1, bias=False, dtype=torch.bfloat16), data)
    with pytest.warns(tc.CheckpointWarning, match="50% of the nonzero values of 'weight' underflow"):
        tc.load_into(torch.nn.Linear(6, 1, bias=False, dtype=torch.float16), data)
