"""The CPU time of a save and of a load. It uses only the public interface, so it runs on any release."""

from __future__ import annotations

from pathlib import Path

import tensorstore_ckpt as tc

from . import report
from .measure import cpu_seconds, in_turns, remove
from .models import MODELS, check_exact, weights


def _row(repo: str, path: Path, rounds: int) -> list[str]:
    state = weights(repo)

    def save() -> float:
        remove(path)
        return cpu_seconds(tc.save, state, path)

    times = in_turns({"save": save, "load": lambda: cpu_seconds(tc.load, path)}, rounds)
    check_exact("The load", tc.load(path), state)
    return [repo, *map(report.median_milliseconds, times.values())]


def run(folder: Path, rounds: int) -> None:
    rows = [_row(repo, folder / "state.tsckpt", rounds) for repo in MODELS]
    rows.append(["Target, over release 1.0 on the same machine", "at most 0.75", "at most 0.8"])
    report.table("CPU time of all threads, user and system", ["", "Durable save", "Warm load"], rows)
    print(f"\nThis is the package in {Path(tc.__file__).parent}. To measure another, put it on PYTHONPATH.")
