"""halfcheetah.py FOLDER [hpcrl|sbx]... [sac|td3]...: the return after 100,000 steps, on three seeds.

A run takes one core for 15 to 30 minutes. FOLDER keeps the results, so a second call goes on from the first.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import hpcrl
from common import ROOT, header, row

PROGRAMS, ALGORITHMS = ("hpcrl", "sbx"), ("sac", "td3")


def train(program: str, algorithm: str, seed: int, folder: Path) -> float:
    if program == "sbx":
        script = [ROOT / ".venv-sbx/bin/python", ROOT / "benchmarks/peers/cheetah_with_sbx.py"]
        one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        return float(subprocess.check_output([*one_core, *script, algorithm, str(seed)]))
    overrides = {"seed": seed, "learner.cpus": 1, "learner.compile": True}
    if algorithm == "td3":  # SBX moves its targets by 0.005 at every update, and hpcrl at every second one
        overrides["algo.target_step"] = 1 - (1 - 0.005) ** 2
    hpcrl.run(ROOT / f"configs/halfcheetah_{algorithm}.py", run_dir=folder, overrides=overrides)
    return statistics.mean(hpcrl.load_policy(folder, "latest").evaluate(10))


def result(program: str, algorithm: str, seed: int, folder: Path) -> float:
    path = folder / f"{program}-{algorithm}-{seed}.out"
    if not path.exists():
        path.write_text(str(train(program, algorithm, seed, path.with_suffix(""))))
    return float(path.read_text())


def main(folder: str, *chosen: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    header("Algorithm", "Program", "Seed 0", "Seed 1", "Seed 2", "Mean")
    for algorithm in [one for one in ALGORITHMS if one in chosen] or ALGORITHMS:
        for program in [one for one in PROGRAMS if one in chosen] or PROGRAMS:
            returns = [result(program, algorithm, seed, Path(folder)) for seed in range(3)]
            row(algorithm.upper(), program, *(f"{one:,.0f}" for one in (*returns, statistics.mean(returns))))


if __name__ == "__main__":
    main(*sys.argv[1:])
