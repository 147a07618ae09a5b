"""The processes of tests/live: a trainer and followers to kill, and ranks that publish their shards."""

import contextlib
import os
import sys
import time
import warnings

import tensorstore_ckpt as tc

from . import assert_same
from .live import blank, publish, publisher_of, state_at


def _report(log, line):
    with open(log, "a") as file:
        file.write(f"{line}\n")


def train(folder, log, background):
    with publisher_of(folder, full_every=4, keep_last=3, background=background == "True") as publisher:
        while True:
            publish(publisher)
            _report(log, publisher.version or 0)
            time.sleep(0.01)


def follow(folder, log, pause):
    live = blank()
    follower = tc.Follower(folder, live)
    while True:
        version = follower.update(timeout=60)
        assert_same(live, state_at(version))
        assert follower.metadata == {"step": 10 * version}
        _report(log, version)
        time.sleep(float(pause))


def _fsdp_model(dtype=None):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 301), torch.nn.BatchNorm1d(301), torch.nn.Linear(301, 1))
    return fully_shard(model.to(dtype), mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def publish_shards(rank, folder, steps, background):
    """Returns each version's whole weights. The same ranks follow, with DTensors of their own."""
    import torch
    import torch.distributed as dist

    def whole(model):
        return {n: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for n, t in model.state_dict().items()}

    warnings.simplefilter("error", tc.CheckpointWarning)
    model, worker, published = _fsdp_model(), _fsdp_model(torch.bfloat16), {}
    optimizer, follower = torch.optim.AdamW(model.parameters(), 1e-4), tc.Follower(folder, worker)
    options = {"full_every": 3, "chunk_size": 4000, "background": background, "process_group": dist.group.WORLD}
    with tc.Publisher(folder, "bf16", **options) as publisher:
        assert follower.update() == publisher.version
        for _ in range(steps):
            model(torch.randn(8, 64)).square().mean().backward()
            optimizer.step()
            version = publisher.publish(model)
            published[version] = {n: t.bfloat16() if t.ndim else t for n, t in whole(model).items()}
            assert follower.update(timeout=60) == version  # It appears with no further call of the publisher.
            assert_same(whole(worker), published[version])
    return published


def start_over(rank, folder):
    """Publishers come and go in one job, and a follower outlives their folders."""
    import shutil

    import pytest
    import torch.distributed as dist

    live = blank()
    follower = tc.Follower(folder, live)
    for first in (1, 11, 21):
        with publisher_of(folder, background=True, process_group=dist.group.WORLD) as publisher:
            publisher.publish(state_at(first))
        with pytest.warns(tc.CheckpointWarning, match="anew") if first > 1 else contextlib.nullcontext():
            assert follower.update() == 1
        assert_same(live, state_at(first))
        dist.barrier()
        if not rank:
            shutil.rmtree(folder)
        dist.barrier()


def fail_on_one_rank(rank, folder):
    import pytest
    import torch.distributed as dist

    with publisher_of(folder, process_group=dist.group.WORLD) as publisher:
        publish(publisher)
        with pytest.raises(tc.UnsupportedError, match="Cannot store"):
            publisher.publish(state_at(2) | ({"odd": object()} if rank else {}))
        publish(publisher)
        if rank:
            from tensorstore_ckpt.live import version_files

            version_files.Pieces.save = lambda *_: os._exit(9)
        with pytest.raises(tc.CheckpointError, match="Lost contact"):
            publish(publisher)


if __name__ == "__main__":
    warnings.simplefilter("error")
    globals()[sys.argv[1]](*sys.argv[2:])
