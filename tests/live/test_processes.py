"""A trainer and its followers as real processes, which are killed at random; and ranks on gloo."""

import random
import subprocess
import sys
import time

import pytest
import torch

import tensorstore_ckpt as tc
from support import ROOT, assert_same, live_jobs
from support.live import blank, state_at
from tools.gloo_ranks import on_ranks


class Job:
    """It checks each version that it reaches, bit for bit, and then writes its number to its log."""

    def __init__(self, log, name, folder, argument):
        self.log, self.process = log, None
        self._command = [sys.executable, "-m", "support.live_jobs", name, str(folder), str(log), str(argument)]
        log.touch()

    @property
    def versions(self):
        return [int(line) for line in self.log.read_text().split("\n")[:-1]]

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)

    def check(self):
        assert self.process is None or self.process.poll() is None, self.process.stderr.read()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_either_side_is_killed_at_random(tmp_path, store, request):
    folder = tmp_path / "live" if store == "disk" else f"{request.getfixturevalue('s3').url}/live"
    trainer = Job(tmp_path / "trainer", "train", folder, store == "bucket")
    prompt, late, slow = (Job(tmp_path / str(n), "follow", folder, pause) for n, pause in enumerate((0, 0, 0.5)))
    jobs = trainer, prompt, late, slow

    def wait_for(job, count):
        deadline, goal = time.monotonic() + 120, len(job.versions) + count
        while len(job.versions) < goal:
            assert time.monotonic() < deadline
            for each in jobs:
                each.check()
            time.sleep(0.01)

    try:
        for job in (prompt, slow, trainer):
            job.start()
        wait_for(trainer, 12)
        late.start()
        for victim in (trainer, prompt, trainer, slow, trainer, late, trainer):
            wait_for(victim, 1)
            time.sleep(random.uniform(0, 0.1))
            victim.check()
            victim.kill()
            victim.start()
        for job in jobs:
            wait_for(job, 3)
    finally:
        for job in jobs:
            job.kill()
    assert late.versions[0] > 10
    assert all(job.versions == sorted(job.versions) for job in jobs)
    version = tc.Follower(folder, live := blank()).update()
    assert version >= max(job.versions[-1] for job in jobs)
    assert_same(live, state_at(version))


def test_ranks_publish_their_shards_and_go_on_after_a_restart(tmp_path):
    published = {}
    for ranks, steps, background in ((2, 4, False), (2, 2, True), (3, 2, True)):
        published |= on_ranks(ranks, live_jobs.publish_shards, tmp_path, steps, background)[0]
    names = sorted(path.name.replace("-0000000", " ").removesuffix(".tsckpt") for path in tmp_path.glob("*.tsckpt"))
    # Other ranks cut the tensors otherwise, so version 7 has no delta.
    assert names == [*(f"delta {n}" for n in (2, 3, 4, 5, 6, 8)), "full 1", "full 4", "full 7"]
    assert len(list((tmp_path / "delta-00000008.tsckpt").glob("piece-*"))) == 3
    assert_same(tc.load(tmp_path / "delta-00000006.tsckpt"), published[6])
    whole = {name: torch.zeros_like(tensor) for name, tensor in published[1].items()}
    columns, index = {"0.weight": whole["0.weight"][:, 16:48].clone()}, (slice(None), slice(16, 48))
    followers = tc.Follower(tmp_path, whole), tc.Follower(tmp_path, columns, slices={"0.weight": index})
    for version in (1, 2, 5, 6, 8):
        assert [follower.update(up_to=version) for follower in followers] == [version] * 2
        assert_same((whole, columns["0.weight"]), (published[version], published[version]["0.weight"][index]))


def test_ranks_start_over_in_an_emptied_folder(tmp_path):
    assert on_ranks(2, live_jobs.start_over, tmp_path / "live") == [None, None]


def test_a_rank_that_fails_or_dies_publishes_nothing(tmp_path):
    assert on_ranks(2, live_jobs.fail_on_one_rank, tmp_path) == [None, 9]
    live = blank()
    assert tc.Follower(tmp_path, live).update() == 2
    assert_same(live, state_at(2))


def test_the_example(tmp_path):
    example = ROOT / "examples/live_weights.py"
    printed = subprocess.run([sys.executable, example, tmp_path], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1].startswith("version 20: ")
    assert len(example.read_text().splitlines()) < 40
