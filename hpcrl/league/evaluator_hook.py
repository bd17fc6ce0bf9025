"""The evaluator's side of a league."""

import functools
from collections.abc import Iterator

import msgspec

from hpcrl.comm.messages import ControllerEvent, Event, Orders
from hpcrl.config import Config
from hpcrl.core.seeds import stream
from hpcrl.envs import Envs
from hpcrl.games.lineup import Contestant
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.game_tree import GameTree
from hpcrl.league.messages import LEAGUE, Duel, Played, PlayerRef
from hpcrl.league.opponents import Opponents, payoffs, set_eval_opponent
from hpcrl.league.state import Payoff
from hpcrl.rollout.actors import Actor
from hpcrl.rollout.episodes import play_episodes
from hpcrl.runtime.evaluator import EvaluatorHook
from hpcrl.store.rundir import RunDir


class DuelHook(EvaluatorHook):
    """Seats league.eval_opponent in evaluations, and plays duels between frozen players."""

    def __init__(self, config: Config, envs: MatchEnv, run: RunDir) -> None:
        self._config = config
        self._envs = envs
        self._run = run
        self._settled: frozenset[Duel] = frozenset()  # already played, but still listed in the orders

    def before_playing(self, envs: Envs, actor: Actor) -> None:
        set_eval_opponent(envs, self._config, actor, self._run.code)

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Plays each ordered duel once, and yields the results."""
        wanted = msgspec.convert(orders.controllers.get(LEAGUE, []), list[Duel])
        self._settled = self._settled.intersection(wanted)
        for one, other in [duel for duel in wanted if duel not in self._settled]:
            self._settled |= {(one, other)}
            yield ControllerEvent(LEAGUE, Played(one.name, None, {other.name: self._duel(one, other)}))

    @functools.cached_property
    def _for_duels(self) -> tuple[Opponents, GameTree | None]:
        opponents = Opponents(self._config, self._envs.spec, self._run.code, self._run.read_weights)
        return opponents, GameTree.of(self._envs.games, self._config.env)

    def _duel(self, one: PlayerRef, other: PlayerRef) -> Payoff:
        """Returns the payoff of `one` against `other`.

        It is exact if the game tree is small and both policies can be tabulated. Otherwise it is the mean of
        league.duel_matches matches.
        """
        assert self._config.league
        opponents, tree = self._for_duels
        ours, theirs = opponents.actor(one), opponents.actor(other)
        self._envs.keep_alive()
        tables = [table for actor in (ours, theirs) if tree and (table := tree.table(actor)) is not None]
        if tree and len(tables) == 2:
            return tree.payoff(*tables)
        self._envs.set_players(ours, [Contestant(other.name, theirs, 1.0)])
        rng = stream(self._config.seed, f"{one.name} {other.name}")
        count, max_steps = self._config.league.duel_matches, self._config.eval.max_episode_steps
        episodes = play_episodes(ours, self._envs, rng, episodes=count, max_steps=max_steps)
        matches = [episode.match for episode in episodes if episode.match]
        return payoffs(matches, settled=True).get(other.name, Payoff(settled=True))
