"""Compares what an env step teaches PPO: by default, with a lag, and in stable-baselines3 at like settings.

It fails unless the default is ahead of stable-baselines3 on both tasks.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import hpcrl
from common import ROOT, header, machine, row
from hpcrl.core.processes import cpu_count
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

TASKS = ("Hopper-v5", "InvertedDoublePendulum-v5")
SEEDS = range(4)
STEPS = 81_920
EVALUATIONS = 10
EPISODES = 5
DEFAULT = "hpcrl"
PEER = "stable-baselines3"
SETTINGS = {DEFAULT: {}, "hpcrl with `algo.max_lag=1`": {"max_lag": 1}}


def evaluations(program: str, task: str, seed: int) -> list[float]:
    """Trains one run, and returns the mean return of each of its evaluations."""
    if program == PEER:
        script = ROOT / "benchmarks/peers/learning_with_sb3.py"
        arguments = map(str, (task, seed, STEPS, EVALUATIONS, EPISODES))
        return json.loads(subprocess.check_output([ROOT / ".venv-sb3/bin/python", script, *arguments]))
    config = dict(
        seed=seed,
        env=dict(id=task),
        algo=dict(name="ppo", **SETTINGS[program]),
        stop=dict(env_steps=STEPS),
        eval=dict(every_steps=STEPS // EVALUATIONS, episodes=EPISODES),
    )
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(config, run_dir=folder, serial=True, check=False)
        rows = read_rows(RunDir.open(folder).metrics, "main")
    return [result["return"] for result in rows if result["kind"] == "eval"]


def main() -> bool:
    programs = [*SETTINGS, PEER]
    with ProcessPoolExecutor(cpu_count(), max_tasks_per_child=1) as pool:
        runs = {
            (program, task): [pool.submit(evaluations, program, task, seed) for seed in SEEDS]
            for program in programs
            for task in TASKS
        }
    scores = {key: [statistics.mean(run.result()) for run in seeds] for key, seeds in runs.items()}
    means = {key: statistics.mean(seeds) for key, seeds in scores.items()}
    print(f"The mean evaluation over {STEPS:,} steps, with the range of the seeds, on {machine()}.")
    header("Program", *TASKS)
    for program in programs:
        keys = [(program, task) for task in TASKS]
        row(
            program, *(f"{means[key]:,.0f} ({min(scores[key]):,.0f}-{max(scores[key]):,.0f})" for key in keys)
        )
    return all(means[DEFAULT, task] > means[PEER, task] for task in TASKS)


if __name__ == "__main__":
    sys.exit(0 if main() else "The default is not ahead.")
