"""pommerman_score.py FOLDER: how well self-play on the full board does against the package's SimpleAgent.

It trains configs/pommerman_self_play.py in FOLDER, or resumes it. The untrained policy and some snapshots
then play the whole game. It prints their scores, and writes FOLDER/pommerman.csv and FOLDER/pommerman.png.
A score counts a win as 1 and a draw as 1/2. Scores that the CSV file already has are not measured again.
"""

import contextlib
import csv
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binomtest

import hpcrl
from common import ROOT, header, row
from hpcrl.config.loading import load
from hpcrl.config.validation import resolved
from hpcrl.league.messages import PlayerRef
from hpcrl.league.opponents import Opponents, set_eval_opponent
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.episodes import play_episodes
from hpcrl.store import weights
from hpcrl.store.rundir import RunDir

CONFIG = ROOT / "configs/pommerman_self_play.py"
MATCHES, CURVE_MATCHES = 400, 100  # of the untrained and the last policy, and of each of the others


class Result(NamedTuple):
    env_steps: int
    wins: int
    draws: int
    losses: int

    @property
    def matches(self) -> int:
        return self.wins + self.draws + self.losses

    def score(self) -> tuple[float, float, float]:
        """Returns the score and its 95% interval (Wilson's)."""
        # Half of the draws count as wins. That widens the interval, as real draws vary less.
        low, high = binomtest(self.wins + self.draws // 2, self.matches).proportion_ci(method="wilson")
        return (self.wins + self.draws / 2) / self.matches, low, high


def play(run: RunDir, snapshot: str | None, matches: int) -> list[int]:
    """Returns the wins, draws and losses of a snapshot, or of the untrained policy."""
    config = load(CONFIG)
    config = resolved(config.with_env(config.eval_envs["whole"]))
    # With more envs, those that end early would go on playing matches that do not count, and the bot is slow.
    with contextlib.closing(make_run_envs(config, 1)) as envs:
        actor = Opponents(config, envs.spec, run.code, run.read_weights).actor(PlayerRef("", snapshot, None))
        set_eval_opponent(envs, config, actor, run.code)
        played = play_episodes(actor, envs, np.random.default_rng(0), episodes=matches, max_steps=None)
    return [sum(one.match.outcome == outcome for one in played) for outcome in (1, 0, -1)]


def draw(results: list[Result], path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes, millions = figure.subplots(), [one.env_steps / 1e6 for one in results]
    scores, lows, highs = zip(*(one.score() for one in results), strict=True)
    axes.plot(millions, scores, "o-", label="Score, with its 95% interval")
    axes.fill_between(millions, lows, highs, alpha=0.2)
    axes.plot(millions, [one.wins / one.matches for one in results], ".--", label="Share of wins")
    axes.axhline(scores[0], color="0.4", linestyle=":", label="Untrained, with the same mask")
    axes.set(xlabel="Millions of env steps of self-play", ylabel="Against SimpleAgent", ylim=(0, 1))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(folder: str) -> None:
    run, table, last = RunDir(Path(folder, "run")), Path(folder, "pommerman.csv"), load(CONFIG).stop.periods
    if not run.snapshot(f"main-{last}").exists():
        hpcrl.run(CONFIG, run_dir=run.path, overrides={"learner.cpus": 1}, serial=True)
    rows = list(csv.reader(table.read_text().splitlines()))[1:] if table.exists() else []
    known = {int(cells[0]): Result(*map(int, cells)) for cells in rows}
    results = []
    header("Snapshot", "Env steps", "Wins", "Draws", "Losses", "Score")
    for period in sorted({0, 1, 2, *range(4, last, 4), last}):
        snapshot = f"main-{period}" if period else None
        steps = weights.metadata(run.read_weights(snapshot)).progress.env_steps if snapshot else 0
        if steps not in known:
            known[steps] = Result(
                steps, *play(run, snapshot, CURVE_MATCHES if 0 < period < last else MATCHES)
            )
            table.write_text(
                "".join(",".join(map(str, one)) + "\n" for one in [Result._fields, *known.values()])
            )
        results.append(result := known[steps])
        row(
            snapshot or "Untrained",
            f"{steps:,}",
            *result[1:],
            "{:.2f} ({:.2f}-{:.2f})".format(*result.score()),
        )
    draw(results, Path(folder, "pommerman.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
