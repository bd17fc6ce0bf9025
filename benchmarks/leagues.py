"""leagues.py FOLDER [pong|doom|pommerman]...: whether a league learns each game.

It trains the league in FOLDER, or resumes it. Some of its snapshots then play its first one, and a random
player. A score counts a win as 1 and a draw as 1/2, and is shown with its 95% interval (Wilson's).
"""

import sys
from pathlib import Path

import hpcrl
from common import ROOT, counts, header, row, score
from hpcrl.results.matches import play_matches
from hpcrl.store.rundir import RunDir

# The config, and the matches of the last snapshot against each opponent. The others play a quarter as many.
GAMES = {
    "pong": ("pong_league", 48),
    "doom": ("doom_duel_league", 16),
    "pommerman": ("pommerman_small_league", 400),
}


def played(run: RunDir, player: str, opponent: str, matches: int) -> str:
    result = play_matches(run, player, opponent, matches, seed=0, greedy=False)
    return f"{score(*counts(result))}; return {result['mean_return']:.2f}"


def main(folder: str, *chosen: str) -> None:
    header("Game", "Snapshot", "Env steps", "Against the first snapshot", "Against random play")
    for game in chosen or GAMES:
        name, matches = GAMES[game]
        hpcrl.run(ROOT / f"configs/{name}.py", run_dir=Path(folder, game))
        config = (run := RunDir.open(Path(folder, game))).config()
        last = config.stop.periods
        for period in 1, last // 2, last:
            count = matches if period == last else matches // 4
            against_first = played(run, f"main-{period}", "main-1", count) if period > 1 else ""
            against_random = played(run, f"main-{period}", "random", count)
            row(game, period, f"{period * config.league.period_steps:,}", against_first, against_random)


if __name__ == "__main__":
    main(*sys.argv[1:])
