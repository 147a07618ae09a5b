"""Training that resumes ten times from rounded moments, against the same training resumed from exact ones.

Few steps lie between the resumes. That is the hard case: with a beta2 of 0.999 the second moment then moves by less
than rounding takes back, and can stay where it was.
"""

from __future__ import annotations

import copy
import statistics
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import tensorstore_ckpt as tc

from . import report
from .models import SMOLLM

_RESUMES = 10
_SEEDS = (0, 1, 2)
_BETAS = (0.95, 0.999)
_LENGTH = 64
_TUNED_LAYERS = 2
_DEFAULT = tc.Rule.for_moments().mantissa_bits
# How the moments are saved, by name. The last shows what harm looks like.
_EXACT, _DROPPED = "Exact", "Not saved"
Ways = Mapping[str, list[tc.Rule]]


class Task(NamedTuple):
    title: str
    model: Callable[[], torch.nn.Module]
    # Of the model and the numbers of some rows. The first `held_out` rows are never trained on.
    loss: Callable[[Any, torch.Tensor], torch.Tensor]
    rows: int
    held_out: int
    batch: int
    steps_between: int
    rate: float


class Outcome(NamedTuple):
    loss: float
    # Of the last step that was saved, against its tensors' bytes.
    size: float
    second_moments: torch.Tensor


def _rounded(*bits: int | None) -> Ways:
    return {f"{n} bit{'s' * (n != 1)}": [tc.Rule.for_moments(mantissa_bits=n)] for n in bits if n}


def _pieces(count: int, length: int) -> list[str]:
    """From all over the sources of Python's standard library, in a fixed order."""
    text = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    order = torch.randperm(len(text) // length, generator=torch.Generator().manual_seed(0))[:count]
    return [text[at * length : (at + 1) * length] for at in order.tolist()]


def _from_scratch() -> Task:
    rows = torch.tensor([list(piece.encode()[:_LENGTH]) for piece in _pieces(40_000, _LENGTH)])
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes)
    return Task(
        "A Llama of 2 layers and width 64, from scratch on bytes",
        lambda: transformers.LlamaForCausalLM(config),
        lambda model, chosen: model(input_ids=rows[chosen], labels=rows[chosen]).loss,
        rows=len(rows),
        held_out=1024,
        batch=6,
        steps_between=40,
        rate=3e-3,
    )


def _fine_tune() -> Task:
    """The frozen layers run once for each row, which leaves time for more steps."""
    steps_between, held_out = 30, 48
    count = held_out + steps_between * (_RESUMES + 1)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(_pieces(2 * count, 8 * _LENGTH)).input_ids
    rows = torch.tensor([row[:_LENGTH] for row in tokens if len(row) >= _LENGTH][:count])
    whole = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    body, head = whole.model, whole.lm_head
    frozen, tuned, norm = body.layers[:-_TUNED_LAYERS], body.layers[-_TUNED_LAYERS:], body.norm
    body.layers, body.norm = frozen, torch.nn.Identity()
    hidden = torch.cat([body(part, use_cache=False).last_hidden_state for part in rows.split(16)])
    body.layers, body.norm, body.embed_tokens = tuned, norm, None

    def loss(model: Any, chosen: torch.Tensor) -> torch.Tensor:
        logits = head(model(inputs_embeds=hidden[chosen], use_cache=False).last_hidden_state[:, :-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[chosen, 1:].flatten())

    title = f"SmolLM2-135M, with its last {_TUNED_LAYERS} layers and its final norm fine-tuned"
    return Task(title, lambda: copy.deepcopy(body).requires_grad_(), loss, count, held_out, 1, steps_between, 3e-4)


@torch.no_grad()
def _validation_loss(task: Task, model: Any) -> float:
    return statistics.mean(task.loss(model, part).item() for part in torch.arange(task.held_out).split(16))


def _train(task: Task, path: Path, seed: int, beta2: float, way: str, rules: list[tc.Rule]) -> Outcome:
    torch.manual_seed(seed)
    steps = task.steps_between * (_RESUMES + 1)
    order = task.held_out + torch.randperm(task.rows - task.held_out)[: steps * task.batch]
    for resumes, stretch in enumerate(order.view(_RESUMES + 1, task.steps_between, task.batch)):
        model = task.model()  # All is made anew, so only the checkpoint carries the run on.
        optimizer = torch.optim.AdamW(model.parameters(), task.rate, (0.9, beta2), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        objects = {"model": model, "optimizer": optimizer, "schedule": schedule}
        if resumes:
            tc.restore(tc.load(path), **objects)
        for chosen in stretch:
            task.loss(model, chosen).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if resumes < _RESUMES:
            saved = tc.save(tc.capture(optimizer_state=way != _DROPPED, **objects), path, rules=rules)
    second_moments = torch.cat([state["exp_avg_sq"].flatten()[::7] for state in optimizer.state.values()])
    size = saved.stored_bytes / (3 * sum(weight.nbytes for weight in model.parameters()))
    return Outcome(_validation_loss(task, model), size, second_moments)


def _compare(task: Task, folder: Path, ways: Ways) -> None:
    torch.manual_seed(0)
    untrained = _validation_loss(task, task.model())
    rows, targets = [], []
    for beta2 in _BETAS:
        found: dict[str, list[Outcome]] = {}
        for way, rules in {_EXACT: [], **ways}.items():
            found[way] = [_train(task, folder / "step.tsckpt", seed, beta2, way, rules) for seed in _SEEDS]
            pairs = list(zip(found[way], found[_EXACT], strict=True))
            differences = [ours.loss - exact.loss for ours, exact in pairs]
            ratios = torch.cat([ours.second_moments / exact.second_moments for ours, exact in pairs])
            losses = " ".join(f"{outcome.loss:.4f}" for outcome in found[way])
            paired = " ".join(f"{difference:+.4f}" for difference in differences) * (way != _EXACT)
            rows.append([f"{beta2}", way, f"{found[way][0].size:.3f}", losses, paired, f"{ratios.nanmedian():.3f}"])
            if way in _rounded(_DEFAULT):
                exact_losses = [exact.loss for exact in found[_EXACT]]
                spread = max(exact_losses) - min(exact_losses)
                what = f"beta2 {beta2}, {way}: the largest difference in loss, against the spread between seeds"
                targets.append((f"{what} ({spread:.4f})", max(map(abs, differences)) / spread, 1))
    title = (
        f"{task.title}: {task.steps_between * (_RESUMES + 1)} steps of {task.batch * _LENGTH} tokens, "
        f"resumed {_RESUMES} times, from a loss of {untrained:.4f}"
    )
    heading = ["beta2", "Moments", "Size", "Validation loss by seed", "Less the exact run's", "Second moment / exact"]
    report.table(title, heading, rows)
    report.targets(targets)


def run(folder: Path, rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    _compare(_from_scratch(), folder, {**_rounded(7, 5, 4, 3, 2, 1), _DROPPED: []})
    _compare(_fine_tune(), folder, _rounded(_DEFAULT))
