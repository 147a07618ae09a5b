"""A tiny Lightning job in which every random generator and the order of the data matter."""

import random

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Module(lightning.LightningModule):
    def __init__(self, rate=0.01, prints=False):
        super().__init__()
        self.save_hyperparameters(ignore="prints")
        self.network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.prints = prints

    def on_train_start(self):
        torch.rand(self.global_rank + 1)  # Gives each rank a state of its own.

    def training_step(self, batch):
        if self.prints and self.global_rank == 0:
            print(self.global_step, flush=True)
        batch = batch + 0.1 * (random.random() + np.random.rand())
        return (self.network(batch)[:, 0] - batch[:, 0]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.network(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.linspace(-1, 1, 60).view(15, 4)


def fit(folder, callbacks=(), start=None, *, saving=None, loading=None, validates=False, prints=False, **options):
    """Four batches an epoch on each rank. Returns the weights and the optimizer's state at the end."""
    lightning.seed_everything(0, verbose=False)
    loading, data = dict(loading or {}), torch.randn(15 * options.get("devices", 1), 4)
    if loading.pop("own_generator", False):
        loading["generator"] = torch.Generator().manual_seed(1)
    loader = DataLoader(Stream(), 4) if loading.pop("stream", False) else DataLoader(data, 4, True, **loading)
    callbacks = [*callbacks, ModelCheckpoint(folder, **(saving or {}))]
    trainer = lightning.Trainer(callbacks=callbacks, **QUIET | {"max_epochs": 3} | options)
    trainer.fit(
        module := Module(prints=prints), loader, DataLoader(data[:4], 4) if validates else None, ckpt_path=start
    )
    return {"model": module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
