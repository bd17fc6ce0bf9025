"""Puts a lineup on the field and returns its results, in a collector or in a rank that steps its games."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import torch

from hpcrl.comm.messages import PRIVATE, Settings, Stats
from hpcrl.config import Config
from hpcrl.envs.base import Match
from hpcrl.games.lineup import Contestant
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.messages import Matchups
from hpcrl.league.opponents import Opponents
from hpcrl.league.state import Payoff
from hpcrl.learning.network_actor import CPU
from hpcrl.rollout.actors import Actor

# Each is followed by an opponent's name.
_OUTCOME = f"{PRIVATE}outcome/"
_MARGIN = f"{PRIVATE}margin/"


class Fielding:
    """Gives the envs the lineup in a rank's settings, and puts their matches into the statistics."""

    def __init__(
        self,
        config: Config,
        envs: MatchEnv,
        code: Path,
        fetch: Callable[[str], bytes],
        device: torch.device = CPU,
    ) -> None:
        """`fetch` returns the bytes of the weights file with a given name."""
        self._envs = envs
        self._opponents = Opponents(config, envs.spec, code, fetch, device)
        self._players = ""  # the `Settings.players` that are on the field
        self._matchups = Matchups("", 0, [])

    def on_settings(self, settings: Settings, policy: Actor) -> bool:
        """Fields the settings' lineup against `policy`, which is the learning player's actor.

        Returns whether that player or its version has changed. The caller must then restart all matches.
        Settings without a lineup, as in `hpcrl check`, change nothing.
        """
        if settings.players in ("", self._players):
            return False
        old, new = self._matchups, msgspec.json.decode(settings.players, type=Matchups)
        others = [opponent for opponent in new.opponents if opponent.name != new.player]
        fielded = {(opponent.weights, opponent.script) for opponent in old.opponents}
        # Those that stay come first, or a newcomer could push one of them out of the cache.
        others.sort(key=lambda opponent: (opponent.weights, opponent.script) not in fielded)
        actors = {opponent.name: self._opponents.actor(opponent) for opponent in others}
        actors[new.player] = policy
        lineup = [Contestant(entry.name, actors[entry.name], entry.chance) for entry in new.opponents]
        self._envs.set_players(policy, lineup)
        self._players = settings.players
        self._matchups = new
        return (new.player, new.player_version) != (old.player, old.player_version)

    def add_results(self, stats: Stats, matches: Sequence[Match]) -> None:
        """Adds finished matches to the statistics that go with the data. Only the league's hook sees them."""
        for (opponent, _, outcome, margin), count in Counter(matches).items():
            stats.add(_OUTCOME + opponent, float(outcome * count), count)
            stats.add(_MARGIN + opponent, float(margin * count), count)


def payoffs_in(stats: Stats) -> dict[str, Payoff]:
    """Returns the mean result against each opponent, of the matches that `add_results` has added."""
    means = stats.means()
    names = [key.removeprefix(_OUTCOME) for key in means if key.startswith(_OUTCOME)]
    counts = {name: round(stats[_OUTCOME + name][1]) for name in names}
    return {
        name: Payoff(count, count, means[_OUTCOME + name], means[_MARGIN + name])
        for name, count in counts.items()
    }
