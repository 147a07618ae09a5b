"""A checkpoint of the transformers Trainer, whole and with LoRA, and of accelerate: their own beside ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
import transformers

import tensorstore_ckpt as tc
from tensorstore_ckpt.integrations.accelerate import TensorstoreAccelerator
from tensorstore_ckpt.integrations.transformers import TensorstoreTrainer

from . import report
from .measure import in_turns, median_ratio, remove, seconds, size_of
from .models import SMOLLM, check_exact, token_rows

_STEPS = 3
# The seconds for which training stood still, and the bytes on the disk.
Turn = tuple[float, int]
Turns = dict[str, list[Turn]]


def _model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def _stock_turn(save: Callable[[], object], path: Path) -> Turn:
    turn = seconds(save), size_of(path)
    remove(path)
    return turn


class _TrainerTurns(transformers.TrainerCallback):
    """One Trainer saves in both ways, after its last step."""

    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.trainer: Any = None

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        stock = partial(transformers.Trainer._save_checkpoint, self.trainer, None, None)
        turns = {"stock": partial(_stock_turn, stock, self.folder / f"checkpoint-{_STEPS}"), "ours": self._ours}
        self.turns = in_turns(turns, self.rounds)

    def _ours(self) -> Turn:
        stall = seconds(self.trainer._save_checkpoint, None, None)
        self.trainer._training_run._finish_save()
        return stall, size_of(self.folder / f"step-{_STEPS:08}.tsckpt")


def _trainer(folder: Path, rounds: int, lora: bool, with_tokenizer: bool = True) -> Turns:
    model = peft.get_peft_model(_model(), peft.LoraConfig(task_type="CAUSAL_LM")) if lora else _model()
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    turns = _TrainerTurns(folder, rounds)
    turns.trainer = trainer = TensorstoreTrainer(
        model,
        transformers.TrainingArguments(str(folder), max_steps=_STEPS, per_device_train_batch_size=1, **quiet),
        train_dataset=[{"input_ids": row, "labels": row} for row in token_rows(_STEPS)],
        processing_class=transformers.AutoTokenizer.from_pretrained(SMOLLM) if with_tokenizer else None,
        callbacks=[turns],
        checkpoint_options={"background": True},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    weights = peft.get_peft_model_state_dict(model) if lora else model.state_dict()
    check_exact("The Trainer's step", tc.load(folder, prefix="model"), weights)
    remove(folder)
    return turns.turns


def _accelerate(folder: Path, rounds: int) -> Turns:
    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    accelerator = TensorstoreAccelerator(cpu=True, project_config=project, checkpoint_options={"background": True})
    model = _model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True))
    for row in token_rows(_STEPS):
        accelerator.backward(model(input_ids=row[None], labels=row[None]).loss)
        optimizer.step()
        optimizer.zero_grad()

    def stock() -> None:
        project.automatic_checkpoint_naming = False
        accelerate.Accelerator.save_state(accelerator, folder / "stock")
        project.automatic_checkpoint_naming = True

    def ours() -> Turn:
        stall = seconds(accelerator.save_state)
        manager = accelerator._run[1]
        return stall, size_of(manager.path(manager.latest_step))

    turns = in_turns({"stock": partial(_stock_turn, stock, folder / "stock"), "ours": ours}, rounds)
    accelerator.end_training()
    check_exact("accelerate's step", tc.load(folder / "checkpoints", prefix="model"), model.state_dict())
    return turns


def run(folder: Path, rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(action="ignore"):
        found = {
            "Trainer": (_trainer(folder / "whole", rounds, lora=False), 0.85),
            "Trainer, LoRA": (_trainer(folder / "lora", rounds, lora=True), 1),
            "Trainer, LoRA, no tokenizer": (_trainer(folder / "bare", rounds, lora=True, with_tokenizer=False), 1),
            "accelerate": (_accelerate(folder / "accelerate", rounds), 0.85),
        }
    rows, targets = [], []
    for name, (turns, most) in found.items():
        (stock_stalls, stock_sizes), (stalls, sizes) = (zip(*turns[side], strict=True) for side in ("stock", "ours"))
        megabytes = (f"{each[-1] / 1e6:,.2f} MB" for each in (stock_sizes, sizes))
        rows.append([name, *megabytes, *map(report.median_milliseconds, (stock_stalls, stalls))])
        targets.append((f"{name}: our size against its own", sizes[-1] / stock_sizes[-1], most))
        targets.append((f"{name}: our background stall against its own", median_ratio(stalls, stock_stalls), 0.5))
    title = f"SmolLM2-135M in fp32 with AdamW, after {_STEPS} steps"
    report.table(title, ["", "Its own", "Ours", "Its own stall, with no flush", "Our stall"], rows)
    report.targets(targets)
