"""The league's orders and events. The runtime carries them without knowing their types."""

from msgspec import Struct

from hpcrl.league.state import Payoff

LEAGUE = "league"  # the controller's name


class PlayerRef(Struct, frozen=True):
    """A player, with what it takes to play it."""

    name: str
    weights: str | None
    script: str | None
    chance: float = 1.0


class Matchups(Struct, frozen=True):
    """The order for collectors: whom they collect for, and against whom. Learners get a `Period`."""

    player: str
    player_version: int
    opponents: list[PlayerRef]


Duel = tuple[PlayerRef, PlayerRef]  # the evaluator's order is a list of these


class Played(Struct, frozen=True, tag=True):
    """The finished matches of one player."""

    player: str
    player_version: int | None  # None: it is frozen, and this was a duel
    payoffs: dict[str, Payoff]  # by opponent


class PeriodEnded(Struct, frozen=True, tag=True):
    """The group has saved, and its snapshot is in the pool."""

    number: int
