"""learning.py [CONFIG]... [KEY=VALUE]...: trains examples on two ranks. Fails if one misses its goal."""

import sys
import tempfile
import time
from typing import Any

import hpcrl
from common import ROOT, header, machine, row
from hpcrl.config.loading import load, parse_overrides
from hpcrl.store import weights
from hpcrl.store.rundir import RunDir

SEEDS = {
    "cartpole_dqn": 3,
    "cartpole_ppo": 3,
    "pendulum_ppo": 3,
    "cartpole_impala": 3,
    "pendulum_sac": 3,
    "blind_cartpole_ppo": 3,
    "blind_cartpole_r2d2": 3,
    "lunarlander_ppo": 1,
    "hopper_ppo": 1,
}


def train(name: str, overrides: dict[str, Any]) -> tuple[bool, str]:
    path, started = ROOT / f"configs/{name}.py", time.monotonic()
    stop = load(path, overrides).stop
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(path, run_dir=folder, overrides=overrides)
        best = weights.read_metadata(RunDir.open(folder).best_weights("main"))
    met = best.eval_return >= stop.eval_return and best.progress.env_steps <= stop.env_steps
    result = f"{best.eval_return:,.0f} at {best.progress.env_steps:,} ({time.monotonic() - started:.0f} s)"
    return met, result if met else f"MISSED: {result}"


def main(arguments: list[str]) -> int:
    overrides = {"learner.ranks_per_node": 2} | parse_overrides([one for one in arguments if "=" in one])
    print(f"The best evaluation and its env steps, on {machine()}.")
    header("Config", "Seed 0", "Seed 1", "Seed 2")
    missed = False
    for name in [one for one in arguments if "=" not in one] or SEEDS:
        results = [train(name, {"seed": seed, **overrides}) for seed in range(SEEDS[name])]
        row(name, *(text for _, text in results))
        missed |= not all(met for met, _ in results)
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
