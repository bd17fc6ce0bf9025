"""What a league asks of its matchmaker."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hpcrl.config.fields import Section
from hpcrl.league.state import League, Player

Chances = dict[str, float]  # by player's name. They need not sum to 1.

WEIGHTINGS: dict[str, Callable[[float], float]] = {  # of the learner's win rate against a candidate
    "squared": lambda rate: (1 - rate) ** 2,
    "variance": lambda rate: rate * (1 - rate),
    "linear": lambda rate: 1 - rate,
    "linear_capped": lambda rate: min(0.5, 1 - rate),
    "uniform": lambda rate: 1.0,
}


class Review(NamedTuple):
    """What becomes of a learning player after a period."""

    freeze: bool = True  # a snapshot of it joins the league
    restart: bool = False  # it takes other weights:
    source: Player | None = None  # this player's, or else those that the run began with
    settings: dict[str, Any] | None = None  # new values of `algo` keys


class Matchmaker(Section):
    """Its fields are its settings, from league.kwargs. All that it remembers is in the league."""

    roles: ClassVar[tuple[str, ...]] = ("main",)

    def opponents(self, league: League, player: Player) -> Chances:
        """Whom a learning player meets. It may be any player, itself too."""
        raise NotImplementedError

    def review(self, league: League, player: Player, rng: np.random.Generator) -> Review:
        return Review()

    def next_learner(self, league: League, idle: Sequence[Player]) -> Player:
        """Who trains next, of those that no other group is training."""
        return min(idle, key=lambda player: player.periods)

    def first_settings(self, league: League, player: Player, rng: np.random.Generator) -> dict[str, Any]:
        return {}

    def duels(self, league: League) -> list[tuple[Player, Player]]:
        """Frozen players whose payoffs must be settled before another period begins."""
        return []

    def mixture(self, league: League) -> Chances:
        """The league's result, as chances of playing a whole match as each player."""
        return {league.learners[0].name: 1.0}


def weighted(league: League, player: Player, candidates: Sequence[Player], weighting: str) -> Chances:
    """Chances that sum to 1, by a weighting of the player's win rates. Equal if all weights are about 0."""
    weights = {one.name: WEIGHTINGS[weighting](league.win_rate(player, one)) for one in candidates}
    total = sum(weights.values())
    return {name: weight / total if total > 1e-9 else 1 / len(weights) for name, weight in weights.items()}


def blended(*parts: tuple[float, Chances]) -> Chances:
    """Each part with its share."""
    chances: Chances = {}
    for share, part in parts:
        for name, chance in part.items() if share else ():
            chances[name] = chances.get(name, 0.0) + share * chance
    return chances
