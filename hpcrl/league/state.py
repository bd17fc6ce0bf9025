"""league.json: the players, their payoffs and ratings, and what each group is learning."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from hpcrl.store.files import FORMAT

FIXED = "fixed"  # the role of a player that has never learned here
_MIN_MATCHES = 5  # before which a win rate is taken to be a half
_ELO_STEP = 8.0


class Player(Struct, kw_only=True):
    name: str
    role: str
    frozen: bool = False
    weights: str | None = None  # a name in the pool. None: those that a new run starts with.
    script: str | None = None  # in place of weights
    lineage: str | None = None  # the learning player that it is, or is a snapshot of
    parent: str | None = None  # the frozen player that its weights last descend from
    rating: float = 1000.0
    periods: int = 0
    streak: int = 0  # periods since it was last frozen or restarted
    age: int = 0  # periods since it was last restarted
    # The period in which a group last loaded its weights, or 0 if they have been replaced since.
    player_version: int = field(default=0, name="tenure")
    settings: dict[str, Any] = {}  # `algo` keys that differ from the config's


class Payoff(Struct, frozen=True):
    """Of one player against another."""

    matches: int = 0
    weight: float = 0.0  # the matches, less their decay
    outcome: float = 0.0  # the mean of 1 for a win, 0 for a draw and -1 for a loss
    margin: float = 0.0  # the mean of half the difference between their returns
    settled: bool = False  # by a duel of two frozen players

    def __neg__(self) -> "Payoff":
        return replace(self, outcome=-self.outcome, margin=-self.margin)


class Period(Struct, frozen=True, kw_only=True):
    """A group's task."""

    number: int
    player: str
    player_version: int = field(name="tenure")  # if it is not the group's own, the group loads `weights`
    weights: str | None
    settings: dict[str, Any]
    snapshot: str  # what to call the weights at its end


class League(Struct, kw_only=True):
    format: int = FORMAT
    players: dict[str, Player] = {}  # oldest first
    payoffs: dict[str, dict[str, Payoff]] = {}  # each pair once, under the name that sorts first
    periods: dict[str, Period] = {}  # under way, by group
    player_versions: dict[str, int] = field(default_factory=dict, name="tenures")  # what each group holds
    begun: int = 0
    finished: int = 0
    algo: dict[str, Any] = {}  # the config's section

    @property
    def learners(self) -> list[Player]:
        return [player for player in self.players.values() if not player.frozen]

    @property
    def frozen(self) -> list[Player]:
        return [player for player in self.players.values() if player.frozen]

    def payoff(self, player: Player, other: Player) -> Payoff:
        if player.name > other.name:
            return -self.payoff(other, player)
        return self.payoffs.get(player.name, {}).get(other.name) or Payoff()

    def set_payoff(self, player: Player, other: Player, payoff: Payoff) -> None:
        if player.name > other.name:
            self.set_payoff(other, player, -payoff)
        elif payoff.matches or payoff.settled:
            self.payoffs.setdefault(player.name, {})[other.name] = payoff
        else:
            self.payoffs.get(player.name, {}).pop(other.name, None)

    def win_rate(self, player: Player, other: Player) -> float:
        """A draw is half a win."""
        payoff = self.payoff(player, other)
        return (1 + payoff.outcome) / 2 if payoff.settled or payoff.matches >= _MIN_MATCHES else 0.5

    @staticmethod
    def expected_score(player: Player, other: Player) -> float:
        """By their ratings."""
        return 1 / (1 + 10 ** ((other.rating - player.rating) / 400))

    def setting(self, player: Player, key: str) -> Any:
        return player.settings.get(key, self.algo[key])

    def add(self, player: Player, other: Player, played: Payoff, decay: float) -> None:
        """Counts some matches, as if each had had their mean result."""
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
        for _ in range(min(count, 100) or 100):  # an exact duel has no matches, and is worth many
            gain = _ELO_STEP * ((1 + played.outcome) / 2 - self.expected_score(player, other))
            player.rating, other.rating = player.rating + gain, other.rating - gain

    def inherit(self, heir: Player, source: Player | None) -> None:
        """Gives a player the rating and payoffs of the one whose weights it takes, or else none."""
        heir.rating = source.rating if source else Player(name="", role="").rating
        for other in self.players.values():
            if other is not heir:
                self.set_payoff(
                    heir, other, replace(self.payoff(source, other), settled=False) if source else Payoff()
                )
