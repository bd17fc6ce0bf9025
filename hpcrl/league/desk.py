"""Runs the league for the coordinator: hands out periods and opponents, and books the results."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from hpcrl.comm.messages import Entrant, Lineup, PeriodEnded, Played
from hpcrl.config import Config
from hpcrl.config.fields import is_script
from hpcrl.config.validation import resolved
from hpcrl.errors import InputError, RunError
from hpcrl.league.matchmakers import make_matchmaker
from hpcrl.league.settings import checked
from hpcrl.league.state import FIXED, League, Period, Player
from hpcrl.placement import MAIN_GROUP
from hpcrl.seeds import stream
from hpcrl.store.files import Fence, read_json

log = logging.getLogger(__name__)

_INITIAL = "initial-model"  # no learning player's snapshot can have this name
_SAVE_SECONDS = 5.0
_LINEUP_SECONDS = 1.0
_MAX_DUELS = 256  # in one message


def read_league(path: Path) -> League | None:
    try:
        return read_json(path, League)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise RunError(f"{path} is damaged ({error}). Restore it from a backup.") from None


def entrant(player: Player, chance: float = 1.0) -> Entrant:
    return Entrant(player.name, player.weights, player.script, chance)


class Desk:
    def __init__(self, config: Config, path: Path | None = None, fence: Fence | None = None) -> None:
        """Without a path it only rehearses."""
        assert config.league
        self._config, self._settings = config, config.league
        self._path, self._fence = path, fence
        self._matchmaker = make_matchmaker(config.league)
        self.league = league = (path and read_league(path)) or League()
        league.algo = resolved(config).algo.model_dump()
        self._enrol()
        league.periods = {group: period for group, period in league.periods.items() if group in config.groups}
        self._lineups: dict[str, Lineup] = {}
        self._retired: set[str] = set()
        self.duels: list[tuple[Entrant, Entrant]] = []
        self._is_saved, self._save_at, self._lineups_at = False, 0.0, 0.0
        self._assign()

    def _enrol(self) -> None:
        """Those of the config that the league does not have yet."""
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

    @property
    def goal_met(self) -> str | None:
        goal = self._config.stop.periods
        is_met = goal is not None and self.league.finished >= goal and not self.duels
        return f"reached stop.periods ({goal:,})" if is_met else None

    def hear(self, event: Played | PeriodEnded, group: str) -> None:
        league = self.league
        if isinstance(event, PeriodEnded):
            if (period := league.periods.get(group)) and period.number == event.number:
                before = msgspec.json.encode(league)
                try:
                    self._close(league.periods.pop(group))
                except Exception:  # the matchmaker's. Once that is mended, the period can end again.
                    self.league = msgspec.json.decode(before, type=League)
                    raise
                self._assign()
            return
        player = league.players[event.player]
        if event.tenure is not None and event.tenure != player.tenure:  # other weights played these
            return
        if event.tenure is None:
            left = [
                duel
                for duel in self.duels
                if duel[0].name != player.name or duel[1].name not in event.payoffs
            ]
            if len(left) == len(self.duels):  # it has been told before
                return
            self.duels = left
        for name, payoff in event.payoffs.items():
            league.add(player, league.players[name], payoff, 1.0 if payoff.settled else self._settings.decay)
        self._is_saved = False
        if event.tenure is None and not self.duels:
            self._assign()

    def retire(self, group: str) -> None:
        """The group has spent its budget. If periods are counted, another group must have its last."""
        self._retired.add(group)
        if self._config.stop.periods and self.league.periods.pop(group, None):
            self._assign()

    def _close(self, period: Period) -> None:
        league, player = self.league, self.league.players[period.player]
        league.finished += 1
        player.weights = period.snapshot
        player.periods, player.streak, player.age = player.periods + 1, player.streak + 1, player.age + 1
        review = self._matchmaker.review(league, player, stream(self._config.seed, "review", period.number))
        log.info(
            "%s ends period %d%s%s.",
            player.name,
            period.number,
            ", is frozen" * review.freeze,
            ", and restarts" * review.restart,
        )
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
                    f"The matchmaker restarts {player.name} from {source.name}, which has never learned here."
                )
            league.inherit(player, source)
            player.weights = source.weights if source else None
            player.parent = (source.name if source.frozen else source.parent) if source else None
            player.streak = player.age = player.tenure = 0
        if review.settings is not None:
            player.settings = checked(self._config, review.settings)

    def _assign(self) -> None:
        """Gives each idle group a period, unless duels come first. It is saved before anyone is told."""
        league, goal = self.league, self._config.stop.periods or math.inf
        self.duels = [
            (entrant(one), entrant(other)) for one, other in self._matchmaker.duels(league)[:_MAX_DUELS]
        ]
        for group in [] if self.duels else self._config.groups:
            # The first player is the one that is evaluated, which happens on the first group.
            busy = {period.player for period in league.periods.values()}
            idle = [one for one in league.learners[group != MAIN_GROUP :] if one.name not in busy]
            is_free = group not in league.periods and group not in self._retired
            if is_free and idle and league.finished + len(league.periods) < goal:
                player = self._matchmaker.next_learner(league, idle)
                league.begun += 1
                if league.tenures.get(group) != player.tenure:  # the group does not hold its weights
                    league.tenures[group] = player.tenure = league.begun
                league.periods[group] = Period(
                    number=league.begun,
                    player=player.name,
                    tenure=player.tenure,
                    weights=player.weights,
                    settings=player.settings,
                    snapshot=f"{player.name}-{player.periods + 1}",
                )
        self._lineups_at = 0.0
        self.save()

    def lineups(self, now: float) -> Mapping[str, Lineup]:
        """For each group. One that is between periods keeps its last."""
        if not self._lineups_at or now >= self._lineups_at:
            self._lineups_at = now + _LINEUP_SECONDS
            for group, period in self.league.periods.items():
                self._lineups[group] = Lineup(period.player, period.tenure, self._opponents(period.player))
        if not self._is_saved and now >= self._save_at:
            self._save_at = now + _SAVE_SECONDS
            self.save()
        return self._lineups

    def _opponents(self, name: str) -> list[Entrant]:
        players = self.league.players
        chances = self._matchmaker.opponents(self.league, players[name])
        is_sound = isinstance(chances, Mapping) and chances.keys() <= players.keys()
        if not (
            is_sound
            and all(0 <= one < math.inf for one in chances.values())
            and (total := sum(chances.values()))
        ):
            raise InputError(
                f"{self._settings.matchmaker}'s opponents() returned {chances!r:.200}. It must map "
                "the names of "
                "players to chances, of which one at least is above 0."
            )
        return [entrant(players[other], float(chance / total)) for other, chance in chances.items() if chance]

    def save(self) -> None:
        if self._path and self._fence:
            self._fence.write(self._path, msgspec.json.encode(self.league))
        self._is_saved = True


def try_league(config: Config) -> None:
    """Has the matchmaker enrol the players, and choose their first opponents."""
    if config.league:
        Desk(config).lineups(0.0)
