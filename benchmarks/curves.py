"""Learning curves of each algorithm, beside a peer's at the same settings or beside a baseline.

`curves.py train FOLDER [NAME]...` trains on one core for each run, and writes docs/figures/curves/NAME.csv.
FOLDER keeps the runs, so a second call goes on from the first. `curves.py draw [NAME]...` makes the figures
and a table from those files.
"""

import argparse
import csv
import os
import queue
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from common import HPCRL, ROOT, header, row
from hpcrl.results.statistics import half_width, mean_interval
from trainers import Hpcrl, Peer, Task, Trainer

CURVES = ROOT / "docs/figures/curves"
POINTS = 10  # evaluations in a curve


class Experiment(NamedTuple):
    title: str
    task: Task
    trainers: list[Trainer]
    seeds: int = 5


def task(config: str, steps: int, changes: Mapping[str, Any] = {}) -> Task:
    """Returns an example config that trains for all of `steps`, whatever its goal."""
    ending = {"stop.env_steps": steps, "stop.eval_return": None, "eval.every_steps": steps // POINTS}
    return Task(f"configs/{config}.py", {**ending, **changes})


def ours(label: str = "hpcrl", changes: Mapping[str, Any] = {}) -> Hpcrl:
    return Hpcrl(label, {"learner.cpus": 1, **changes}, ("--serial", "--no-check"))


def offline(config: str, changes: Mapping[str, Any] = {}) -> Task:
    """Returns a config that learns from the datasets of `record`. Its steps are updates."""
    return Task(f"configs/{config}.py", {"eval.every_steps": 800, "eval.episodes": 20, **changes})


SB3 = Peer("sb3")
PLAIN_DQN = {"algo.double": False, "algo.dueling": False}
EXPERIMENTS = {
    "ppo-cartpole": Experiment("PPO on CartPole-v1", task("cartpole_ppo", 40_960), [ours(), SB3]),
    "ppo-hopper": Experiment(
        "PPO on Hopper-v5", task("cartpole_ppo", 204_800, {"env.id": "Hopper-v5"}), [ours(), SB3]
    ),
    "a2c-cartpole": Experiment("A2C on CartPole-v1", task("cartpole_a2c", 64_000), [ours(), SB3]),
    "impala-cartpole": Experiment("IMPALA on CartPole-v1", task("cartpole_impala", 307_200), [ours()]),
    "rnd-mountain-car": Experiment(
        "RND on MountainCarContinuous-v0",
        task("mountain_car_rnd", 40_960),
        [ours(), ours("hpcrl's PPO, without the bonus", {"algo.name": "ppo"})],
    ),
    "dqn-cartpole": Experiment(
        "DQN on CartPole-v1",
        task("cartpole_dqn", 76_800),
        [ours(), ours("hpcrl, plain as the peer is", PLAIN_DQN), SB3],
    ),
    "r2d2-blind-cartpole": Experiment(
        "R2D2 on CartPole without its velocities", task("blind_cartpole_r2d2", 30_720), [ours()]
    ),
    "pqn-cartpole": Experiment(
        "PQN on CartPole-v1",
        task("cartpole_pqn", 204_800, {"model.hidden": [64, 64], "algo.reward_weights": [1.0]}),
        [ours(), Peer("rejax")],
    ),
    "sac-pendulum": Experiment("SAC on Pendulum-v1", task("pendulum_sac", 7_680), [ours(), SB3]),
    "td3-pendulum": Experiment("TD3 on Pendulum-v1", task("pendulum_td3", 7_680), [ours(), SB3]),
    "flashsac-halfcheetah": Experiment(
        "FlashSAC on HalfCheetah-v5", task("halfcheetah_flashsac", 102_400), [ours()], seeds=3
    ),
    "sac-halfcheetah": Experiment(
        "SAC on HalfCheetah-v5", task("halfcheetah_sac", 102_400), [ours(), Peer("sbx")], seeds=3
    ),
    "td3-halfcheetah": Experiment(
        "TD3 on HalfCheetah-v5", task("halfcheetah_td3", 102_400), [ours(), SB3], seeds=3
    ),
    "iql-pendulum": Experiment("IQL on a mixed dataset of Pendulum-v1", offline("pendulum_iql"), [ours()]),
    "mappo-spread": Experiment(
        "MAPPO on MPE's simple_spread", task("spread_mappo", 102_400), [ours()], seeds=3
    ),
    "qmix-spread": Experiment("QMIX on MPE's simple_spread", task("spread_qmix", 61_440), [ours()], seeds=3),
}


def record(folder: Path) -> None:
    """Records the datasets of the offline configs: 25 episodes of an expert, and 100 of random play."""
    teacher = ROOT / "configs/pendulum_td3.py"
    steps = {
        "expert.h5": [
            ["run", teacher, "--run-dir=expert", "--serial"],
            ["record", "expert", "-o", "expert.h5", "--episodes=25", "--seed=0"],
        ],
        "random.h5": [
            ["record", teacher, "-o", "random.h5", "--episodes=100", "--policy=random", "--seed=1"]
        ],
    }
    for name, commands in steps.items():
        for arguments in [] if (folder / name).exists() else commands:
            subprocess.run([*HPCRL, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def train(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(getattr(EXPERIMENTS[name].task.config().algo, "dataset", None) for name in names):
        record(folder)
    free_cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def rows_of(name: str, number: int, seed: int) -> list[tuple[str, int, int, float]]:
        experiment = EXPERIMENTS[name]
        trainer, run = experiment.trainers[number], folder / name / f"{number}-{seed}"
        finished = run.with_suffix(".done")
        settings = repr((experiment.task.config(), trainer))
        if finished.exists() and finished.read_text() != settings:
            raise SystemExit(f"{run} has other settings. Delete {folder / name}, or give another folder.")
        if not finished.exists():
            core = free_cores.get()
            try:
                command = ["taskset", "-c", str(core), *trainer.command(experiment.task, seed, run)]
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            finally:
                free_cores.put(core)
            trainer.curve(run)  # which fails if the run was interrupted
            finished.write_text(settings)
        return [(trainer.label, seed, steps, round(mean, 2)) for steps, mean in trainer.curve(run)]

    CURVES.mkdir(exist_ok=True)
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        runs = {
            name: [
                pool.submit(rows_of, name, number, seed)
                for number in range(len(EXPERIMENTS[name].trainers))
                for seed in range(EXPERIMENTS[name].seeds)
            ]
            for name in names
        }
        for name, futures in runs.items():
            rows = [point for future in futures for point in future.result()]
            with (CURVES / f"{name}.csv").open("w") as file:
                table = csv.writer(file, lineterminator="\n")
                table.writerows([("trainer", "seed", "steps", "return"), *rows])
            print(f"Wrote {name}.csv.", flush=True)


def read(name: str) -> dict[str, np.ndarray]:
    """Returns each trainer's steps and returns, [seeds, evaluations, 2]."""
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for point in csv.DictReader((CURVES / f"{name}.csv").read_text().splitlines()):
        curves[point["trainer"]][point["seed"]].append((float(point["steps"]), float(point["return"])))
    return {trainer: np.array(list(seeds.values())) for trainer, seeds in curves.items()}


def with_interval(values: np.ndarray) -> str:
    low, high = mean_interval(values.tolist())
    return f"{statistics.mean(values):,.0f} ({low:,.0f} to {high:,.0f})"


def draw(name: str) -> None:
    """Draws the mean over seeds with its 95% interval, and prints a row for each trainer."""
    experiment = EXPERIMENTS[name]
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for trainer, curves in read(name).items():
        steps, returns = curves[..., 0].mean(0), curves[..., 1]
        mean, half = returns.mean(0), half_width(returns)
        axes.plot(steps, mean, ".-", label=trainer)
        axes.fill_between(steps, mean - half, mean + half, alpha=0.2)
        row(name, trainer, len(returns), with_interval(returns.mean(1)), with_interval(returns[:, -1]))
    is_offline = getattr(experiment.task.config().algo, "dataset", None)
    axes.set(xlabel="Updates" if is_offline else "Env steps", ylabel="Evaluation return")
    axes.set_title(f"{experiment.title}, {len(returns)} seeds", fontsize=10)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(CURVES / f"{name}.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, drawing = commands.add_parser("train"), commands.add_parser("draw")
    training.add_argument("folder", type=Path)
    for command in training, drawing:
        command.add_argument("names", nargs="*", help=f"of {', '.join(EXPERIMENTS)}")
    arguments = parser.parse_args()
    if arguments.command == "train":
        train(arguments.folder.absolute(), arguments.names or list(EXPERIMENTS))
    header("Curve", "Trainer", "Seeds", "Mean of all evaluations", "Last evaluation")
    for name in arguments.names or sorted(path.stem for path in CURVES.glob("*.csv")):
        draw(name)


if __name__ == "__main__":
    main()
