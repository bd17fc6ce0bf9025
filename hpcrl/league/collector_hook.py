"""The collectors' side of a league."""

from pathlib import Path

import msgspec

from hpcrl.comm.messages import ControllerEvent, Event, Orders
from hpcrl.config import Config
from hpcrl.envs import Step
from hpcrl.envs.base import Match
from hpcrl.league.match_env import MatchEnv
from hpcrl.league.messages import LEAGUE, Matchups, Played
from hpcrl.league.opponents import Opponents, payoffs
from hpcrl.runtime.collector.collector import Collector, CollectorHook


class MatchHook(CollectorHook):
    """Fields the opponents in the controller's orders, and reports the results of the matches."""

    def __init__(self, config: Config, envs: MatchEnv, code: Path) -> None:
        self._config = config
        self._envs = envs
        self._code = code
        self._opponents: Opponents | None = None

    def on_discard(self, collector: Collector) -> None:
        """Restarts all matches and drops unreported results, which belong to the previous weights."""
        collector.rollout.restart(new_episodes=True)
        self._order = None
        self._matchups = Matchups("", 0, [])
        self._matches: list[Match] = []

    def apply_orders(self, collector: Collector, orders: Orders) -> None:
        order = orders.controllers.get(LEAGUE)
        if not order or order is self._order:
            return
        matchups = msgspec.convert(order, Matchups)
        if self._order and matchups.player_version != self._matchups.player_version:
            collector.discard()
        self._order = order
        self._matchups = matchups
        collector.player_version = matchups.player_version
        if not self._opponents:  # `fetch` is replaced at each attempt of the learners
            self._opponents = Opponents(
                self._config, self._envs.spec, self._code, lambda name: collector.fetch(name)
            )
        self._envs.set_players(collector.policy, self._opponents.sampler(matchups, collector.policy))

    def on_step(self, result: Step) -> None:
        self._matches += [episode.match for episode in result.episodes if episode.match]

    def take_events(self) -> list[Event]:
        if not self._matches:
            return []
        played = Played(self._matchups.player, self._matchups.player_version, payoffs(self._matches))
        self._matches = []
        return [ControllerEvent(LEAGUE, played)]
