"""This module holds the evaluator of a league run."""

import functools
from collections.abc import Iterator

import msgspec

from hpcrl.comm.messages import ControllerEvent, Evaluation, Event, Orders
from hpcrl.core.seeds import stream
from hpcrl.envs import Envs
from hpcrl.league.game_tree import GameTree
from hpcrl.league.match_env import MatchEnv
from hpcrl.league.messages import LEAGUE, Duel, Played, PlayerRef
from hpcrl.league.opponents import Opponents, payoffs, set_eval_opponent
from hpcrl.league.state import Payoff
from hpcrl.runtime.evaluator import Evaluator


class LeagueEvaluator(Evaluator):
    """An evaluator that plays against league.eval_opponent, and also plays duels between frozen players."""

    envs: MatchEnv
    _settled: frozenset[Duel] = frozenset()  # already played, but still listed in the orders

    def _measure(self, envs: Envs, order: Evaluation) -> dict[str, float]:
        set_eval_opponent(envs, self._config, self._actor, self._run.code)
        return super()._measure(envs, order)

    def apply_orders(self, orders: Orders) -> Iterator[Event]:
        """Makes the ordered evaluation, plays each ordered duel once, and yields the results."""
        yield from super().apply_orders(orders)
        wanted = msgspec.convert(orders.controllers.get(LEAGUE, []), list[Duel])
        self._settled = self._settled.intersection(wanted)
        for one, other in [duel for duel in wanted if duel not in self._settled]:
            self._settled |= {(one, other)}
            yield ControllerEvent(LEAGUE, Played(one.name, None, {other.name: self._duel(one, other)}))

    @functools.cached_property
    def _for_duels(self) -> tuple[Opponents, GameTree | None]:
        opponents = Opponents(self._config, self.envs.spec, self._run.code, self._run.read_weights)
        return opponents, GameTree.of(self.envs.matches[0].game)

    def _duel(self, one: PlayerRef, other: PlayerRef) -> Payoff:
        """Returns the payoff of `one` against `other`.

        It is exact if the game tree is small and both policies can be tabulated. Otherwise it is the mean of
        league.duel_matches matches.
        """
        assert self._config.league
        opponents, tree = self._for_duels
        ours, theirs = opponents.actor(one), opponents.actor(other)
        self.envs.keep_alive()
        tables = [table for actor in (ours, theirs) if tree and (table := tree.table(actor)) is not None]
        if tree and len(tables) == 2:
            return tree.payoff(*tables)
        self.envs.set_players(ours, lambda _: (other.name, theirs))
        rng = stream(self._config.seed, f"{one.name} {other.name}")
        matches = [
            episode.match
            for episode in self._play(ours, self.envs, self._config.league.duel_matches, rng)
            if episode.match
        ]
        return payoffs(matches, settled=True).get(other.name, Payoff(settled=True))
