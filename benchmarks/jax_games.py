"""jax_games.py FOLDER [speed|connect-four|leduc|mappo]...: leagues and teams on pgx and JaxMARL.

Runs are kept in FOLDER, and resume there. All but the speeds' are serial, with one core for the learner.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import hpcrl
from common import ROOT, counts, header, row, score, spread
from hpcrl.results.matches import play_matches
from hpcrl.results.policy import Variant
from hpcrl.results.standings import standings
from hpcrl.store.rundir import RunDir

MATCHES = 2000
SPEEDS = {  # the config, its steps, and its changes
    "OpenSpiel, in a collector": ("connect_four_league", 100_000, {"stop.eval_return": None}),
    "pgx, in the rank": ("pgx_connect_four_league", 1_500_000, {}),
}


def train(config: str, folder: Path, seed: int) -> tuple[RunDir, float]:
    """Returns the run, and its training time in minutes."""
    overrides = {"seed": seed, "learner.cpus": 1}
    status = hpcrl.run(
        ROOT / f"configs/{config}.py", run_dir=folder, overrides=overrides, serial=True, check=False
    )
    return RunDir.open(folder), status.seconds / 60


def steps_per_second(config: str, steps: int, overrides: dict[str, object]) -> float:
    """Times a run with processes on the whole machine, from a fifth of its steps on."""
    overrides = overrides | {"stop.env_steps": steps, "eval.every_steps": None, "learner.compile": False}
    with tempfile.TemporaryDirectory() as folder:
        hpcrl.run(ROOT / f"configs/{config}.py", run_dir=f"{folder}/run", overrides=overrides, check=False)
        first, *_, last = [one for one in hpcrl.metrics(f"{folder}/run") if one["env_steps"] >= steps / 5]
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def speed(_: Path) -> None:
    rounds = [[steps_per_second(*workload) for workload in SPEEDS.values()] for _ in range(3)]
    header("Connect four", "Env steps a second")
    for name, rates in zip(SPEEDS, zip(*rounds, strict=True), strict=True):
        row(name, spread(rates, ",.0f"))
    print("Ratio:", spread([new / old for old, new in rounds], ".1f"))


def connect_four(folder: Path) -> None:
    run, minutes = train("pgx_connect_four_league", folder / "connect-four", 0)
    result = play_matches(run, "main", "parts.pgx_connect_four:careful", MATCHES, seed=0, greedy=True)
    header("Minutes", "Seat", "Share of wins against the careful bot", "Score")
    for seat, own in result["seats"].items():
        row(f"{minutes:.1f}", seat, f"{own['wins']:.3f}", score(*counts(own)))


def leduc(folder: Path) -> None:
    header("Seed", "Minutes", "Exploitability")
    for seed in range(3):
        run, minutes = train("pgx_leduc_league", folder / f"leduc-{seed}", seed)
        row(seed, f"{minutes:.1f}", f"{standings(run)['exploitability']:.3f}")


def mappo(folder: Path) -> None:
    header("Seed", "Minutes", "Share of wins on 3m")
    for seed in range(3):
        run, minutes = train("smax_mappo", folder / f"mappo-{seed}", seed)
        episodes = hpcrl.load_policy(run.path, "latest").play(MATCHES, seed, Variant(None, {}, sample=False))
        wins = statistics.mean(episode.numbers["success"] for episode in episodes)
        row(seed, f"{minutes:.1f}", f"{wins:.3f}")


PARTS = {"speed": speed, "connect-four": connect_four, "leduc": leduc, "mappo": mappo}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
