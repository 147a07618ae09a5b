"""A seeded slice of each campaign in tools/trust, and faults planted to show that the campaigns can fail.

They fork, so each runs in an interpreter of its own.
"""

import json
import re
import subprocess
import sys
import textwrap

import pytest

from support import ROOT, program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def campaign(tmp_path):
    def run(name, sabotage=""):
        code = textwrap.dedent(sabotage) + "\nfrom tools.trust.__main__ import main\nmain()"
        command = [sys.executable, "-c", code, name, "--quick", "--json", "--folder", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == bool(report["faults"])
        if sabotage:
            return "\n".join(report["faults"])
        assert not report["faults"], "\n".join(report["faults"])
        return report["totals"]

    return run


def test_kills(campaign):
    assert campaign("kills")["landed inside"] == 54


def test_kills_find_a_save_that_is_not_atomic(campaign):
    sabotage = """
        import os, time, tools.trust.operations as module
        def slowly(source, target):
            if os.path.exists(target):
                open(target, "wb").close()
                time.sleep(0.2)
            os.rename(source, target)
        os.replace, module.operations = slowly, lambda elements: [module.Save("overwrite", "file", elements)]
        import tools.trust.kills
        tools.trust.kills._QUICK_KILLS = 8
    """
    assert "verify finds damage" in campaign("kills", sabotage)


def test_interrupts(campaign):
    assert campaign("interrupts")["points"] > 100


def test_interrupts_find_a_snapshot_that_two_saves_share(campaign):
    sabotage = """
        import tools.trust.interrupts as module
        from tensorstore_ckpt.state.snapshot import BufferPool, Buffers
        from tensorstore_ckpt.writing.pending import SaveQueue
        shared = Buffers()
        BufferPool.take, SaveQueue.settle = lambda self: shared, lambda self: None
        module.CASES = [case for case in module.CASES if case.name == "save_async"]
    """
    assert re.search("has wrong values|is damaged", campaign("interrupts", sabotage))


def test_system_calls(campaign):
    program("strace")
    totals = campaign("syscalls")
    assert (totals["calls failed"], totals["flushes needed"] > 50) == (48, True)


def test_a_trace_shows_a_missing_flush(campaign):
    program("strace")
    faults = campaign("syscalls", "import os; os.fsync = lambda fd: None").splitlines()
    assert len(faults) == 16
    assert all("was not flushed" in fault for fault in faults)
    assert "and before the base" in faults[-1]


def test_damage(campaign):
    totals = campaign("damage")
    assert totals["flips"] + totals["cuts"] >= 300
    assert min(totals[outcome] for outcome in ("named and rescued", "does not open", "right, and reported")) > 20


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [("lambda self, index, out: out.fill(0)", "has wrong values"), ("lambda *_: os.abort()", "died of SIGABRT")],
)
def test_damage_finds_wrong_values_and_crashes(campaign, sabotage, fault):
    code = f"""
        import itertools, os, tools.trust.damage as damage
        from tensorstore_ckpt.arrays.stored import StoredArray
        def first_then_sabotage(folder, specimens=damage.specimens):
            yield next(specimens(folder))
            StoredArray._decode_chunk = {sabotage}
        damage.specimens, damage._QUICK_TRIALS = first_then_sabotage, 4
    """
    assert fault in campaign("damage", code)


def test_concurrency(campaign):
    assert min(campaign("concurrency").values()) > 30


def test_limits(campaign):
    totals = campaign("limits")
    assert (totals["reads refused"], totals["saves at the limit"], totals["saves refused"]) == (130, 21, 21)


def test_more_entries_than_zip_can_count(campaign):
    assert campaign("large") == {"read by us": 7, "read by a stock reader": 7}


def test_mutated_inputs(campaign):
    totals = campaign("fuzz")
    assert min(totals["accepted"], totals["refused"]) > 200
