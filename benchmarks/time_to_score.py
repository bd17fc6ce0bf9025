"""The seconds from the command to a confirmed score, for hpcrl and its peers, each alone on the machine.

A score is confirmed when two evaluations in a row meet the goal. The times go to docs/figures/.
"""

import argparse
import csv
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from common import ROOT, header, machine, row, spread
from trainers import Hpcrl, Peer, Task, Trainer

TABLE = ROOT / "docs/figures/time-to-score.csv"
SEEDS = range(5)  # settings are tuned on others

# From RL Baselines3 Zoo's hyperparams/, and Rejax's configs/gymnax/.
ZOO_CARTPOLE = dict(
    envs=8,
    n_steps=32,
    batch_size=256,
    gae_lambda=0.8,
    gamma=0.98,
    n_epochs=20,
    learning_rate=1e-3,
    clip_range=0.2,
    falling=dict(learning_rate=100_000, clip_range=100_000),
)
ZOO_PENDULUM = dict(envs=1, learning_rate=1e-3)
REJAX_CARTPOLE = dict(
    agent_kwargs=dict(activation="tanh"),
    num_envs=5,
    num_steps=100,
    num_epochs=5,
    num_minibatches=5,
    learning_rate=7.5e-4,
    max_grad_norm=0.5,
)
REJAX_PENDULUM = dict(
    agent_kwargs=dict(activation="swish"),
    num_envs=1,
    buffer_size=10_000,
    fill_buffer=256,
    batch_size=256,
    learning_rate=0.01,
    polyak=0.98,
    normalize_observations=True,
)
# rsl_rl's own defaults, with the sizes that robot tasks usually give it.
RSL_RL = dict(envs=4096, steps=24, hidden=[128, 128], activation="elu", initial_std=1.0, algorithm={})

HPCRL = [Hpcrl(), Hpcrl("hpcrl --serial", options=("--serial",))]
SB3 = [Peer("sb3"), Peer("sbx")]
CONTESTS: dict[str, tuple[Task, list[Trainer]]] = {
    "CartPole": (
        Task("benchmarks/scores/cartpole.py"),
        [*HPCRL, *SB3, Peer("sb3", ZOO_CARTPOLE), Peer("rejax"), Peer("rejax", REJAX_CARTPOLE)],
    ),
    "Pendulum": (
        Task("benchmarks/scores/pendulum.py"),
        [*HPCRL, *SB3, Peer("sb3", ZOO_PENDULUM), Peer("rejax"), Peer("rejax", REJAX_PENDULUM)],
    ),
    # The Zoo's settings for Hopper are left out: with one env, they make a third of the others' steps/s.
    "Hopper": (Task("benchmarks/scores/hopper.py"), [*HPCRL, *SB3]),
    "Hover": (Task("benchmarks/scores/drones.py"), [*HPCRL, Peer("rsl-rl"), Peer("rsl-rl", RSL_RL)]),
}


class Result(NamedTuple):
    task: str
    trainer: str
    seed: int
    seconds: float  # infinite if the score was never confirmed
    env_steps: int


def measure(name: str, trainer: Trainer, seed: int) -> Result:
    task, _ = CONTESTS[name]
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "run")
        command = trainer.command(task, seed, folder)
        started = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.monotonic() - started
        if done.returncode:
            raise RuntimeError(f"{trainer.label} failed on {name}:\n{done.stderr[-3000:]}")
        curve = trainer.curve(folder)
    are_met = [mean_return >= task.goal() for _, mean_return in curve]
    confirmed = [curve[at][0] for at in range(1, len(curve)) if are_met[at - 1] and are_met[at]]
    if not confirmed:
        return Result(name, trainer.label, seed, math.inf, curve[-1][0])
    return Result(name, trainer.label, seed, round(seconds, 2), confirmed[0])


def read() -> list[Result]:
    if not TABLE.exists():
        return []
    _, *rows = csv.reader(TABLE.read_text().splitlines())
    return [
        Result(task, who, int(seed), float(seconds), int(steps)) for task, who, seed, seconds, steps in rows
    ]


def write(results: list[Result]) -> None:
    with TABLE.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([Result._fields, *results])


def by_trainer(results: list[Result], task: str) -> dict[str, list[Result]]:
    """Returns each trainer's results on a task, with the quickest trainer first."""
    found: dict[str, list[Result]] = {}
    for result in results:
        if result.task == task:
            found.setdefault(result.trainer, []).append(result)
    return dict(sorted(found.items(), key=lambda item: statistics.median(run.seconds for run in item[1])))


def report(results: list[Result]) -> None:
    header("Task", "Trainer", "Seconds", "Env steps", "Seeds confirmed")
    for task in CONTESTS:
        for trainer, runs in by_trainer(results, task).items():
            steps = statistics.median(run.env_steps for run in runs)
            confirmed = sum(math.isfinite(run.seconds) for run in runs)
            row(
                task,
                trainer,
                spread([run.seconds for run in runs], ".1f"),
                f"{steps:,.0f}",
                f"{confirmed} of {len(runs)}",
            )


def draw(results: list[Result]) -> None:
    """Draws a bar for the median of each library's quickest entry, and a dot for each seed."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for axes, (name, (task, _)) in zip(figure.subplots(2, 2).flat, CONTESTS.items(), strict=True):
        best: dict[str, list[float]] = {}
        for trainer, runs in by_trainer(results, name).items():
            best.setdefault(trainer.split()[0].rstrip(","), [run.seconds for run in runs])
        for place, (library, seconds) in enumerate(best.items()):
            median = statistics.median(seconds)
            if math.isfinite(median):
                axes.barh(place, median, color="tab:blue" if library == "hpcrl" else "0.75")
            axes.plot(seconds, [place] * len(seconds), "k.", markersize=4)
            if missed := seconds.count(math.inf):
                axes.text(0, place, f" {missed} of {len(seconds)} never", va="center", fontsize=8)
        axes.set_yticks(range(len(best)), list(best))
        axes.invert_yaxis()
        axes.set_title(f"{name} to a return of {task.goal():,}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Seconds from the command to a confirmed score (shorter is better)", fontsize=10)
    figure.savefig(TABLE.with_suffix(".png"), dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(CONTESTS), help=f"of {', '.join(CONTESTS)}")
    parser.add_argument("--draw", action="store_true", help="only make the table and the figure again")
    arguments = parser.parse_args()
    results = read()
    for name in [] if arguments.draw else arguments.tasks:
        results = [result for result in results if result.task != name]
        for seed in SEEDS:  # trainers take turns, so that a slow minute of the machine hits them all
            for trainer in CONTESTS[name][1]:
                results.append(measure(name, trainer, seed))
                print(*results[-1], flush=True)
            write(results)
        print(f"Timed on {machine()}.")
    report(results)
    draw(results)


if __name__ == "__main__":
    main()
