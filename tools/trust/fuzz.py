"""Fuzzes each parser: with atheris in the long form, and with seeded mutations alone in the slice."""

from __future__ import annotations

import importlib.util
import os
import random
import re
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

from tensorstore_ckpt.codecs import extension

from .children import Child
from .fuzz_targets import TARGETS, cut_off_the_network
from .mutation import mutate_bytes
from .tally import Effort, Fault, Tally, require

_QUICK_INPUTS = 150
_IN_C = ("frame", "encoder", "residuals", "sparse_residuals")


def run(folder: Path, effort: Effort) -> Tally:
    tally = Tally()
    if not effort.quick:
        require(importlib.util.find_spec("atheris"), "the long form needs atheris")
        sanitizing = _build_with_sanitizers(folder)
    for name in TARGETS:
        with tally.trial(name):
            if effort.quick:
                tally.add(Child(partial(_mutate_blindly, name, folder, effort.seed), memory=2 << 30).result())
            else:
                _fuzz_with_atheris(name, folder / name, effort, tally, sanitizing if name in _IN_C else {})
    return tally


def _mutate_blindly(name: str, folder: Path, seed: int) -> Tally:
    cut_off_the_network()
    tally, chooser, target = Tally(), random.Random(seed), TARGETS[name](folder)
    require(all(map(target.accepts, target.seeds)), "a seed is refused")
    for _ in range(_QUICK_INPUTS):
        data = chooser.choice(target.seeds)
        for _ in range(chooser.choice((1, 1, 2, 3))):
            mutate = target.mutate if target.mutate and chooser.random() < 0.9 else mutate_bytes
            data = data[:1] + mutate(data[1:], chooser)
        with tally.trial(name, data[:3000]):
            tally.count(name, "accepted" if target.accepts(data) else "refused")
    return tally


def _build_with_sanitizers(folder: Path) -> dict[str, str]:
    """Builds the C code so that it reports its branches and its bad accesses. Returns the environment that loads it."""
    import atheris

    codecs, coverage = Path(extension.__file__).parent, folder / "coverage.o"
    gcc = ["gcc", "-fPIC", "-g", "-O1", f"-I{sysconfig.get_path('include')}"]
    checks = ["-fsanitize=address,undefined", "-fsanitize-undefined-trap-on-error", "-fsanitize-coverage=trace-pc"]
    subprocess.run([*gcc, "-c", Path(__file__).with_name("coverage.c"), "-o", coverage], check=True)
    for name, pattern in (("_frames", "native/*.c"), ("_residual", "_residual.c")):
        objects = folder / f"{name}.o"
        subprocess.run([*gcc, *checks, "-r", "-nostdlib", *sorted(codecs.glob(pattern)), "-o", objects], check=True)
        # Linked without the checks, since atheris brings their runtime.
        subprocess.run([*gcc, "-shared", objects, coverage, "-o", folder / f"{name}.so"], check=True)
    return {
        "SANITIZED_EXTENSIONS": str(folder),
        "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2:quarantine_size_mb=16:allocator_may_return_null=1",
    }


def _fuzz_with_atheris(name: str, corpus: Path, effort: Effort, tally: Tally, environment: dict[str, str]) -> None:
    corpus.mkdir()
    # A finding outlives the campaign's folder.
    options = {"max_total_time": effort.fuzz_seconds, "seed": effort.seed + 1, "timeout": 60, "max_len": 20_000}
    flags = [
        f"-{key}={value}" for key, value in (options | {"artifact_prefix": f"{corpus.parents[1]}/{name}-"}).items()
    ]
    command = [sys.executable, "-m", f"{__package__}.fuzz_atheris", name, str(corpus), *flags]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    done = subprocess.run(command, env=os.environ | environment, **output)
    summary = re.search(r"#(\d+)\s+DONE +cov: (\d+)", done.stdout)
    if done.returncode or summary is None:
        report = re.search(r"^.*(?:ERROR|Uncaught)[\s\S]*", done.stdout, re.MULTILINE)
        raise Fault(f"{report[0][:3000] if report else ''}\n...\n{done.stdout[-600:]}")
    tally.count(name, "inputs", int(summary[1]))
    tally.count(name, "branches reached", int(summary[2]))
