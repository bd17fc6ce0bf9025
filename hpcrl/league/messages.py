"""This module holds the league's orders and events. The runtime carries them without knowing their types."""

from msgspec import Struct

from hpcrl.league.state import Payoff, Period

LEAGUE = "league"  # the controller's name


class PlayerRef(Struct, frozen=True, array_like=True, gc=False):
    """A player's name, its weights or script, and its probability of being drawn as an opponent."""

    name: str
    weights: str | None
    script: str | None
    chance: float = 1.0


class Turn(Struct, frozen=True):
    """The order for a learner group: its period, and the matchmaker's present chances."""

    period: Period
    opponents: dict[int, PlayerRef]  # by their numbers in the league, which never change


class Matchups(Struct, frozen=True):
    """A rank's `Settings.players`: the player to make data for, and its lineup, with shares as chances."""

    player: str
    player_version: int
    opponents: list[PlayerRef]


Duel = tuple[PlayerRef, PlayerRef]  # the evaluator's order is a list of these


class Played(Struct, frozen=True, tag=True):
    """The event that reports one player's finished matches."""

    player: str
    player_version: int | None  # None for a duel, whose players are frozen
    payoffs: dict[str, Payoff]  # by opponent


class PeriodEnded(Struct, frozen=True, tag=True):
    """The event that says that a group has written a period's snapshot and saved a checkpoint."""

    number: int
    steps: int  # the player's own env steps by then
