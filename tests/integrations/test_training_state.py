"""`capture`, `restore` and `StepHook`."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import tensorstore_ckpt as tc
from support import assert_same

SCHEDULERS = {
    "steps": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 3),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [4]
    ),
}


def parts(seed=0, scheduler="steps"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[scheduler](optimizer), "scaler": scaler}


def train(steps, model, optimizer, scheduler, scaler):
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(5, 4)).square().mean()).backward()
        scaler.step(optimizer)
        scheduler.step()
        scaler.update()


def through_a_file(state):
    return tc.loads(tc.dumps(state))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_training_goes_on_exactly(scheduler):
    first = parts(0, scheduler)
    train(3, **first)
    state = through_a_file(tc.capture(**first, step=3))
    train(4, **first)
    second = parts(1, scheduler)
    tc.restore(state, **second)
    train(4, **second)
    assert state["step"] == 3
    assert tc.diff(tc.dumps(tc.capture(**first)), tc.dumps(tc.capture(**second))).equal


def test_every_kind_of_random_generator():
    own = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3), {"torch": torch.Generator()}]

    def draw():
        numbers = [source.gauss(0, 1) for source in (random, own[0])]
        numbers += [source.normal() for source in (np.random, own[1], own[2])]
        return numbers + [torch.randn(1, generator=source).item() for source in (None, own[3]["torch"])]

    draw()  # Some now hold the second of a pair.
    state = through_a_file(tc.capture(own=own))
    expected = draw()
    tc.restore(state, own=own)
    assert draw() == expected
    tc.restore(state, own=own, global_rng=False)
    assert [new == old for new, old in zip(draw(), expected, strict=True)] == [0, 1, 0, 1, 1, 0, 1]


@pytest.mark.gpu
def test_the_random_state_of_a_gpu():
    torch.rand(1, device="cuda")
    state = tc.loads(tc.dumps(tc.capture()), device="cuda")
    expected = torch.rand(3, device="cuda")
    tc.restore(state)
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_gradients_and_their_norm():
    first, second = (nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)) for _ in range(2))
    for model in (first, second):
        model(torch.tensor([1, 1, 5])).square().sum().backward()
    first[1].bias.grad = None
    assert "gradients" not in tc.capture(model=first)
    state = through_a_file(tc.capture(model=first, gradients=True))
    together = torch.cat([first[0].weight.grad.to_dense(), first[1].weight.grad])
    assert state["gradient_norm"] == pytest.approx(together.norm().item())
    tc.restore(state, model=second)
    assert_same([weight.grad for weight in second.parameters()], [weight.grad for weight in first.parameters()])


def test_the_optimizer_state_can_be_left_out():
    first, second = parts(), parts(1)
    train(3, **first)
    state = through_a_file(tc.capture(**first, optimizer_state=False))
    tc.restore(state, **second)
    assert (len(first["optimizer"].state), len(second["optimizer"].state)) == (4, 0)
    assert second["optimizer"].param_groups[0]["lr"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"optimiser": torch.optim.SGD([torch.ones(1)])}, "not captured.*Did you mean 'optimizer'"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, r"\[1\] parameters, but \[4\]"),
        ({"average": nn.Linear(3, 3)}, r"weight is \(3, 3\) in the model, but \(2, 2\)"),
        ({"average": nn.Linear(2, 2, device="meta")}, "load_into"),
        ({"step": 0}, r"state\['step'\]"),
    ],
)
def test_a_refused_restore_changes_nothing(wrong, message):
    state, model = tc.capture(**parts(), average=nn.Linear(2, 2), step=3), parts(1)["model"]
    with pytest.raises(tc.UsageError, match=message):
        tc.restore(state, model=model, **wrong)
    assert_same(model.state_dict(), parts(1)["model"].state_dict())


def test_the_hook_saves_on_schedule_pauses_and_resumes(tmp_path):
    first, second = parts(), parts(1)
    with (
        tc.CheckpointManager(tmp_path, every=2) as run,
        tc.StepHook(run, after=first["scaler"], **first) as hook,
    ):
        hook.epoch, hook.metrics["loss"] = 1, 0.5
        train(3, **first)
        hook.paused = True
        train(2, **first)
        hook.paused = False
        train(1, **first)
    train(2, **first)
    assert type(first["scaler"]) is torch.amp.GradScaler
    assert run.steps == [2, 6]
    assert run.history[0].metrics == {"lr": pytest.approx(0.01), "loss": 0.5}
    with tc.CheckpointManager(tmp_path, every=100) as run:
        hook = tc.StepHook(run, after=second["scaler"], **second)
        assert (hook.step, hook.epoch) == (6, 1)
        train(2, **second)
        hook.save()
    assert run.latest_step == 8
    assert tc.diff(tc.dumps(tc.capture(**first)), tc.dumps(tc.capture(**second))).equal


def test_the_hook_on_an_optimizer_alone(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    with tc.CheckpointManager(tmp_path, every=2) as run:
        with tc.StepHook(run, model=model, optimizer=optimizer):
            optimizer.step(), optimizer.step()
            assert_same(run.load(2)["model"], model.state_dict())
        optimizer.step(), optimizer.step()
        assert run.steps == [2]


def test_the_hook_refuses_to_guess_where_an_iteration_ends(tmp_path):
    objects = parts()
    with tc.CheckpointManager(tmp_path) as run:
        with pytest.raises(tc.UsageError, match="which call ends an iteration"):
            tc.StepHook(run, **objects)
        with pytest.raises(tc.UsageError, match="after=scaler"):
            tc.StepHook(run, after=objects["optimizer"], **objects)
        with pytest.raises(tc.UsageError, match="cannot restore epoch"):
            tc.StepHook(run, after=objects["scaler"], epoch=3, **objects)


def test_what_stands_beside_an_object_is_not_skipped(tmp_path):
    agent = {"net": nn.Linear(2, 2), "log_alpha": nn.Parameter(torch.zeros(()))}
    state = through_a_file(tc.capture(agent=agent))
    state["agent"]["log_alpha"] += 2
    tc.restore(state, agent=agent)
    assert agent["log_alpha"].item() == 2
    optimizer = torch.optim.SGD(agent["net"].parameters())
    with tc.CheckpointManager(tmp_path) as run, pytest.raises(tc.UsageError, match="cannot restore agent"):
        tc.StepHook(run, optimizer=optimizer, agent={"net": agent["net"], "updates": 0})


def test_a_hook_counts_the_outermost_step_and_tells_of_none(tmp_path):
    class Clamped(torch.optim.SGD):
        def step(self):
            super().step()
            model.weight.data.zero_()

    model = nn.Linear(2, 2)
    torch.optim.SGD(model.parameters())  # From now on its own step runs the hooks too.
    optimizer = Clamped(model.parameters())
    with tc.CheckpointManager(tmp_path) as run:
        with pytest.warns(tc.CheckpointWarning, match="no iteration"), tc.StepHook(run, optimizer=optimizer):
            pass
        with tc.StepHook(run, model=model, optimizer=optimizer):
            optimizer.step()
    assert run.steps == [1]
    assert not run.load()["model"]["weight"].any()
