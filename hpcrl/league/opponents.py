"""This module turns a league's players into actors, and finished matches into payoffs."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from hpcrl.config import Config
from hpcrl.envs import Envs, Spec
from hpcrl.envs.base import Match
from hpcrl.games.lineup import Contestant
from hpcrl.games.match_env import MatchEnv
from hpcrl.league.messages import PlayerRef
from hpcrl.league.state import Payoff
from hpcrl.learning.loading import actor_for, from_weights, initial, require_spaces
from hpcrl.learning.network_actor import CPU, NetworkActor
from hpcrl.rollout.actors import Actor, script_actor


class Opponents:
    """A cache of league.cache_size actors. An evicted actor stays in memory only while a match uses it."""

    def __init__(
        self,
        config: Config,
        spec: Spec,
        code: Path,
        fetch: Callable[[str], bytes],
        device: torch.device = CPU,
    ) -> None:
        """Takes `fetch`, which returns the bytes of the weights file with a given name."""
        assert config.league
        self._config = config
        self._spec = spec
        self._code = code
        self._fetch = fetch
        self._device = device
        self._cached = functools.lru_cache(config.league.cache_size)(self._make)

    def actor(self, player_ref: PlayerRef) -> Actor:
        return self._cached(player_ref.weights, player_ref.script)

    def _make(self, weights: str | None, script: str | None) -> Actor:
        if script:
            return script_actor(script, self._spec, "an opponent")
        if weights:
            is_snapshot = "." not in weights  # and not the weights of another run, with another config
            algorithm = from_weights(self._fetch(weights), self._config if is_snapshot else None, self._spec)
        else:
            algorithm = initial(self._config, self._spec, self._code)
        require_spaces(algorithm.spec, self._spec, str(weights))
        # Sampling is part of a stochastic policy, but only exploration noise for a value-based one.
        is_greedy = not hasattr(algorithm.model, "distribution")
        actor = NetworkActor(algorithm, greedy=is_greedy, device=self._device)
        # A NumPy policy and its model refer to each other, so the weights would wait for a full collection.
        weakref.finalize(actor, vars(algorithm.model).pop, "policy", None)
        return actor

    def lineup(self, players: Sequence[PlayerRef]) -> list[Contestant]:
        """Returns the players with their actors, and their chances as shares."""
        return [Contestant(player.name, self.actor(player), player.chance) for player in players]


def set_eval_opponent(envs: Envs, config: Config, actor: Actor, code: Path) -> None:
    """Makes league.eval_opponent the actor's opponent in later matches. Does nothing outside a league."""
    if config.league and isinstance(envs, MatchEnv):
        opponent = actor_for(config.league.eval_opponent, "league.eval_opponent", envs.spec, code)
        envs.set_players(actor, [Contestant("", opponent, 1.0)])


def payoffs(matches: Iterable[Match], *, settled: bool = False) -> dict[str, Payoff]:
    """Returns the mean result against each opponent."""
    results = defaultdict(list)
    for match in matches:
        results[match.opponent].append((match.outcome, match.margin))
    means = {name: (len(each), *np.mean(each, 0).tolist()) for name, each in results.items()}
    return {name: Payoff(n, n, outcome, margin, settled) for name, (n, outcome, margin) in means.items()}
