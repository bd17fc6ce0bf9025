"""Compares ASHA with a full random search, and a population with and without population-based training.

    python benchmarks/search.py [asha] [pbt]

It exits with 1 if ASHA needs over half the steps or finds a worse config, or a population does not recover.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import hpcrl
from common import ROOT, header, machine, row
from hpcrl.platforms.search_status import SearchStatus, read_search
from hpcrl.store.searches import SearchDir

CONFIG = ROOT / "configs/cartpole_search.py"
SEEDS = 0, 1, 2
NEW_SEEDS = 100, 101, 102  # on which a search's best.py trains again, as its own score is a lucky maximum
SOLVED = 475
TOLERANCE = 0.95
POPULATION = {
    "tune.space": {"algo.learning_rate": dict(low=1e-9, high=3e-3, log=True)},
    "tune.trials": 8,
    "tune.parallel": 8,
    "stop.env_steps": 80_000,
}


def search(folder: Path, seed: int, scheduler: str | None, more: dict | None = None) -> SearchStatus:
    """With the random sampler, a seed gives the same configs under every scheduler."""
    settings = {"seed": seed, "tune.sampler": "random", "tune.scheduler": scheduler, **(more or {})}
    hpcrl.tune(CONFIG, run_dir=folder, overrides=settings, serial=True, check=False)
    return read_search(SearchDir(folder))


def retrained(found: SearchStatus) -> float:
    runs = [
        hpcrl.run(
            found.search.best, run_dir=f"{found.search.path}-{seed}", overrides={"seed": seed}, serial=True
        )
        for seed in NEW_SEEDS
    ]
    return statistics.fmean(run.eval_return or 0.0 for run in runs)


def scores(found: SearchStatus) -> list[float]:
    return [trial.score or 0.0 for trial in found.trials]


def asha(folder: Path) -> bool:
    header(
        "Seed", "Median trial", "Best, random", "Best, ASHA", "Again, random", "Again, ASHA", "ASHA's steps"
    )
    passed = True
    for seed in SEEDS:
        full, halved = (search(folder / f"{one}-{seed}", seed, one) for one in (None, "asha"))
        share = sum(one.env_steps for one in halved.trials) / sum(one.env_steps for one in full.trials)
        best = [found.leader.score for found in (full, halved)]
        again = [retrained(found) for found in (full, halved)]
        row(seed, *(f"{one:.0f}" for one in (statistics.median(scores(full)), *best, *again)), f"{share:.0%}")
        passed &= share <= 0.5 and all(ours >= TOLERANCE * theirs for theirs, ours in (best, again))
    return passed


def pbt(folder: Path) -> bool:
    header(
        "Seed",
        "Median rate at first",
        "At the end",
        "Mean score, alone",
        "With PBT",
        "Solved, alone",
        "With PBT",
    )
    passed = True
    for seed in SEEDS:
        alone, together = (
            search(folder / f"population-{one}-{seed}", seed, one, POPULATION) for one in (None, "pbt")
        )
        rates = [
            statistics.median(one.values["algo.learning_rate"] for one in its.trials)
            for its in (alone, together)
        ]
        means = [statistics.fmean(scores(found)) for found in (alone, together)]
        solved = [sum(score >= SOLVED for score in scores(found)) for found in (alone, together)]
        row(
            seed,
            *(f"{one:.0e}" for one in rates),
            *(f"{one:.0f}" for one in means),
            *(f"{one} of 8" for one in solved),
        )
        passed &= solved[1] > max(solved[0], 4)
    return passed


if __name__ == "__main__":
    print(machine())
    parts = {"asha": asha, "pbt": pbt}
    with tempfile.TemporaryDirectory() as temporary:
        results = [parts[name](Path(temporary)) for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
