"""Trains the small example configs on seeds 0-2, with one rank and with two. Fails if one misses its goal."""

import sys
import tempfile

import hpcrl
from common import ROOT, header, machine, row
from hpcrl.config.loading import load
from hpcrl.store import weights
from hpcrl.store.rundir import RunDir


def steps_to_goal(name: str, ranks: int, seed: int) -> int | None:
    path = ROOT / f"configs/{name}.py"
    stop = load(path).stop
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(path, run_dir=folder, overrides={"seed": seed, "learner.ranks_per_node": ranks})
        best = weights.read_about(RunDir.open(folder).best_weights("main"))
    met = best.eval_return >= stop.eval_return and best.progress.env_steps <= stop.env_steps
    return best.progress.env_steps if met else None


def main() -> int:
    print(f"Env steps until an evaluation meets the goal, on {machine()}.")
    header("Config", "Ranks", "Seed 0", "Seed 1", "Seed 2")
    missed = False
    for name in "cartpole_dqn", "cartpole_ppo", "pendulum_ppo":
        for ranks in 1, 2:
            results = [steps_to_goal(name, ranks, seed) for seed in range(3)]
            row(name, ranks, *("MISSED" if steps is None else f"{steps:,}" for steps in results))
            missed |= None in results
    return missed


if __name__ == "__main__":
    sys.exit(main())
