"""Seconds from typing `hpcrl run` to the first update, and for `hpcrl status` to answer meanwhile."""

import subprocess
import tempfile
import time
from pathlib import Path

from common import HPCRL, ROOT, header, hpcrl, machine, row, spread, until
from hpcrl.store.rundir import RunDir


def measure(config: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        process = subprocess.Popen(
            [*HPCRL, "run", ROOT / config, "--run-dir", folder], stdout=subprocess.DEVNULL
        )
        until(lambda: RunDir(Path(folder)).record().main.progress.updates, 120, "the first update")
        updated = time.perf_counter()
        hpcrl("status", folder)
        answered = time.perf_counter()
        process.terminate()
        process.wait()
    return updated - began, answered - updated


if __name__ == "__main__":
    print(f"Seconds, as median (range) of 3, on {machine()}.")
    header("Config", "First update", "`hpcrl status`")
    for name in "configs/cartpole_dqn.py", "benchmarks/workloads/w1.py", "configs/pong_ppo.py":
        row(f"`{name}`", *map(spread, zip(*(measure(name) for _ in range(3)), strict=True)))
