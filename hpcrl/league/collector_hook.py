"""The collectors' side of a league."""

from pathlib import Path

from hpcrl.comm.messages import Settings, Stats
from hpcrl.config import Config
from hpcrl.envs import Step
from hpcrl.envs.base import Match
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.fielding import Fielding
from hpcrl.runtime.collector.collector import Collector, CollectorHook


class MatchHook(CollectorHook):
    """Fields the lineup that comes with a lease, and sends the results of the matches with the unrolls."""

    def __init__(self, config: Config, envs: MatchEnv, code: Path) -> None:
        # The collector's `fetch` is replaced at each attempt of the learners.
        self._fielding = Fielding(config, envs, code, lambda name: self._collector.fetch(name))

    def on_discard(self, collector: Collector) -> None:
        """Restarts all matches and drops unreported results, which belong to the previous weights."""
        collector.rollout.restart(new_episodes=True)
        self._collector = collector
        self._matches: list[Match] = []

    def on_settings(self, collector: Collector, settings: Settings) -> None:
        if self._fielding.on_settings(settings, collector.policy):
            collector.drop_steps()

    def on_step(self, result: Step) -> None:
        self._matches += [episode.match for episode in result.episodes if episode.match]

    def add_stats(self, stats: Stats) -> None:
        self._fielding.add_results(stats, self._matches)
        self._matches = []
