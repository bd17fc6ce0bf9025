"""learning.py [CONFIG]... [KEY=VALUE]...: trains examples on two ranks. Fails if one misses its goal.

The name `offline` stands for the comparison of IQL and TD3+BC with cloning.
"""

import statistics
import sys
import tempfile
import time
from typing import Any

import hpcrl
from common import ROOT, header, machine, row
from common import hpcrl as command
from hpcrl.config.loading import load, parse_overrides
from hpcrl.store.metrics import read_rows
from hpcrl.store.rundir import RunDir

SEEDS = {
    "cartpole_dqn": 3,
    "cartpole_ppo": 3,
    "pendulum_ppo": 3,
    "cartpole_impala": 3,
    "pendulum_sac": 3,
    "blind_cartpole_ppo": 3,
    "blind_cartpole_r2d2": 3,
    "cartpole_a2c": 3,
    "pendulum_td3": 3,
    "cartpole_c51": 3,
    "cartpole_qrdqn": 3,
    "cartpole_rainbow": 3,
    "bit_flipping_dqn": 3,
    "mountain_car_rnd": 3,
    "lunarlander_ppo": 1,
    "hopper_ppo": 1,
}
# With these changes, a config must miss its goal in all of its steps.
CONTROLS = {"bit_flipping_dqn": {"algo.hindsight": None}, "mountain_car_rnd": {"algo.name": "ppo"}}
CLONING = dict(
    env=dict(id="Pendulum-v1"), algo=dict(name="bc"), eval=dict(every_steps=None), stop=dict(updates=3000)
)


def train(name: str, overrides: dict[str, Any]) -> tuple[bool, str]:
    path, started = ROOT / f"configs/{name}.py", time.monotonic()
    stop = load(path, overrides).stop
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(path, run_dir=folder, overrides=overrides)
        rows = read_rows(RunDir.open(folder).metrics, "main")
    last, retest = ([row for row in rows if row["kind"] == kind][-1] for kind in ("eval", "retest"))
    met = last["return"] >= stop.eval_return and last["env_steps"] <= stop.env_steps
    result = f"{retest['return']:,.4g} at {last['env_steps']:,} ({time.monotonic() - started:.0f} s)"
    return met, result


def offline(overrides: dict[str, Any]) -> bool:
    """Returns whether both algorithms close half the gap from cloning to the expert, on every seed."""
    with tempfile.TemporaryDirectory() as folder:
        teacher, files = ROOT / "configs/pendulum_td3.py", [f"{folder}/expert.h5", f"{folder}/random.h5"]
        hpcrl.run(teacher, run_dir=f"{folder}/expert", serial=True)
        command("record", f"{folder}/expert", "-o", files[0], "--episodes", 25, "--seed", 0)
        command("record", teacher, "-o", files[1], "--episodes", 100, "--policy", "random", "--seed", 1)

        def score(run: str, weights: str = "latest") -> float:
            return statistics.mean(hpcrl.load_policy(run, weights).evaluate(50))

        def final(name: str, seed: int) -> float:
            config, run = (
                CLONING if name == "cloning" else ROOT / f"configs/{name}.py",
                f"{folder}/{name}{seed}",
            )
            hpcrl.run(config, run_dir=run, overrides={"algo.dataset": files, "seed": seed, **overrides})
            return score(run)

        expert, returns = score(f"{folder}/expert", "best"), {}
        header(f"Offline, from an expert of {expert:,.0f}", "Seed 0", "Seed 1", "Seed 2")
        for name in "cloning", "pendulum_iql", "pendulum_td3_bc":
            returns[name] = [final(name, seed) for seed in range(3)]
            row(name, *(f"{one:,.0f}" for one in returns[name]))
    goal = (expert + max(returns.pop("cloning"))) / 2
    return min(map(min, returns.values())) > goal


def main(arguments: list[str]) -> int:
    overrides = {"learner.ranks_per_node": 2} | parse_overrides([one for one in arguments if "=" in one])
    print(f"The retest of the last weights, and their env steps, on {machine()}.")
    header("Config", "Seed 0", "Seed 1", "Seed 2")
    names, missed = [one for one in arguments if "=" not in one] or [*SEEDS, "offline"], False
    for name in [one for one in names if one != "offline"]:
        for control in [{}, *([CONTROLS[name]] if name in CONTROLS else [])]:
            results = [
                train(name, {"seed": seed, **overrides, **control}) for seed in range(SEEDS.get(name, 3))
            ]
            row(f"{name} {control or ''}".strip(), *("MISSED: " * (not met) + text for met, text in results))
            missed |= any(met == bool(control) for met, _ in results)
    return ("offline" in names and not offline(overrides)) or missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
