"""Trains PPO on mjlab's cartpole in hpcrl and in rsl_rl, at the task's own settings, each on one core.

Run it with .venv-mjlab's Python: mjlab_curves.py [SEEDS]. It exits with 1 if hpcrl is behind or slower.
An episode lasts as long as 31 iterations, so a return here is the mean reward of a step times 1,000 steps.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import HPCRL, ROOT, header, machine, row, settings, spread

TASK = "Mjlab-Cartpole-Balance"
ENVS = 64
EPISODE_STEPS = 1000
MARKS = [2048 * iterations for iterations in (10, 20, 40, 60, 81)]
WINDOW = 5  # iterations in each return
SLACK = 1.0  # how far hpcrl's median may be below rsl_rl's at the end, of 50


class Result(NamedTuple):
    returns: list[float]  # at the marks
    mean_return: float  # over the whole curve
    training_seconds: float  # from the first iteration to the last
    seconds: float  # of the whole command


def hpcrl_command(seed: int, steps: int, path: Path) -> list[object]:
    changes = {
        "seed": seed,
        "stop.env_steps": steps,
        "stop.eval_return": None,
        "eval.every_steps": None,  # rsl_rl does not evaluate
        "callbacks": [dict(name="reward_log:RewardLog", kwargs=dict(path=str(path)))],
    }
    config = ROOT / "configs/mjlab_cartpole.py"
    return [*HPCRL, "run", config, "--run-dir", path.with_suffix(""), "--no-check", *settings(changes)]


def rsl_rl_command(seed: int, steps: int, path: Path) -> list[object]:
    return [sys.executable, ROOT / "benchmarks/peers/mjlab_with_rsl_rl.py", TASK, ENVS, steps, seed, path]


def trained(command: list[object], path: Path) -> Result:
    started = time.monotonic()
    folder = ROOT / "benchmarks/workloads"  # which has the callback
    subprocess.run(list(map(str, command)), check=True, cwd=folder, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - started
    steps, rewards, times = zip(*map(json.loads, path.read_text().splitlines()), strict=True)
    curve = [reward * EPISODE_STEPS for reward in rewards]
    returns = [statistics.mean(curve[: steps.index(mark) + 1][-WINDOW:]) for mark in MARKS if mark in steps]
    return Result(returns, statistics.mean(curve), times[-1] - times[0], seconds)


def main(seeds: int) -> int:
    print(machine())
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled")
    commands = {"hpcrl": hpcrl_command, "rsl_rl": rsl_rl_command}
    results: dict[str, list[Result]] = {name: [] for name in commands}
    header("Trainer", "Seed", *(f"{mark:,} steps" for mark in MARKS), "Mean", "Training, s", "Command, s")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "warm.jsonl")
        trained(rsl_rl_command(0, 2048, path), path)  # Warp compiles its kernels once, for both
        for seed in range(seeds):
            for name, command in commands.items():
                path = Path(folder, f"{name}-{seed}.jsonl")
                result = trained(command(seed, MARKS[-1], path), path)
                results[name].append(result)
                row(name, seed, *(f"{number:.1f}" for number in (*result.returns, *result[1:])))
    medians = {}
    for name, runs in results.items():
        columns = list(zip(*((*run.returns, *run[1:]) for run in runs), strict=True))
        row(name, "median", *(spread(column, ".1f") for column in columns))
        *returns, mean_return, training_seconds, seconds = map(statistics.median, columns)
        medians[name] = Result(returns, mean_return, training_seconds, seconds)
    ours, theirs = medians["hpcrl"], medians["rsl_rl"]
    # The step at which either trainer takes off varies widely with the seed, so the whole curve need only
    # be within the range of rsl_rl's seeds.
    lowest = min(run.mean_return for run in results["rsl_rl"])
    is_level = ours.returns[-1] >= theirs.returns[-1] - SLACK and ours.mean_return >= lowest
    speed = theirs.training_seconds / ours.training_seconds
    print(f"\nhpcrl is {'level with' if is_level else 'behind'} rsl_rl, at {speed:.2f} times its speed.")
    return 0 if is_level and speed >= 1 else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 3))
