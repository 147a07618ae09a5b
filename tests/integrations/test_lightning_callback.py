"""The callback under a real Trainer: exact resuming, background saves, and the two ways to load by path."""

import enum
import errno
import os
import pickle
import subprocess
import sys
import threading
from datetime import timedelta

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

import tensorstore_ckpt as tc
from support import ROOT, assert_same
from support.lightning_jobs import QUIET, Module, Stream, fit
from tensorstore_ckpt.integrations.lightning import (
    TensorstoreCallback,
    TensorstoreCheckpointIO,
    TensorstoreCLI,
    load_from_checkpoint,
)

# Lightning warns of much that is beside the point.
pytestmark = pytest.mark.filterwarnings("ignore", "error::tensorstore_ckpt.CheckpointWarning")
STEPS, WIDE = {"every_n_train_steps": 1}, pytest.mark.campaign
BY_STEPS = {"max_epochs": -1, "max_steps": 12}


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Lightning keeps its seed in the environment."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {"validates": True}),
        ({}, BY_STEPS),
        ({}, {"validates": True, "val_check_interval": 2}),
        (STEPS, {"loading": {"own_generator": True}}),
        (STEPS, {"loading": {"stream": True}}),
        pytest.param({}, {}, marks=WIDE),
        pytest.param({}, {"loading": {"stream": True}}, marks=WIDE),
        pytest.param({}, BY_STEPS | {"validates": True}, marks=WIDE),
        pytest.param({}, {"validates": True, "val_check_interval": 3}, marks=WIDE),
        pytest.param({}, {"reload_dataloaders_every_n_epochs": 1}, marks=WIDE),
        ({}, {"reload_dataloaders_every_n_epochs": 2}),
        pytest.param(STEPS, {"reload_dataloaders_every_n_epochs": 2}, marks=WIDE),
        pytest.param(STEPS, {}, marks=WIDE),
        pytest.param(STEPS, BY_STEPS, marks=WIDE),
        pytest.param(STEPS, {"validates": True, "val_check_interval": 2}, marks=WIDE),
        pytest.param(STEPS, {"accumulate_grad_batches": 2}, marks=WIDE),
        pytest.param(STEPS, {"limit_train_batches": 3}, marks=WIDE),
        pytest.param(STEPS, {"loading": {"num_workers": 1}}, marks=WIDE),
        pytest.param(STEPS, {"loading": {"num_workers": 1, "persistent_workers": True}}, marks=WIDE),
    ],
    ids=str,
)
def test_a_run_goes_on_from_each_checkpoint_as_lightnings_own_does(tmp_path, saving, options):
    expected = fit(tmp_path / "stock", saving=saving, **options)
    saving = saving | {"save_top_k": -1, "filename": "{step:02d}"}
    assert tc.diff(fit(tmp_path / "ours", [TensorstoreCallback()], saving=saving, **options), expected).equal
    paths = sorted((tmp_path / "ours").iterdir())
    assert len(paths) >= 3
    for path in paths[:-1]:
        resumed = fit(tmp_path, [TensorstoreCallback()], path, saving={"save_top_k": 0}, **options)
        assert tc.diff(resumed, expected).equal, path.name
    without = fit(tmp_path, [], paths[0], saving={"save_top_k": 0}, plugins=[TensorstoreCheckpointIO()], **options)
    assert not tc.diff(without, expected).equal


def test_a_run_that_went_on_from_an_epochs_last_batch_can_go_on_again(tmp_path):
    def run(name, start=None):
        callbacks = [TensorstoreCallback(), LambdaCallback(on_train_epoch_start=lambda trainer, module: torch.rand(1))]
        return fit(tmp_path / name, callbacks, start, saving=STEPS | {"save_top_k": -1, "filename": "{step}"})

    expected = run("first")
    assert tc.diff(run("second", tmp_path / "first/step=4.ckpt"), expected).equal
    assert tc.diff(run("third", tmp_path / "second/step=6.ckpt"), expected).equal


def test_a_save_just_after_resuming_keeps_the_random_state_and_the_place_in_the_data(tmp_path):
    expected = fit(tmp_path, [TensorstoreCallback()], saving=STEPS | {"save_top_k": -1, "filename": "{step}"})
    save = LambdaCallback(on_train_start=lambda trainer, module: trainer.save_checkpoint(tmp_path / "again.ckpt"))
    fit(tmp_path, [TensorstoreCallback(), save], tmp_path / "step=6.ckpt", saving={"save_top_k": 0})
    resumed = fit(tmp_path, [TensorstoreCallback()], tmp_path / "again.ckpt", saving={"save_top_k": 0})
    assert tc.diff(resumed, expected).equal


@pytest.mark.parametrize("options", [{}, pytest.param(BY_STEPS | {"validates": True}, marks=WIDE)], ids=str)
def test_a_run_that_goes_on_from_an_epochs_start_trains_that_epoch(tmp_path, options):
    def save(trainer, module):
        trainer.save_checkpoint(tmp_path / f"start-{trainer.current_epoch}.ckpt")

    expected = fit(tmp_path, [TensorstoreCallback(), LambdaCallback(on_train_epoch_start=save)], **options)
    resumed = fit(tmp_path, [TensorstoreCallback()], tmp_path / "start-1.ckpt", saving={"save_top_k": 0}, **options)
    assert tc.diff(resumed, expected).equal


@pytest.mark.parametrize("name", ["step=4.ckpt", "after.ckpt"])
def test_with_max_steps_an_epoch_that_has_ended_does_not_end_again(tmp_path, name):
    def halve(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def run(folder, start=None, **options):
        save = LambdaCallback(on_train_end=lambda trainer, module: trainer.save_checkpoint(folder / "after.ckpt"))
        callbacks = [TensorstoreCallback(), LambdaCallback(on_train_epoch_end=halve), save]
        return fit(folder, callbacks, start, saving={"filename": "{step}"}, **BY_STEPS | options)

    run(tmp_path, max_steps=4)
    assert tc.diff(run(tmp_path / "resumed", tmp_path / name), run(tmp_path / "whole")).equal
    assert tc.load(tmp_path / "resumed/after.ckpt")["epoch"] == 3


@pytest.mark.parametrize(
    "options", [BY_STEPS, pytest.param({"max_epochs": 3, "reload_dataloaders_every_n_epochs": 2}, marks=WIDE)], ids=str
)
def test_persistent_workers_for_validation_draw_no_second_seed(tmp_path, options):
    class Validating(Module):
        def val_dataloader(self):
            return DataLoader(torch.ones(4, 4), 4, num_workers=1, persistent_workers=True)

    def run(start=None):
        lightning.seed_everything(0, verbose=False)
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=0 if start else -1)
        trainer = lightning.Trainer(callbacks=[TensorstoreCallback(), saver], **QUIET | options)
        trainer.fit(module := Validating(), DataLoader(torch.randn(15, 4), 4), ckpt_path=start)
        return {"model": module.state_dict(), "random": torch.get_rng_state()}

    expected = run()
    assert tc.diff(run(tmp_path / f"step={4 if options is BY_STEPS else 8}.ckpt"), expected).equal


def test_a_batch_that_an_exception_cut_short_is_trained_and_later_checkpoints_are_exact(tmp_path):
    def fail(trainer, module, loss):
        if trainer.global_step == 3:  # The epoch's last.
            raise MemoryError

    saver = OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(MemoryError):
        fit(tmp_path, [TensorstoreCallback(), LambdaCallback(on_before_backward=fail), saver])
    saving = {"every_n_train_steps": 6, "save_top_k": -1, "filename": "{step}"}
    expected = fit(tmp_path, [TensorstoreCallback()], tmp_path / "failed.ckpt", saving=saving)
    assert expected["optimizer"]["state"][0]["step"] == 12
    resumed = fit(tmp_path, [TensorstoreCallback()], tmp_path / "step=6.ckpt", saving={"save_top_k": 0})
    assert tc.diff(resumed, expected).equal


def test_no_batch_is_trained_twice_after_the_module_has_ended_an_epoch_early(tmp_path, monkeypatch):
    def end_early(module, batch, index):
        return -1 if (module.current_epoch, index) == (0, 2) else None

    monkeypatch.setattr(Module, "on_train_batch_start", end_early)
    saving = {"every_n_train_steps": 7, "save_top_k": -1, "filename": "{step}"}
    expected = fit(tmp_path, [TensorstoreCallback()], saving=saving)
    resumed = fit(tmp_path, [TensorstoreCallback()], tmp_path / "step=7.ckpt", saving={"save_top_k": 0})
    assert resumed["optimizer"]["state"][0]["step"] == 10
    assert tc.diff(resumed, expected).equal


def test_no_batch_is_trained_twice_after_the_loader_has_given_none(tmp_path, monkeypatch):
    monkeypatch.setattr(Stream, "__iter__", lambda _: iter(torch.arange(64.0).view(16, 4)))
    monkeypatch.setattr(
        "support.lightning_jobs.DataLoader",
        lambda data, size: DataLoader(data, size, collate_fn=lambda rows: torch.stack(rows) if rows[0][0] else None),
    )
    options = {"loading": {"stream": True}, "max_epochs": 1}
    expected = fit(tmp_path, [TensorstoreCallback()], saving={"every_n_train_steps": 2, "filename": "at"}, **options)
    resumed = fit(tmp_path, [TensorstoreCallback()], tmp_path / "at.ckpt", saving={"save_top_k": 0}, **options)
    assert resumed["optimizer"]["state"][0]["step"] == 3
    assert tc.diff(resumed, expected).equal


@WIDE
def test_a_run_can_go_on_from_an_epochs_start_twice_and_then_from_a_step(tmp_path):
    def run(name, start=None):
        def save(trainer, module):
            trainer.save_checkpoint(tmp_path / name / f"start-{trainer.current_epoch}.ckpt")

        callbacks = [TensorstoreCallback(), LambdaCallback(on_train_epoch_start=save)]
        return fit(tmp_path / name, callbacks, start, saving=STEPS | {"save_top_k": -1, "filename": "{step}"})

    expected = run("0")
    for number, name in enumerate(["start-0.ckpt", "start-1.ckpt", "step=8.ckpt"]):
        assert tc.diff(run(str(number + 1), tmp_path / str(number) / name), expected).equal, name


def test_data_that_has_shrunk_ends_the_epoch_and_not_the_fit(tmp_path):
    fit(tmp_path, [TensorstoreCallback()], saving=STEPS, loading={"stream": True}, max_steps=7)
    trainer = lightning.Trainer(callbacks=[TensorstoreCallback(), ModelCheckpoint(tmp_path)], max_epochs=3, **QUIET)
    trainer.fit(Module(), DataLoader(Stream(), 8), ckpt_path=tmp_path / "epoch=1-step=7.ckpt")
    assert trainer.global_step == 9


def run_script(script, folder):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=variables, check=True, timeout=300)


def test_the_generator_of_a_sampler_that_lightning_wraps_goes_on(tmp_path):
    script = """if True:
        import tensorstore_ckpt as tc
        from support.lightning_jobs import QUIET, DataLoader, ModelCheckpoint, Module, lightning, torch
        from tensorstore_ckpt.integrations.lightning import TensorstoreCallback

        def fit(folder, start=None):
            lightning.seed_everything(0, verbose=False)
            sampler = torch.utils.data.WeightedRandomSampler([1] * 16, 8, generator=torch.Generator().manual_seed(1))
            callbacks = [TensorstoreCallback(), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]
            trainer = lightning.Trainer(callbacks=callbacks, strategy="ddp_fork", devices=2, max_epochs=2, **QUIET)
            trainer.fit(module := Module(), DataLoader(torch.randn(16, 4), 2, sampler=sampler), ckpt_path=start)
            return module.state_dict()

        assert tc.diff(fit("whole"), fit("resumed", "whole/epoch=0.ckpt")).equal
    """
    run_script(script, tmp_path)


def test_the_weights_return_from_processes_that_lightning_started(tmp_path):
    script = """if True:
        import tensorstore_ckpt as tc
        from support.lightning_jobs import QUIET, DataLoader, Module, lightning, torch
        from tensorstore_ckpt.integrations.lightning import TensorstoreCallback

        options = {"strategy": "ddp_fork", "devices": 2, "max_epochs": 1}
        trainer = lightning.Trainer(callbacks=[TensorstoreCallback(background=True)], **options | QUIET)
        trainer.fit(module := Module(), DataLoader(torch.ones(8, 4), 2))
        saved = tc.load(trainer.checkpoint_callback.best_model_path)
        assert len(saved["tensorstore_ckpt.random"]) == 2 and tc.diff(saved["state_dict"], module.state_dict()).equal
    """
    run_script(script, tmp_path)


def test_it_goes_on_from_a_stock_checkpoint_and_from_one_of_other_ranks(tmp_path):
    fit(tmp_path, max_epochs=1)
    fit(tmp_path, [TensorstoreCallback()], tmp_path / "epoch=0-step=4.ckpt", max_epochs=2)
    state = tc.load(path := tmp_path / "epoch=1-step=8.ckpt")
    state["tensorstore_ckpt.random"] *= 2
    tc.save(state, path, container="file")
    with pytest.warns(tc.CheckpointWarning, match="of 2 processes, but there are 1"):
        assert fit(tmp_path, [TensorstoreCallback()], path)["optimizer"]["state"][0]["step"] == 12


class Gate:
    """Holds back every write of the plugin until it is opened, and fails those of some names."""

    def __init__(self, monkeypatch, failing=()):
        self.opened, write = threading.Event(), TensorstoreCheckpointIO._write

        def held(plugin, state, path):
            assert self.opened.wait(30)
            if os.path.basename(path) in failing:
                raise OSError(errno.ENOSPC, "full")
            return write(plugin, state, path)

        monkeypatch.setattr(TensorstoreCheckpointIO, "_write", held)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_training_goes_on_during_a_background_save_and_the_files_are_the_same(tmp_path, monkeypatch, save_last):
    saving, seen = {"save_last": save_last}, []
    fit(tmp_path / "plain", [TensorstoreCallback()], saving=saving)
    gate = Gate(monkeypatch)

    def look(trainer, module, outputs, batch, index):
        if trainer.global_step == 7:  # Three steps after the first saves.
            seen.append(list(tmp_path.glob("background/*")))
            gate.opened.set()

    callbacks = [TensorstoreCallback(background=True), LambdaCallback(on_train_batch_end=look)]
    fit(tmp_path / "background", callbacks, saving=saving)
    assert seen == [[]]
    assert sorted(os.listdir(tmp_path / "background")) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert (tmp_path / "background/last.ckpt").is_symlink() == (save_last == "link")
    assert not tc.diff(tmp_path / "plain/last.ckpt", tmp_path / "background/last.ckpt").changed
    pickle.dumps(callbacks[0]._plugin)  # As ddp_spawn would, for a later test().


def test_a_background_save_has_the_values_of_its_step_and_its_name_is_taken(tmp_path, monkeypatch):
    saving = {"filename": "same", "monitor": "step", "save_top_k": 3}
    fit(tmp_path / "plain", [TensorstoreCallback()], saving=saving)
    gate = Gate(monkeypatch)
    opener = threading.Timer(0.2, gate.opened.set)
    start = LambdaCallback(on_train_epoch_end=lambda trainer, module: trainer.current_epoch == 1 and opener.start())
    fit(tmp_path / "background", [TensorstoreCallback(background=True), start], saving=saving)
    for name in ("same.ckpt", "same-v1.ckpt", "same-v2.ckpt"):
        assert not tc.diff(tmp_path / "plain" / name, tmp_path / "background" / name).changed


def test_the_name_of_a_link_that_is_still_to_come_is_taken(tmp_path, monkeypatch):
    opener = threading.Timer(0.2, Gate(monkeypatch).opened.set)
    start = LambdaCallback(on_train_start=lambda trainer, module: opener.start())
    linking = ModelCheckpoint(tmp_path, "linked", every_n_train_steps=3, save_last="link")
    fit(tmp_path, [TensorstoreCallback(background=True), start, linking], saving={"save_last": True}, max_epochs=1)
    assert [tc.load(tmp_path / name)["global_step"] for name in ("last.ckpt", "last-v1.ckpt")] == [3, 4]


def test_where_there_are_no_links_the_last_checkpoint_is_a_copy(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    fit(tmp_path, [TensorstoreCallback(background=True)], saving={"save_last": "link"}, max_epochs=2)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert (tmp_path / "last.ckpt").read_bytes() == (tmp_path / "epoch=1-step=8.ckpt").read_bytes()


@pytest.mark.parametrize("epochs", [2, 4])
def test_a_failed_background_save_fails_the_fit_and_costs_no_older_checkpoint(tmp_path, monkeypatch, epochs):
    Gate(monkeypatch, ["epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt", "epoch=3-step=16.ckpt"]).opened.set()
    with pytest.raises(OSError, match="full"):
        fit(tmp_path, [TensorstoreCallback(background=True)], saving={"save_last": "link"}, max_epochs=epochs)
    assert sorted(os.listdir(tmp_path)) == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert tc.load(tmp_path / "last.ckpt")["global_step"] == 4


def test_saves_that_nothing_would_wait_for_are_done_when_they_return(tmp_path):
    def fail(trainer, module):
        trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        assert tc.verify(tmp_path / "hpc_ckpt_1.ckpt").ok
        trainer.save_checkpoint(tmp_path / "before.ckpt")
        raise KeyError

    callbacks = [TensorstoreCallback(background=True), LambdaCallback(on_train_epoch_end=fail)]
    trainer = lightning.Trainer(callbacks=[*callbacks, ModelCheckpoint(tmp_path)], **QUIET)
    with pytest.raises(KeyError):
        trainer.fit(Module(), DataLoader(torch.ones(2, 4), 2))
    assert tc.verify(tmp_path / "before.ckpt").ok
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert tc.verify(tmp_path / "after.ckpt").ok


def test_refusals_come_before_the_first_step(tmp_path):
    class OwnFiles(SingleDeviceStrategy):
        def load_checkpoint(self, path, weights_only=None):
            return torch.load(path)

    with pytest.raises(tc.UnsupportedError, match="OwnFiles reads its checkpoints itself"):
        fit(tmp_path, [TensorstoreCallback()], strategy=OwnFiles())
    with pytest.raises(tc.UsageError, match="would replace the plugin"):
        fit(tmp_path, [TensorstoreCallback()], plugins=[TensorstoreCheckpointIO()])
    with pytest.raises(tc.UsageError, match="base in memory"):
        TensorstoreCallback(background=True, base={"weight": torch.ones(3)})
    with pytest.raises(tc.UsageError, match="no checkpoint of Lightning"):
        load_from_checkpoint(Module, tc.dumps({"weight": torch.ones(3)}))
    assert not os.listdir(tmp_path)


class Size(enum.Enum):
    SMALL, LARGE = 2, 3


class Sized(lightning.LightningModule):
    def __init__(self, size: Size | None = None, dtype: torch.dtype = torch.float32, wait: timedelta | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, size.value if size else 1, dtype=dtype)

    def training_step(self, batch):
        return self.layer(batch.to(self.layer.weight.dtype)).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.ones(4, 4), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_load_from_checkpoint_gives_the_module_with_its_hyperparameters(tmp_path):
    module = Sized(Size.LARGE, torch.bfloat16, timedelta(seconds=3))
    trainer = lightning.Trainer(callbacks=[TensorstoreCallback(), ModelCheckpoint(tmp_path)], max_epochs=1, **QUIET)
    trainer.fit(module)
    loaded = load_from_checkpoint(Sized, path := trainer.checkpoint_callback.best_model_path)
    assert_same(loaded.state_dict(), module.state_dict())
    assert loaded.hparams == module.hparams
    assert loaded.hparams.size is Size.LARGE
    assert load_from_checkpoint(Sized, path, map_location="cpu", wait=None).hparams.wait is None
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_from_checkpoint(Sized, path, size=Size.SMALL)


def test_an_enum_in_the_modules_own_state_returns_as_itself(tmp_path):
    class Growing(Sized):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["reached"] = Size.LARGE

        def on_load_checkpoint(self, checkpoint):
            self.reached = checkpoint["reached"]

    def run(start=None):
        trainer = lightning.Trainer(callbacks=[TensorstoreCallback(), ModelCheckpoint(tmp_path)], max_epochs=1, **QUIET)
        trainer.fit(module := Growing(), ckpt_path=start)
        return module

    run()
    assert run(path := tmp_path / "epoch=0-step=2.ckpt").reached is Size.LARGE
    assert load_from_checkpoint(Growing, path).reached is Size.LARGE


def test_a_hyperparameter_that_was_left_out_does_not_get_its_default_in_silence(tmp_path):
    trainer = lightning.Trainer(callbacks=[TensorstoreCallback(), ModelCheckpoint(tmp_path)], max_epochs=1, **QUIET)
    with pytest.warns(tc.CheckpointWarning, match="It is left out"):
        trainer.fit(Sized(wait=torch.nn.Tanh))
    with pytest.warns(tc.CheckpointWarning, match=r"\['wait'\] could not be saved"):
        load_from_checkpoint(Sized, path := trainer.checkpoint_callback.best_model_path)
    assert load_from_checkpoint(Sized, path, wait=torch.nn.Tanh).hparams.wait is torch.nn.Tanh


@pytest.mark.parametrize("by_class", [False, True])
def test_the_command_line_resumes_with_the_saved_hyperparameters(tmp_path, monkeypatch, by_class):
    def run(*arguments):
        defaults = QUIET | {"default_root_dir": str(tmp_path)}
        arguments = ["fit", *([f"--model={__name__}.Sized"] if by_class else []), *arguments]
        options = {"trainer_defaults": defaults, "save_config_callback": None, "subclass_mode_model": by_class}
        return TensorstoreCLI(Sized, args=arguments, seed_everything_default=0, **options)

    monkeypatch.setattr(sys, "argv", ["train.py"])
    first = run("--model.size=LARGE", "--model.dtype=torch.bfloat16", "--trainer.max_epochs=1")
    path = first.trainer.checkpoint_callback.best_model_path
    assert "tensorstore_ckpt.random" in tc.load(path)
    assert_same(load_from_checkpoint(Sized, path).state_dict(), first.model.state_dict())
    ours = f"--trainer.callbacks={TensorstoreCallback.__module__}.TensorstoreCallback"
    second = run(f"--ckpt_path={path}", "--trainer.max_epochs=2", ours, "--trainer.callbacks.background=true")
    assert (second.model.layer.weight.shape, second.model.layer.weight.dtype) == ((3, 4), torch.bfloat16)
    assert tc.load(second.trainer.checkpoint_callback.best_model_path)["global_step"] == 4
