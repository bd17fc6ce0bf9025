"""This module holds the league's controller, which runs in the coordinator and owns league.json."""

import logging
import math
import time
from collections.abc import Mapping

import msgspec

from hpcrl.comm.messages import ControllerEvent, Event, Finished
from hpcrl.config import Config
from hpcrl.config.fields import is_script
from hpcrl.config.validation import resolved
from hpcrl.core.clock import Clock
from hpcrl.core.errors import InputError
from hpcrl.core.retry import Retry
from hpcrl.core.seeds import stream
from hpcrl.league.matchmakers import make_matchmaker
from hpcrl.league.messages import LEAGUE, Duel, PeriodEnded, Played, PlayerRef, Turn
from hpcrl.league.settings import checked
from hpcrl.league.state import FIXED, League, Period, Player
from hpcrl.league.storage import read_league, write_league
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.coordinator.controller import Controller
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_INITIAL = "initial-model"  # no learning player's snapshot can have this name
_MATCHMAKING_SECONDS = 1.0
_MAX_DUELS = 256  # per order, to limit the size of the message


def player_ref(player: Player, chance: float = 1.0) -> PlayerRef:
    return PlayerRef(player.name, player.weights, player.script, chance)


class LeagueController(Controller):
    """The controller that assigns periods and opponents to learner groups, and records results."""

    name = LEAGUE
    duels: list[Duel]  # the evaluator must settle these before another period begins

    def __init__(self, config: Config, owner: Owner | None = None, clock: Clock = time.monotonic) -> None:
        """Loads or creates the league. Without an `owner` it uses no files, to try out a matchmaker."""
        assert config.league
        self._config, self._settings, self._owner = config, config.league, owner
        self._matchmaker = make_matchmaker(config.league)
        self.league = league = (owner and read_league(owner.run.league)) or League()
        league.algo = resolved(config).algo.model_dump()
        self._add_players()
        league.periods = {group: period for group, period in league.periods.items() if group in config.groups}
        self._count_missing_steps()
        self._turns: dict[str, Turn] = {}  # by group
        self._matchmaking = Retry(_MATCHMAKING_SECONDS, clock)
        self._retired: set[str] = set()
        self._assign()

    def _add_players(self) -> None:
        """Adds the config's players that the league does not have yet."""
        config, league, settings = self._config, self.league, self._settings
        newcomers = []
        if config.init_from:
            newcomers.append(Player(name=_INITIAL, role=settings.roles[0], frozen=True))
        for name, source in settings.opponents.items():
            script, weights = (source, None) if is_script(source) else (None, f"league.opponents.{name}")
            newcomers.append(Player(name=name, role=FIXED, frozen=True, weights=weights, script=script))
        for index, (name, role) in enumerate(zip(settings.learners, settings.roles, strict=True)):
            player = Player(name=name, role=role, lineage=name, parent=_INITIAL if config.init_from else None)
            rng = stream(config.seed, "player", index)
            player.settings = checked(config, self._matchmaker.first_settings(league, player, rng))
            newcomers.append(player)
        for player in newcomers:
            league.players.setdefault(player.name, player)

    def _count_missing_steps(self) -> None:
        """Works out the players' own steps in a league that was stored without them."""
        league = self.league
        for player in league.players.values():
            player.steps = player.steps or player.age * self._settings.period_steps
        for group, period in league.periods.items():
            steps = league.players[period.player].steps
            league.periods[group] = msgspec.structs.replace(period, earlier_steps=steps)

    def on_event(self, group: str, event: Event) -> None:
        if isinstance(event, ControllerEvent) and event.controller == LEAGUE:
            self._on_result(group, msgspec.convert(event.body, Played | PeriodEnded))
        elif isinstance(event, Finished) and event.cause == "budget":
            self._retire(group)

    def order(self, group: str, kind: str) -> Turn | list[Duel] | None:
        """Returns a learner's turn or the evaluator's duels. Between periods, a group's learners get None."""
        if kind == "evaluator":
            return self.duels
        period = self.league.periods.get(group)
        if kind != "learner" or not period:
            return None
        # Opponents follow no table that is half settled. In a deterministic run they stay for a whole
        # period, as the update that new ones would reach depends on timing.
        if not (self.duels or self._config.deterministic) and self._matchmaking.is_due():
            self._turns.clear()
        if group not in self._turns or self._turns[group].period != period:
            self._turns[group] = Turn(period, self._opponents(period.player))
        return self._turns[group]

    def pause_reason(self, group: str) -> str | None:
        if group in self.league.periods:
            return None
        return "settling the payoffs of a new snapshot" if self.duels else "waiting for a period to train"

    def _on_result(self, group: str, event: Played | PeriodEnded) -> None:
        """Closes a period or records match results. Repeated and outdated events are ignored."""
        league = self.league
        if isinstance(event, PeriodEnded):
            if (period := league.periods.get(group)) and period.number == event.number:
                before = msgspec.json.encode(league)
                try:
                    self._end_period(league.periods.pop(group), event.steps)
                except Exception:  # undo, so the period can end again once the matchmaker is fixed
                    self.league = msgspec.json.decode(before, type=League)
                    self.league.archived.update(league.archived)
                    raise
                self._assign()
            return
        player = league.players[event.player]
        # Results of an earlier player version do not count.
        if event.player_version is not None and event.player_version != player.player_version:
            return
        if event.player_version is None:
            left = [
                (one, other)
                for one, other in self.duels
                if one.name != player.name or other.name not in event.payoffs
            ]
            if len(left) == len(self.duels):  # an earlier evaluator has settled it
                return
            self.duels = left
        for name, payoff in event.payoffs.items():
            league.add(player, league.players[name], payoff, 1.0 if payoff.settled else self._settings.decay)
        self._is_saved = False
        if event.player_version is None and not self.duels:
            self._assign()

    def _retire(self, group: str) -> None:
        """Gives no more periods to a group that has spent its budget.

        With stop.periods, its unfinished period is withdrawn so that another group can make up the count.
        """
        self._retired.add(group)
        if self._config.stop.periods and self.league.periods.pop(group, None):
            self._assign()

    def _end_period(self, period: Period, steps: int) -> None:
        """Ends a period, and freezes, restarts or reconfigures its player as the matchmaker decides."""
        league, player = self.league, self.league.players[period.player]
        league.finished += 1
        player.weights = period.snapshot
        player.steps = steps
        player.periods, player.streak, player.age = player.periods + 1, player.streak + 1, player.age + 1
        review = self._matchmaker.review(league, player, stream(self._config.seed, "review", period.number))
        fate = ", is frozen" * review.freeze + ", and restarts" * review.restart
        log.info("%s ends period %d%s.", player.name, period.number, fate)
        if review.freeze:
            snapshot = msgspec.structs.replace(
                player, name=period.snapshot, frozen=True, settings=dict(player.settings)
            )
            league.players[snapshot.name] = snapshot
            league.inherit(snapshot, player)
            player.parent, player.streak = snapshot.name, 0
        if review.restart:
            source = review.source or league.players.get(_INITIAL)
            if source and source.role == FIXED:
                raise InputError(
                    f"The matchmaker restarts {player.name} from {source.name}, which is a fixed opponent."
                )
            league.inherit(player, source)
            player.weights = source.weights if source else None
            player.steps = source.steps if source else 0
            player.parent = (source.name if source.frozen else source.parent) if source else None
            player.streak = player.age = player.player_version = 0
        if review.settings is not None:
            player.settings = checked(self._config, review.settings)

    def _assign(self) -> None:
        """Gives each idle group a period, unless duels are pending.

        The league is saved before any role can get the new orders.
        """
        league, goal = self.league, self._config.stop.periods or math.inf
        self.duels = [
            (player_ref(one), player_ref(other)) for one, other in self._matchmaker.duels(league)[:_MAX_DUELS]
        ]
        for group in [] if self.duels else self._config.groups:
            # Only the main group is evaluated, so the first player must not train on another group.
            busy = {period.player for period in league.periods.values()}
            idle = [one for one in league.learners[group != MAIN_GROUP :] if one.name not in busy]
            is_free = group not in league.periods and group not in self._retired
            if is_free and idle and league.finished + len(league.periods) < goal:
                player = self._matchmaker.next_learner(league, idle)
                league.begun += 1
                # A new player version makes the group load this player's weights.
                if league.player_versions.get(group) != player.player_version:
                    league.player_versions[group] = player.player_version = league.begun
                league.periods[group] = Period(
                    number=league.begun,
                    player=player.name,
                    player_version=player.player_version,
                    weights=player.weights,
                    settings=player.settings,
                    snapshot=f"{player.name}-{player.periods + 1}",
                    earlier_steps=player.steps,
                )
        if league.finished >= goal and not self.duels:
            self.goal_met = f"reached stop.periods ({goal:,})"
        self._is_saved = False
        self.save()

    def _opponents(self, name: str) -> dict[int, PlayerRef]:
        """Returns the matchmaker's opponents for a player by their numbers, with chances that sum to 1."""
        players = self.league.players
        chances = self._matchmaker.opponents(self.league, players[name])
        is_valid = isinstance(chances, Mapping) and chances.keys() <= players.keys()
        is_valid = is_valid and all(0 <= one < math.inf for one in chances.values())
        if not (is_valid and (total := sum(chances.values()))):
            raise InputError(
                f"{self._settings.matchmaker}'s opponents() returned {chances!r:.200}. It must map the names "
                "of players to chances, of which at least one is above 0."
            )
        return {
            number: player_ref(other, float(chances[other.name] / total))
            for number, other in enumerate(players.values())
            if chances.get(other.name)
        }

    def save(self) -> None:
        if self._owner and not self._is_saved:
            write_league(self.league, self._owner.run.league, self._owner.fence)
        self._is_saved = True
