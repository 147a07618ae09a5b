"""`trainer.save_checkpoint` in a Lightning run: its own checkpoints beside ours."""

from __future__ import annotations

import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from tensorstore_ckpt.integrations.lightning import TensorstoreCallback, TensorstoreCheckpointIO

from . import report
from .measure import in_turns, median_ratio, remove, seconds, size_of
from .models import SMOLLM, check_exact, live_model, token_rows

_STEPS = 3
_STOCK, _OURS, _BACKGROUND = "Lightning's own, with no flush", "Ours", "Ours, `background=True`"


class _Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = live_model(SMOLLM).float().train()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-5, fused=True)


class _Turns(lightning.Callback):
    """They are taken inside `fit`, since only there does a save go to the background."""

    def __init__(self, path: Path, rounds: int) -> None:
        self._path, self._rounds = path, rounds
        self.sizes: dict[str, int] = {}

    def on_train_end(self, trainer: Any, module: Any) -> None:
        background = trainer.strategy.checkpoint_io
        plugins = {_STOCK: TorchCheckpointIO(), _OURS: TensorstoreCheckpointIO(), _BACKGROUND: background}
        turns = {name: partial(self._turn, trainer, name, plugin) for name, plugin in plugins.items()}
        self.stalls = in_turns(turns, self._rounds)
        trainer.strategy.checkpoint_io = background

    def _turn(self, trainer: Any, name: str, plugin: Any) -> float:
        trainer.strategy.checkpoint_io = plugin
        stall = seconds(trainer.save_checkpoint, self._path, False)
        if name == _BACKGROUND:
            plugin.wait_for(self._path)
            if name not in self.sizes:
                saved = plugin.load_checkpoint(self._path)["state_dict"]
                check_exact("A background save", saved, trainer.lightning_module.state_dict())
        self.sizes[name] = size_of(self._path)
        remove(self._path)
        return stall


def run(folder: Path, rounds: int) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    turns = _Turns(folder / "step.ckpt", rounds)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with warnings.catch_warnings(action="ignore"):
        callbacks = [TensorstoreCallback(background=True), turns]
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **off)
        trainer.fit(_Module(), torch.utils.data.DataLoader(token_rows(_STEPS)))
    sizes, stalls = turns.sizes, turns.stalls
    report.table(
        f"Lightning: SmolLM2-135M in fp32 with AdamW, after {_STEPS} steps",
        ["", "On the disk", "Training stands still"],
        ([name, report.megabytes(sizes[name]), report.median_milliseconds(stalls[name])] for name in stalls),
    )
    report.targets(
        [
            ("Lightning: our size against its own", sizes[_BACKGROUND] / sizes[_STOCK], 0.85),
            ("Lightning: our background stall against its own", median_ratio(stalls[_BACKGROUND], stalls[_STOCK]), 0.5),
        ]
    )
