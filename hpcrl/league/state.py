"""This module holds the types of league.json: players, ratings, payoffs and each group's current period."""

import functools
from typing import Any

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from hpcrl.store.files import FORMAT

FIXED = "fixed"  # the role of players from league.opponents, which this run never trains
_MIN_MATCHES = 5  # with fewer matches, a win rate is taken to be 0.5
_ELO_STEP = 8.0


class Player(Struct, kw_only=True):
    """A member of a league: weights that are being trained, a frozen snapshot or a fixed opponent.

    Attributes:
        name: Its key in `League.players`.
        role: One of the matchmaker's `roles`, or "fixed" for one of `league.opponents`.
        frozen: Whether it no longer learns.
        lineage: The learning player that it is, or is a snapshot of.
        parent: The frozen player that its weights last descend from.
        rating: Its Elo rating.
        periods: The periods that it has trained for.
        streak: The periods since it was last frozen or restarted.
        age: The periods since it was last restarted.
        settings: The `algo` keys that differ from the config's.
    """

    name: str
    role: str
    frozen: bool = False
    weights: str | None = None  # a name for `RunDir.read_weights`; None means the initial weights
    script: str | None = None  # in place of weights
    lineage: str | None = None
    parent: str | None = None
    rating: float = 1000.0
    periods: int = 0
    streak: int = 0
    age: int = 0
    steps: int = 0  # the env steps that its weights have trained for in this league
    # The period in which a group last loaded its weights, or 0 if they have been replaced since.
    player_version: int = field(default=0, name="tenure")
    settings: dict[str, Any] = {}


class Payoff(Struct, frozen=True, gc=False):
    """The mean result of one player against another. Negating it gives the other player's result."""

    matches: int = 0
    weight: float = 0.0  # the number of matches, with older ones discounted by league.decay
    outcome: float = 0.0  # the mean of 1 for a win, 0 for a draw and -1 for a loss
    margin: float = 0.0  # the mean of half the difference between their returns
    settled: bool = False  # whether it comes from a duel of two frozen players

    def __neg__(self) -> "Payoff":
        return replace(self, outcome=-self.outcome, margin=-self.margin)


Payoffs = dict[str, dict[str, Payoff]]  # each pair once, under the name that sorts first


class Period(Struct, frozen=True, kw_only=True):
    """The order for a learner group: one player to train for league.period_steps env steps."""

    number: int
    player: str
    player_version: int = field(name="tenure")  # a group that holds another version loads `weights`
    weights: str | None
    settings: dict[str, Any]
    snapshot: str  # the name under which the weights are stored when the period ends
    earlier_steps: int = 0  # the player's own env steps before this period


class FrozenTable:
    """The margins among a league's frozen players, and which of their pairs are settled, as matrices."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        self.margins = np.zeros((0, 0))
        self.settled = np.zeros((0, 0), bool)

    def grow(self, names: list[str]) -> None:
        self.places |= {name: place for place, name in enumerate(names, len(self.places))}
        self.margins, self.settled = (np.pad(one, (0, len(names))) for one in (self.margins, self.settled))

    def set(self, name: str, other: str, payoff: Payoff) -> None:
        if name in self.places and other in self.places:
            row, column = self.places[name], self.places[other]
            self.margins[column, row], self.margins[row, column] = -payoff.margin, payoff.margin
            self.settled[column, row] = self.settled[row, column] = payoff.settled


class League(Struct, kw_only=True, dict=True):
    """The whole state of a league. Its fields are those of league.json.

    Attributes:
        players: All players by name, the oldest first.
    """

    format: int = FORMAT
    players: dict[str, Player] = {}
    payoffs: Payoffs = {}  # these take precedence over the archived ones
    archives: int = 0  # the number of files that hold further payoffs
    periods: dict[str, Period] = {}  # under way, by group
    player_versions: dict[str, int] = field(default_factory=dict, name="tenures")  # by group
    begun: int = 0  # periods, over all groups
    finished: int = 0  # periods, over all groups
    algo: dict[str, Any] = {}  # the config's `algo` section

    @functools.cached_property
    def archived(self) -> Payoffs:
        """Returns the payoffs of the archives, which `hpcrl.league.storage` fills in."""
        return {}

    @functools.cached_property
    def _table(self) -> FrozenTable:
        return FrozenTable()

    def frozen_table(self) -> FrozenTable:
        """Returns the matrices in the order of `frozen`. Only the rows of new players are looked up."""
        table, frozen = self._table, self.frozen
        if (known := len(table.places)) < len(frozen):
            table.grow([player.name for player in frozen[known:]])
            for place, player in enumerate(frozen[known:], known):
                for other in frozen[:place]:
                    table.set(player.name, other.name, self.payoff(player, other))
        return table

    @property
    def learners(self) -> list[Player]:
        """The players that are not frozen, the oldest first."""
        return [player for player in self.players.values() if not player.frozen]

    @property
    def frozen(self) -> list[Player]:
        """The snapshots and the fixed opponents, the oldest first."""
        return [player for player in self.players.values() if player.frozen]

    def payoff(self, player: Player, other: Player) -> Payoff:
        """Returns the player's results against the other.

        It has the number of `matches`, the mean `outcome` (1 for a win, 0 for a draw and -1 for a loss), and
        the `margin`, which is the mean of half the difference between their returns.
        """
        if player.name > other.name:
            return -self.payoff(other, player)
        recent = self.payoffs.get(player.name, {}).get(other.name)
        return recent or self.archived.get(player.name, {}).get(other.name) or Payoff()

    def set_payoff(self, player: Player, other: Player, payoff: Payoff) -> None:
        if player.name > other.name:
            self.set_payoff(other, player, -payoff)
            return
        self._table.set(player.name, other.name, payoff)
        if payoff.matches or payoff.settled:
            self.payoffs.setdefault(player.name, {})[other.name] = payoff
        else:
            self.payoffs.get(player.name, {}).pop(other.name, None)

    def win_rate(self, player: Player, other: Player) -> float:
        """Returns the player's win rate. A draw is half a win, and too few matches give 0.5."""
        payoff = self.payoff(player, other)
        return (1 + payoff.outcome) / 2 if payoff.settled or payoff.matches >= _MIN_MATCHES else 0.5

    @staticmethod
    def expected_score(player: Player, other: Player) -> float:
        """Returns the player's win rate against the other, as their Elo ratings predict it."""
        return 1 / (1 + 10 ** ((other.rating - player.rating) / 400))

    def setting(self, player: Player, key: str) -> Any:
        """Returns the player's own value of an `algo` key, or else the config's."""
        return player.settings.get(key, self.algo[key])

    def add(self, player: Player, other: Player, played: Payoff, decay: float) -> None:
        """Adds matches to a pair's payoff and ratings, as if each match had had their mean result."""
        if player is other:
            return
        old, count = Payoff() if played.settled else self.payoff(player, other), played.matches
        kept = old.weight * decay**count
        added = count if decay == 1 else (1 - decay**count) / (1 - decay)
        share = added / (kept + added) if kept else 1.0
        outcome = old.outcome + share * (played.outcome - old.outcome)
        margin = old.margin + share * (played.margin - old.margin)
        self.set_payoff(
            player, other, Payoff(old.matches + count, kept + added, outcome, margin, played.settled)
        )
        for _ in range(min(count, 100) or 100):  # an exact duel has no matches, and counts as 100
            gain = _ELO_STEP * ((1 + played.outcome) / 2 - self.expected_score(player, other))
            player.rating, other.rating = player.rating + gain, other.rating - gain

    def inherit(self, heir: Player, source: Player | None) -> None:
        """Gives `heir` the rating and payoffs of `source`, or resets them if `source` is None."""
        heir.rating = source.rating if source else Player(name="", role="").rating
        for other in self.players.values():
            if other is not heir:
                self.set_payoff(
                    heir, other, replace(self.payoff(source, other), settled=False) if source else Payoff()
                )
