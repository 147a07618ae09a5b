"""A mistake in the arguments costs a run nothing."""

import os

import pytest
import torch

import tensorstore_ckpt as tc
from support import assert_same, weights

STATE = {"w": weights(900)}


def test_a_bad_option_of_load_is_not_damage(tmp_path):
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, STATE)
        with pytest.raises(tc.NotFoundError, match="typo.toml"):
            run.load(rules=tmp_path / "typo.toml")
        assert run.steps == [1]


def test_a_reopened_run_keeps_its_policy_unless_told_otherwise(tmp_path):
    with tc.CheckpointManager(tmp_path, keep_last=1, keep_every=4, keep_best=tc.Best("loss")) as run:
        for step in range(1, 10):
            run.save(step, STATE, {"loss": step})
    with tc.CheckpointManager(tmp_path) as run:
        run.save(10, STATE, {"loss": 10})
        assert run.steps == [1, 4, 8, 10]
    with tc.CheckpointManager(tmp_path, keep_every=None) as run:
        run.save(11, STATE, {"loss": 11})
        assert run.steps == [1, 11]


def test_a_rules_file_is_read_once(tmp_path):
    (tmp_path / "rules.toml").write_text('[[rule]]\npattern = "*"\ndtype = "fp16"')
    with tc.CheckpointManager(tmp_path / "run", rules=tmp_path / "rules.toml") as run:
        (tmp_path / "rules.toml").unlink()
        run.save(1, STATE)
        assert_same(run.load(), {"w": STATE["w"].astype("f2")})


def test_gc_deletes_nothing_if_the_latest_step_is_cut(tmp_path, tsckpt):
    with tc.CheckpointManager(tmp_path) as run:
        for step in range(1, 4):
            run.save(step, STATE)
    os.truncate(run.path(3), 500)
    assert "Nothing was deleted" in tsckpt("gc", tmp_path, "--keep-last", 1, status=1)
    assert run.steps == [1, 2]


def test_load_into_a_type_that_cannot_hold_the_values():
    model = torch.nn.Linear(2, 1, bias=False).half()
    with pytest.warns(tc.CheckpointWarning, match="'weight' overflow"):
        tc.load_into(model, tc.dumps({"weight": torch.tensor([[1e6, 1]])}))
    model.register_buffer("count", torch.zeros(1, dtype=torch.int8))
    with pytest.raises(tc.UsageError, match="'count' was saved as torch.float32.*Nothing was changed"):
        tc.load_into(model, tc.dumps({"weight": torch.ones(1, 2), "count": torch.tensor([0.7])}))


def test_restore_into_another_optimizer_or_generator():
    model = torch.nn.Linear(3, 2)
    parameters, adam = list(model.parameters()), torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    adam.step()
    data = tc.dumps(tc.capture(optimizer=adam))
    for state, target, message in (
        (tc.loads(data), torch.optim.SGD(parameters), "of another kind"),
        (tc.loads(data), torch.optim.Adam(parameters[::-1]), "has the shape"),
        (tc.loads(data, "numpy"), adam, "no torch tensors"),
        (tc.loads(data), torch.Generator(), "no state of a Generator"),
    ):
        with pytest.raises(tc.UsageError, match=message):
            tc.restore(state, optimizer=target)
