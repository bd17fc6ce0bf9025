"""doom.py FOLDER [MATCHES]: what Doom's two stages learn from pixels.

It trains both in FOLDER, or resumes them, and writes their curves to docs/figures/. An untrained policy and
each stage's last one then play 10-minute matches against 7 bots. Means have 95% intervals (Student's).
"""

import csv
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import hpcrl
from common import ROOT, header, row
from hpcrl.results.policy import Policy, Variant
from hpcrl.results.statistics import mean_interval
from hpcrl.store.rundir import RunDir

RETURNS = {"navigation": "New tiles in 1 minute", "bots": "Frags in 2 minutes against 7 bots"}
MATCH = {"env.kwargs": {}, "env.log_episode": ["deaths", "best_bot_frags"]}  # BotMatch's defaults


def train(stage: str, run: Path, overrides: dict[str, Any]) -> Path:
    if not RunDir(run).exists():
        config = ROOT / f"configs/doom_{stage}.py"
        hpcrl.run(config, run_dir=run, overrides={"learner.cpus": 1, **overrides}, serial=True)
    elif hpcrl.status(run).state != "completed":
        hpcrl.resume(run)
    return run


def write_curves(folder: Path) -> None:
    """Each point is the mean return of the training matches that ended in one iteration."""
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    with (ROOT / "docs/figures/doom.csv").open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["stage", "env_steps", "return"])
        panels = figure.subplots(1, 2, width_ratios=(1, 2))
        for number, (stage, axes) in enumerate(zip(RETURNS, panels, strict=True), 1):
            rows = [one for one in hpcrl.metrics(folder / stage, "train") if "return" in one]
            table.writerows([stage, one["env_steps"], round(one["return"], 2)] for one in rows)
            axes.plot([one["env_steps"] / 1000 for one in rows], [one["return"] for one in rows], ".-")
            axes.set(title=f"Stage {number}: {stage}", xlabel="Thousands of env steps", ylabel=RETURNS[stage])
            axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs/figures/doom.png", dpi=110)


def mean(values: Sequence[float]) -> str:
    interval = mean_interval(values)
    return f"{statistics.mean(values):.1f}" + (" ({:.1f} to {:.1f})".format(*interval) if interval else "")


def score(name: str, policy: Policy, matches: int) -> None:
    played = policy.play(matches, 0, Variant(None, MATCH, sample=True))
    deaths, best = ([one.numbers[key] for one in played] for key in MATCH["env.log_episode"])
    frags = [one.score for one in played]
    wins = sum(own > bots for own, bots in zip(frags, best, strict=True))
    row(name, f"{policy.env_steps:,}", mean(frags), mean(deaths), mean(best), f"{wins} of {matches}")


def main(folder: Path, matches: int) -> None:
    navigation = train("navigation", folder / "navigation", {})
    bots = train("bots", folder / "bots", {"init_from": str(navigation)})
    # A run that keeps weights also keeps those that it starts with.
    start = train(
        "navigation", folder / "untrained", {"stop.env_steps": 1, "checkpoint.keep_every_steps": 1024}
    )
    write_curves(folder)
    header("Policy", "Env steps in its stage", "Frags", "Deaths", "The best bot's frags", "First place")
    score("Untrained", hpcrl.load_policy(start, at=0), matches)
    score("After navigation", hpcrl.load_policy(navigation), matches)
    score("After the deathmatch", hpcrl.load_policy(bots), matches)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 12)
