"""smax.py FOLDER [STEP]...: the recipe of docs/tutorials/smax.md, with the league on the Slurm testbed.

The steps are clone, league, self-play, exploiters and table, and all run by default. Each resumes its runs in
FOLDER. The league is preempted once, so that step needs root and a testbed that is up.
"""

import os
import subprocess
import sys
from pathlib import Path

import hpcrl
from common import ROOT, completed, counts, header, row, score, until
from common import hpcrl as command
from hpcrl.platforms.run_status import read_status
from hpcrl.results.matches import play_matches
from hpcrl.store.rundir import RunDir

CONFIGS = ROOT / "configs"
MATCHES = 2048
ARMY = "parts.smax:army"
TARGETS = {"league": "runs/smax-league", "self-play": "runs/smax-self-play"}


def train(config: str, run_dir: str, **overrides: object) -> None:
    overrides |= {"learner.cpus": 1}
    completed(hpcrl.run(CONFIGS / config, run_dir=run_dir, overrides=overrides, serial=True, check=False))


def clone() -> None:
    if not Path("smax-army.h5").exists():
        options = ["--policy", ARMY, "--episodes", 600, "--seed", 0]
        command("record", CONFIGS / "smax_record.py", *options, "-o", "smax-army.h5")
    train("smax_clone.py", "runs/smax-clone")


def league() -> None:
    """Submits the league, takes its node away when a third of it is done, and waits for its end."""
    options = ["--run-dir", TARGETS["league"], "--partition", "gpu", "--set", "learner.gpus_per_rank=0"]
    command("submit", CONFIGS / "smax_league.py", *options, "--no-check")
    run = RunDir.open(Path(TARGETS["league"]))
    third = run.config().stop.env_steps / 3
    until(lambda: read_status(run).groups[0].env_steps > third, 3600, "a third of the steps")
    host = next(role.host for role in read_status(run).roles if role.kind == "learner")
    intruder = [
        "--partition=urgent",
        f"--nodelist={host}",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=sleep 5",
    ]
    subprocess.run(["sbatch", *intruder], check=True)
    until(lambda: read_status(run).state == "pending", 300, "the preemption")
    until(lambda: read_status(run).state in ("completed", "failed"), 7200, "the league's end")
    status = completed(read_status(run))
    print(status.state, [(group.env_steps, group.restarts) for group in status.groups])


def self_play() -> None:
    """Gives one player the steps of all the league's, against nothing but its present weights."""
    config = RunDir.open(Path(TARGETS["league"])).config()
    settings = config.league.model_dump(include={"period_steps", "eval_opponent"})
    settings |= dict(matchmaker="self_play", kwargs=dict(window=1))
    steps = config.stop.env_steps * len(config.groups)
    train("smax_league.py", TARGETS["self-play"], league=settings, **{"stop.env_steps": steps})


def exploiters() -> None:
    for name, target in TARGETS.items():
        train("smax_exploiter.py", f"runs/smax-exploiter-of-{name}", **{"league.opponents.target": target})


def table() -> None:
    def played(run_dir: str, player: str, opponent: str) -> str:
        run = RunDir.open(Path(run_dir))
        return score(*counts(play_matches(run, player, opponent, MATCHES, seed=0, greedy=False)))

    header("Player", "Against the clone", "Against the scripted army", "A fresh exploiter against it")
    row("clone", "", played(TARGETS["league"], "initial-model", ARMY), "")
    for name, target in TARGETS.items():
        results = [played(target, "main", opponent) for opponent in ("initial-model", ARMY)]
        row(name, *results, played(f"runs/smax-exploiter-of-{name}", "main", "target"))
    print("The league against self-play:", played(TARGETS["league"], "main", TARGETS["self-play"]))


STEPS = {"clone": clone, "league": league, "self-play": self_play, "exploiters": exploiters, "table": table}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])  # from where the configs name the dataset and the clone
    for step in sys.argv[2:] or STEPS:
        STEPS[step]()
