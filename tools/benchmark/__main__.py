"""Runs the sections of the benchmark."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

SECTIONS = (
    *("whole", "tiny", "scaling", "startup", "sizes", "memory", "export_memory", "import_memory"),
    *("delta_sizes", "delta_speed", "background", "training", "distributed", "many_ranks", "remote", "lossy", "live"),
    *("trainer_stack", "lightning_stack", "against_orbax", "rounded_moments", "rounded_step", "trimmed_run"),
    *("cpu_time", "gil", "load_into", "growth", "gpu"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="a folder on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ": CPU")
    print(f"{len(os.sched_getaffinity(0))} cores of{cpu.partition(':')[2]}, Python {platform.python_version()}.")
    print(f"Medians of {arguments.rounds} alternating turns; in brackets, the ratio to safetensors' default.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for section in arguments.sections or SECTIONS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            importlib.import_module(f"{__package__}.{section}").run(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
