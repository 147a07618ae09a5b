"""`TensorstoreAccelerator` in one process. test_many_processes.py kills it, on one and on two."""

import accelerate
import pytest
import torch

import tensorstore_ckpt as tc
from support import assert_same
from tensorstore_ckpt.integrations.accelerate import TensorstoreAccelerator
from tensorstore_ckpt.integrations.random_state import loader_generators


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    forget_state()
    yield
    forget_state()


def forget_state():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Job:
    def __init__(self, seed=0, kind=TensorstoreAccelerator, **options):
        torch.manual_seed(seed)
        self.accelerator = accelerator = kind(cpu=True, **options)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Dropout(0.3), torch.nn.Linear(7, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        rows, self.generator = torch.arange(60.0).reshape(12, 5), torch.Generator().manual_seed(seed)
        loader = torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True, generator=self.generator)
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        self.model, self.optimizer, self.loader = accelerator.prepare(model, optimizer, loader)
        accelerator.register_for_checkpointing(self.scheduler)

    def train(self, batches=None, save_after=None, folder=None):
        for number, batch in enumerate(batches or self.loader, 1):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(batch).square().mean())
                self.optimizer.step()
                self.optimizer.zero_grad()
            if self.accelerator.sync_gradients:
                self.scheduler.step()
            if number == save_after:
                self.accelerator.save_state(folder)
        return tc.capture(model=self.model, optimizer=self.optimizer, scheduler=self.scheduler)


@pytest.mark.parametrize("background", [False, True])
def test_named_folders(tmp_path, background):
    first = Job(checkpoint_options={"background": background})
    for name in ("a", "b", "b"):
        first.train()
        path = first.accelerator.save_state(tmp_path / name)
    expected = first.train()
    first.accelerator.end_training()
    assert list((tmp_path / "b").glob("*.tsckpt")) == [path]
    for source in (tmp_path / "b", path):
        second = Job(seed=1)
        second.accelerator.load_state(source)
        assert_same(second.train(), expected)
    assert tc.load_into(Job().model, tmp_path / "a", prefix="model").ok


def test_within_an_epoch_with_a_seedable_sampler(tmp_path):
    seedable = {"dataloader_config": accelerate.DataLoaderConfiguration(use_seedable_sampler=True)}
    first = Job(**seedable)
    first.train()
    first.train(save_after=2, folder=tmp_path)
    expected = first.train()
    second = Job(seed=1, **seedable)
    second.accelerator.load_state(tmp_path)
    second.train(second.accelerator.skip_first_batches(second.loader, 2))
    second.loader.set_epoch(2)
    assert_same(second.train(), expected)


def test_a_generator_that_only_the_sampler_has(tmp_path):
    dispatching = {"dataloader_config": accelerate.DataLoaderConfiguration(dispatch_batches=True)}
    first = Job(**dispatching)
    first.train()
    first.accelerator.save_state(tmp_path)
    expected = first.train()
    second = Job(seed=1, **dispatching)
    second.accelerator.load_state(tmp_path)
    assert_same(second.train(), expected)


class Buckets:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(torch.randperm(8, generator=self.generator).view(4, 2).tolist())


def test_a_generator_that_only_the_batch_sampler_has(tmp_path):
    def start(seed):
        loader = torch.utils.data.DataLoader(range(8), batch_sampler=Buckets(seed))
        return (accelerator := TensorstoreAccelerator(cpu=True)), accelerator.prepare(loader)

    accelerator, loader = start(0)
    list(loader)
    accelerator.save_state(tmp_path)
    expected = list(loader)
    accelerator, loader = start(1)
    accelerator.load_state(tmp_path)
    assert_same(list(loader), expected)


def test_the_global_generator_is_no_loaders_own():
    assert not loader_generators(torch.utils.data.DataLoader(range(8), shuffle=True, generator=torch.manual_seed(1)))


def test_a_save_within_an_accumulation_warns(tmp_path):
    with pytest.warns(tc.CheckpointWarning, match="being accumulated"):
        Job(gradient_accumulation_steps=2).train(save_after=3, folder=tmp_path)


def test_a_numbered_run_is_not_written_over(tmp_path):
    def numbered():
        project = accelerate.utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True)
        return Job(project_config=project).accelerator

    first = numbered()
    with pytest.raises(tc.NotFoundError, match="no checkpoint yet"):
        first.load_state()
    first.save_state()
    first.end_training()
    second = numbered()
    with pytest.raises(tc.UsageError, match="load_state"):
        second.save_state()
    second.load_state()
    assert second.save_state() == tmp_path / "checkpoints/step-00000001.tsckpt"
    second.end_training()


def test_hooks_keep_their_models_to_themselves(tmp_path):
    def save(models, weights, folder):
        tc.save(weights.pop(), f"{folder}/own.tsckpt")

    def load(models, folder):
        tc.load_into(models.pop(), f"{folder}/own.tsckpt")

    first, second = Job(), Job(seed=1)
    first.accelerator.register_save_state_pre_hook(save)
    second.accelerator.register_load_state_pre_hook(load)
    path = first.accelerator.save_state(tmp_path)
    assert "model" not in tc.load(path)
    second.accelerator.load_state(tmp_path)
    assert_same(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize("kind", [accelerate.Accelerator, TensorstoreAccelerator])
def test_a_hook_edits_the_weights_in_place(tmp_path, kind):
    def save(models, weights, folder):
        del weights[0]["0.weight"]
        weights[0].update({"0.bias": torch.ones(7), "added": torch.ones(1)})

    first, second = Job(kind=kind), Job(seed=1, kind=kind)
    first.accelerator.register_save_state_pre_hook(save)
    first.accelerator.save_state(tmp_path)
    expected = {**first.model.state_dict(), "0.weight": second.model[0].weight.data.clone(), "0.bias": torch.ones(7)}
    with pytest.raises((tc.UsageError, RuntimeError), match="0.weight"):
        second.accelerator.load_state(tmp_path)
    second.accelerator.load_state(tmp_path, strict=False)
    assert_same(dict(second.model.state_dict()), expected)


@pytest.mark.parametrize("dropped", ["0.weight", "1.weight"])
def test_a_hook_drops_one_of_two_tied_weights(tmp_path, dropped):
    accelerator = TensorstoreAccelerator(cpu=True)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = weight = model[0].weight
    accelerator.prepare(model)
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights[0].pop(dropped))
    accelerator.save_state(tmp_path)
    expected = weight.data.clone()
    weight.data.zero_()
    accelerator.load_state(tmp_path, strict=False)
    assert_same(weight.data, expected)


def test_a_stock_folder_is_read_only_on_request(tmp_path):
    stock, ours = Job(kind=accelerate.Accelerator), Job(seed=1)
    stock.accelerator.save_state(tmp_path)
    with pytest.raises(tc.UnsupportedError, match="stock Accelerator"):
        ours.accelerator.load_state(tmp_path)
    accelerate.Accelerator.load_state(ours.accelerator, tmp_path)
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    ours.train()
    ours.accelerator.save_state(tmp_path)  # Beside the stock files, which are now stale.
    later = Job(seed=2)
    later.accelerator.load_state(tmp_path)
    assert_same(later.model.state_dict(), ours.model.state_dict())


def test_a_registered_object_is_not_passed_over(tmp_path):
    first = Job()
    first.accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    first.accelerator.save_state(tmp_path)
    with pytest.raises(tc.UsageError, match="holds 2 registered objects, but this job has 1"):
        Job().accelerator.load_state(tmp_path)


def test_a_numbered_stock_run_is_not_taken_for_none(tmp_path):
    project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, iteration=9)
    stock = Job(kind=accelerate.Accelerator, project_config=project).accelerator
    stock.save_state()
    stock.save_state()
    ours = Job(project_config=project).accelerator
    with pytest.raises(tc.UnsupportedError, match="checkpoint_10"):
        ours.load_state()
    ours.end_training()


def test_other_ranks_restore_what_stands_beside_a_generator(tmp_path):
    first, second = Job(), Job(seed=1)
    first.train()
    own = tc.capture(parts=[first.generator, first.scheduler])
    with tc.CheckpointManager(tmp_path) as run:
        run.save(1, {"per-rank": {0: own, 1: own}})
        with pytest.warns(tc.CheckpointWarning, match="saved by 2 processes"):
            tc.StepHook(run, parts=[second.generator, second.scheduler]).remove()
    assert second.scheduler.last_epoch == 6
    assert second.generator.initial_seed() == 1


def test_a_hook_refuses_a_prepared_loader_with_no_state(tmp_path):
    job = Job(kind=accelerate.Accelerator)
    with tc.CheckpointManager(tmp_path) as run, pytest.raises(tc.UsageError, match="use_stateful_dataloader"):
        tc.StepHook(run, optimizer=job.optimizer, loader=job.loader)


def test_a_hook_counts_the_steps_of_a_prepared_optimizer(tmp_path):
    job = Job(kind=accelerate.Accelerator, gradient_accumulation_steps=3)
    with tc.CheckpointManager(tmp_path) as run, tc.StepHook(run, model=job.model, optimizer=job.optimizer):
        expected = job.train()
    assert run.steps == [1, 2]
    assert_same(run.load()["optimizer"]["state"], expected["optimizer"]["state"])
