"""A transformers training job, and a supervisor that kills it. Usage: python killed_trainer.py FOLDER"""

import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import tensorstore_ckpt as tc
from support.killed_runs import attempt, run_with_kills
from tensorstore_ckpt.integrations.transformers import TensorstoreTrainer

# 11 batches of 2 make 4 steps an epoch, the last of them short.
ARGUMENTS = {
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 14, "learning_rate": 0.01},
    **{"lr_scheduler_type": "cosine", "warmup_steps": 2, "save_steps": 1, "logging_steps": 3, "eval_strategy": "epoch"},
    **{"use_cpu": True, "report_to": "none", "disable_tqdm": True},
}


def tiny_model(seed=0):
    """It has dropout, tied embeddings, and a frozen table that makes a delta pay."""
    transformers.set_seed(seed)
    sizes = {"vocab_size": 50, "n_positions": 4096, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.transformer.wpe.requires_grad_(False)
    return model


def save_llama(folder, seed=0, width=16):
    transformers.set_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": width, "intermediate_size": width + 6, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.2, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def texts(count):
    rows = np.random.default_rng(count).integers(1, 50, (count, 12))
    return [{"input_ids": row[: 6 + index % 7].tolist()} for index, row in enumerate(rows)]


def masking_collator(rows):
    """Draws from each global generator, as masked language modelling does from torch's."""
    tokens = torch.tensor([row["input_ids"][:6] for row in rows])
    masked = torch.rand(tokens.shape) < 0.2 * (random.random() + np.random.rand())
    return {"input_ids": tokens.masked_fill(masked, 0), "labels": tokens}


def make_trainer(folder, checkpoint_options=None, model=None, callbacks=(), data=None, stock=False, **arguments):
    collator, evaluation = arguments.pop("collator", masking_collator), arguments.pop("evaluation", texts(4))
    processor = arguments.pop("processor", None)
    trainer_class = (
        transformers.Trainer if stock else partial(TensorstoreTrainer, checkpoint_options=checkpoint_options)
    )
    trainer = trainer_class(
        model or tiny_model(),
        transformers.TrainingArguments(str(folder), **ARGUMENTS | arguments),
        collator,
        train_dataset=data or texts(22),
        eval_dataset=evaluation,
        callbacks=list(callbacks),
        processing_class=processor,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer):
    log = [
        {key: entry[key] for key in ("step", "loss", "eval_loss") if key in entry}
        for entry in trainer.state.log_history
    ]
    state = tc.capture(model=trainer.model, optimizer=trainer.optimizer, scheduler=trainer.lr_scheduler)
    return state | {"log": [entry for entry in log if len(entry) > 1], "step": trainer.state.global_step}


class Announce(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        with open(f"{args.output_dir}.starts", "a") as starts:
            print(state.global_step, file=starts)

    def on_step_end(self, args, state, control, **_):
        print(state.global_step, flush=True)


def job(folder, options=None, stock=False):
    torch.set_num_threads(1)
    saving = {"save_strategy": "no"} if stock else {"save_total_limit": 2}
    trainer = make_trainer(folder, options, callbacks=[Announce()], stock=stock, max_steps=30, **saving)
    trainer.train(resume_from_checkpoint=not stock)
    tc.save(outcome(trainer), f"{folder}.final")


MODES = {"plain": {}, "both": {"delta": True, "background": True}}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    transformers.GPT2LMHeadModel  # noqa: B018  Imported once here, and not in every child.
    assert attempt(partial(job, folder / "uninterrupted", stock=True))
    for name, options in MODES.items():
        run_with_kills(partial(job, folder / name, options), name, 3, (3, 5))
