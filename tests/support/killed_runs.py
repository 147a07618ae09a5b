"""Training jobs, and a supervisor that kills them. It forks each job, so that a framework is imported only once.

Usage: python killed_runs.py JOB FOLDER
"""

import gc
import io
import math
import os
import random
import runpy
import signal
import sys
import time
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np

import tensorstore_ckpt as tc


class Leash(io.TextIOBase):
    """An output that stalls its job after so many lines, so that a late supervisor still finds something to kill."""

    def __init__(self, fd, lines):
        self.fd, self.lines = fd, lines

    def write(self, text):
        self.lines -= text.count("\n")
        if self.lines < 0:
            time.sleep(200)
        return os.write(self.fd, text.encode())


def attempt(job, lines=math.inf, delay=0.0):
    """Run `job` in a child, and kill that `delay` after it has printed so many lines. Returns whether it finished."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        sys.stdout = Leash(writing, lines + 4)
        try:
            job()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    with open(reading) as output:
        for count, _ in enumerate(output, 1):
            if count == lines:
                time.sleep(delay)
                os.kill(pid, signal.SIGKILL)
                break
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return status == 0


def run_with_kills(job, name, most_kills, lines):
    chance, kills = random.Random(name), 0
    while kills < most_kills and not attempt(job, chance.randint(*lines), chance.uniform(0, 0.01)):
        kills += 1
    assert attempt(job)
    print(name, kills, flush=True)


def network():
    from torch import nn

    # The frozen layer is what makes a delta pay.
    frozen = nn.Linear(128, 512).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(512, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


class Shuffler:
    """Batches in a new order for each epoch, from a position that can be saved."""

    def __init__(self):
        self.left = []

    def next_batch(self):
        import torch

        self.left = self.left or torch.randperm(64).tolist()
        batch, self.left = self.left[:8], self.left[8:]
        return batch

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def torch_job(folder, hooked=False, **options):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    inputs, model, data = torch.randn(64, 128), network(), Shuffler()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=100)
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "data": data}
    with tc.CheckpointManager(folder, every=2, keep_last=2, **options) as run:
        if hooked:
            tc.StepHook(run, after=scheduler, **objects)
        elif run.latest_step is not None:
            tc.restore(run.load(), **objects)
        for step in range((run.latest_step or 0) + 1, 81):
            batch = inputs[data.next_batch()] + 0.01 * (random.random() + np.random.rand())
            loss = (model(batch)[:, 0] - batch[:, 0]).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss * (float("inf") if step % 10 == 4 else 1)).backward()  # The scaler skips such a step.
            scaler.step(optimizer)
            scaler.update()
            run.record(step, {"loss": loss})
            scheduler.step()
            if not hooked and run.should_save(step):
                run.save(step, tc.capture(**objects))
            print(step, flush=True)
    tc.save(tc.capture(**objects), f"{folder}.final")


def torch_jobs(folder):
    import torch._dynamo  # noqa: F401  The first optimizer would import it, in every child.

    assert attempt(partial(torch_job, folder / "uninterrupted"))
    modes = {"plain": {}, "delta": {"delta": True}, "background": {"background": True}}
    modes["hooked"] = {"hooked": True, "delta": True, "background": True}
    for name, options in modes.items():
        run_with_kills(partial(torch_job, folder / name, **options), name, 8, (3, 9))


def lightning_job(folder, devices, callback=None, **options):
    """With no `callback`, which has the options of ours, the checkpoints are Lightning's own."""
    import lightning
    import torch

    from support.lightning_jobs import fit
    from tensorstore_ckpt.integrations.lightning import TensorstoreCallback

    def note_start(trainer, module):
        with open(f"{folder}.starts", "a") as starts:
            print(trainer.global_step, file=starts)

    torch.set_num_threads(1)
    rank, meeting = 0, f"file://{folder}.ranks-{os.getpid()}"
    if devices == 2:
        second = os.fork()  # If the first rank is killed, this one fails at their next exchange.
        rank, options = int(second == 0), options | {"strategy": "ddp"}
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
        torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=60), world_size=2, rank=rank)
    callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_train_start=note_start)]
    callbacks += [] if callback is None else [TensorstoreCallback(**callback)]
    final = fit(folder, callbacks, "last", prints=True, devices=devices, **options)
    if rank == 0:
        tc.save(final, f"{folder}.final")
        assert devices == 1 or os.waitpid(second, 0)[1] == 0


def lightning_jobs(folder):
    import torch

    from support.lightning_jobs import fit
    from tensorstore_ckpt.integrations.lightning import TensorstoreCallback

    torch.set_num_threads(1)
    fit(folder / "warm", [TensorstoreCallback()], max_epochs=1)  # It imports what every child would.
    gc.freeze()
    length = {"max_epochs": -1, "max_steps": 36}
    modes = {
        "epochs": {"callback": {}, "saving": {"save_last": True}},
        "steps": {"callback": {"background": True}, "saving": {"save_last": "link", "every_n_train_steps": 3}},
    }
    for devices in (1, 2):
        assert attempt(partial(lightning_job, folder / f"stock-{devices}", devices, **length))
        for mode, options in modes.items():
            name = f"{mode}-{devices}"
            run_with_kills(partial(lightning_job, folder / name, devices, **options | length), name, 2, (11, 12))


def optax_jobs(folder):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_optax.py"))["main"]
    assert attempt(partial(main, folder / "uninterrupted"))
    run_with_kills(partial(main, folder / "optax"), "optax", 2, (11, 20))


if __name__ == "__main__":
    {"torch": torch_jobs, "lightning": lightning_jobs, "optax": optax_jobs}[sys.argv[1]](Path(sys.argv[2]))
