"""A trainer and an inference worker in two processes. Run `python examples/live_weights.py FOLDER`."""

import multiprocessing
import sys

import torch

import tensorstore_ckpt as tc

STEPS = 20


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))


def serve(folder: str) -> None:
    model = make_model().bfloat16()
    follower = tc.Follower(folder, into=model)
    while follower.metadata.get("step") != STEPS:
        follower.update(timeout=None)
        print(f"version {follower.version}: {model(torch.ones(64, dtype=torch.bfloat16)).item():.3f}")


if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=serve, args=(sys.argv[1],))
    worker.start()
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with tc.Publisher(sys.argv[1], dtype="bf16", background=True) as publisher:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            (model(torch.ones(64)) - 1).square().backward()
            optimizer.step()
            publisher.publish(model, {"step": step})
    worker.join()
    sys.exit(worker.exitcode)
