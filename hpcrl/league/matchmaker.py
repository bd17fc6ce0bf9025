"""This module holds the `Matchmaker` interface, and helpers for choosing opponents."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hpcrl.config.fields import Section
from hpcrl.league.state import League, Player

Chances = dict[str, float]  # player's name -> sampling weight; they need not sum to 1

# Each maps the learning player's win rate against a candidate to the candidate's sampling weight.
WEIGHTINGS: dict[str, Callable[[float], float]] = {
    "squared": lambda rate: (1 - rate) ** 2,
    "variance": lambda rate: rate * (1 - rate),
    "linear": lambda rate: 1 - rate,
    "linear_capped": lambda rate: min(0.5, 1 - rate),
    "uniform": lambda rate: 1.0,
}


class Review(NamedTuple):
    """A matchmaker's decision about a learning player at the end of a period.

    Attributes:
        freeze: Whether a snapshot of the player joins the league.
        restart: Whether the player's weights are replaced.
        source: The player whose weights a restart takes. None means the run's initial weights.
        settings: New values of `algo` keys.
    """

    freeze: bool = True
    restart: bool = False
    source: Player | None = None
    settings: dict[str, Any] | None = None


class Matchmaker(Section):
    """The rule that chooses a player's opponents, and what becomes of the player after each period.

    A subclass defines `opponents`. Its fields are its settings, from `league.kwargs`. It runs in the
    coordinator, and keeps no state of its own outside the `League`.

    Attributes:
        roles: The roles that it knows, which `league.roles` may give to the learning players.
    """

    roles: ClassVar[tuple[str, ...]] = ("main",)

    def opponents(self, league: League, player: Player) -> Chances:
        """Returns a learning player's opponents, as sampling weights by name. They may include itself."""
        raise NotImplementedError

    def review(self, league: League, player: Player, rng: np.random.Generator) -> Review:
        """Decides what happens to a player that has ended a period. By default, a snapshot is frozen."""
        return Review()

    def next_learner(self, league: League, idle: Sequence[Player]) -> Player:
        """Returns the player to train next, among the `idle` ones that no group is training."""
        return min(idle, key=lambda player: player.periods)

    def first_settings(self, league: League, player: Player, rng: np.random.Generator) -> dict[str, Any]:
        """Returns the values of `algo` keys with which a new learning player starts."""
        return {}

    def duels(self, league: League) -> list[tuple[Player, Player]]:
        """Returns the pairs of frozen players whose payoffs must be settled before the next period."""
        return []

    def mixture(self, league: League) -> Chances:
        """Returns the league's final policy, as the probability of playing a whole match as each player."""
        return {league.learners[0].name: 1.0}


def weighted(league: League, player: Player, candidates: Sequence[Player], weighting: str) -> Chances:
    """Returns a probability for each candidate, from the player's win rate against it.

    `weighting` is "squared", "variance", "linear", "linear_capped" or "uniform". If all weights are about 0,
    the probabilities are equal.
    """
    weights = {one.name: WEIGHTINGS[weighting](league.win_rate(player, one)) for one in candidates}
    total = sum(weights.values())
    return {name: weight / total if total > 1e-9 else 1 / len(weights) for name, weight in weights.items()}


def blended(*parts: tuple[float, Chances]) -> Chances:
    """Returns the weighted sum of several distributions, each given as (share, chances)."""
    chances: Chances = {}
    for share, part in parts:
        for name, chance in part.items() if share else ():
            chances[name] = chances.get(name, 0.0) + share * chance
    return chances
