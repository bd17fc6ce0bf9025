"""teams.py [CONFIG]...: trains the teams' examples on three seeds, and compares them with untrained play.

Each figure is a mean return over 100 episodes, with its standard error. It fails unless, on every seed, the
final weights beat both the initial weights and random play by three standard errors.
"""

import math
import statistics
import sys
import tempfile
from pathlib import Path

import hpcrl
from common import ROOT, header, row
from hpcrl.results.recording import record

CONFIGS = ("spread_mappo", "spread_qmix", "foraging_mappo")
EPISODES = 100


def mean_and_error(returns: list[float]) -> tuple[float, float]:
    return statistics.mean(returns), statistics.stdev(returns) / math.sqrt(len(returns))


def compare(name: str, seed: int, folder: Path) -> bool:
    run, overrides = folder / "run", {"checkpoint.keep_every_steps": 10**9, "eval.every_steps": None}
    overrides |= {"seed": seed, "learner.compile": False}
    status = hpcrl.run(ROOT / f"configs/{name}.py", run_dir=run, overrides=overrides, serial=True)
    results = [
        mean_and_error(
            record(run, folder / "random.h5", EPISODES, script="random", seed=seed, sample=False).returns
        ),
        mean_and_error(hpcrl.load_policy(run, at=0).evaluate(EPISODES, seed)),
        mean_and_error(hpcrl.load_policy(run, "latest").evaluate(EPISODES, seed)),
    ]
    row(name, f"{status.env_steps:,}", seed, *(f"{mean:.3g} ± {error:.2g}" for mean, error in results))
    *untrained, (final, final_error) = results
    return all(final - mean > 3 * math.hypot(error, final_error) for mean, error in untrained)


def main(*chosen: str) -> int:
    header("Config", "Env steps", "Seed", "Random play", "Initial weights", "Final weights")
    passed = []
    for name in chosen or CONFIGS:
        for seed in range(3):
            with tempfile.TemporaryDirectory() as folder:
                passed.append(compare(name, seed, Path(folder)))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
