"""lag.py [ALGORITHM]...: what an env step teaches by default, beside stable-baselines3 at like settings.

It fails unless PPO is ahead of stable-baselines3, and SAC and DQN are at most 10% behind it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import hpcrl
from common import ROOT, header, machine, row
from hpcrl.core.processes import cpu_count
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

EPISODES = 5
DEFAULT = "hpcrl"
LAGGING = "hpcrl with `algo.max_lag=1`"
PEER = "stable-baselines3"


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    evaluations: int
    seeds: int
    allowance: float  # the share of the peer's score by which the default may fall short
    programs: tuple[str, ...] = (DEFAULT, PEER)


TASKS = (
    Task("ppo", "Hopper-v5", 81_920, 10, 4, 0, (DEFAULT, PEER, LAGGING)),
    Task("ppo", "InvertedDoublePendulum-v5", 81_920, 10, 4, 0, (DEFAULT, PEER, LAGGING)),
    Task("sac", "Pendulum-v1", 6_144, 6, 5, 0.1),
    Task("dqn", "CartPole-v1", 30_720, 10, 5, 0.1),
)


def mean_evaluation(program: str, task: Task, seed: int) -> float:
    """Trains one run, and averages the returns of all its evaluations."""
    if program == PEER:
        script = ROOT / "benchmarks/peers/learning_with_sb3.py"
        arguments = map(str, (task.algorithm, task.env, seed, task.steps, task.evaluations, EPISODES))
        printed = subprocess.check_output([ROOT / ".venv-sb3/bin/python", script, *arguments])
        returns = json.loads(printed)
    else:
        config = dict(
            seed=seed,
            env=dict(id=task.env),
            algo=dict(name=task.algorithm) | ({"max_lag": 1} if program == LAGGING else {}),
            learner=dict(cpus=1),  # as each core has a run of its own
            stop=dict(env_steps=task.steps),
            eval=dict(every_steps=task.steps // task.evaluations, episodes=EPISODES),
        )
        with tempfile.TemporaryDirectory() as folder:
            hpcrl.run(config, run_dir=folder, serial=True, check=False)
            rows = read_rows(RunDir.open(folder).metrics, "main")
        returns = [result["return"] for result in rows if result["kind"] == "eval"]
    assert len(returns) == task.evaluations, (program, task, returns)
    return statistics.mean(returns)


def main(algorithms: list[str]) -> bool:
    tasks = [task for task in TASKS if task.algorithm in algorithms or not algorithms]
    print(f"The mean evaluation, with the range of the seeds, on {machine()}.")
    header("Task", "Steps", "Seeds", DEFAULT, PEER, LAGGING)
    is_level = []
    with ProcessPoolExecutor(cpu_count(), max_tasks_per_child=1) as pool:
        runs = {
            (task, program): [pool.submit(mean_evaluation, program, task, seed) for seed in range(task.seeds)]
            for task in tasks
            for program in task.programs
        }
        for task in tasks:
            scores = [[run.result() for run in runs[task, program]] for program in task.programs]
            cells = (f"{statistics.mean(of):,.0f} ({min(of):,.0f} to {max(of):,.0f})" for of in scores)
            row(f"{task.algorithm.upper()} on {task.env}", f"{task.steps:,}", task.seeds, *cells)
            ours, theirs = map(statistics.mean, scores[:2])
            is_level.append(ours > theirs - task.allowance * abs(theirs))
    return all(is_level)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else "A default is behind.")
