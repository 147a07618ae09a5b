"""The Trainer, accelerate and `StepHook` on real ranks, killed, and compared with an uninterrupted stock run."""

import subprocess
import sys

import pytest

from support import ROOT

USUAL = ("ddp", "fsdp", "fsdp lora", "other ranks", "fsdp sigterm", "sft", "accelerate", "sampler seeds", "fsdp hook")
FURTHER = (
    *("ddp lora", "lora alone", "ddp on 3", "fsdp on 3", "ddp to fsdp", "ddp sigterm", "lora sigterm"),
    *("ddp switching", "fsdp switching", "lora switching", "torchrun", "accelerate launch", "bucket"),
    *("accelerate fsdp", "ddp hook", "hook alone", "sft alone", "dpo", "dpo alone"),
    *("fsdp trimmed", "lora trimmed", "dispatching", "accelerate alone", "main process's hook"),
    "sampler generator",
)


@pytest.mark.parametrize(
    "checks",
    [
        USUAL,
        pytest.param(FURTHER, marks=pytest.mark.campaign),
    ],
    ids=["usual", "further"],
)
def test_killed_jobs_end_as_uninterrupted_ones_do(tmp_path, checks, s3, monkeypatch):
    monkeypatch.setenv("RUN_URL", f"{s3.url}/run")
    command = [sys.executable, ROOT / "tests/support/killed_ranks.py", tmp_path, *checks]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-6000:]
    passed = [line.removeprefix("passed: ") for line in done.stdout.splitlines() if line.startswith("passed: ")]
    assert passed == list(checks)
