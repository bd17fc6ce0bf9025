"""Turns a league's players into actors, and finished matches into payoffs."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from hpcrl.agents import initial, rebuilt, require_spaces
from hpcrl.algos.actors import NetworkActor
from hpcrl.comm.messages import Entrant, Lineup
from hpcrl.config import Config
from hpcrl.envs import Spec
from hpcrl.envs.acting import Actor, script_actor
from hpcrl.envs.base import Match
from hpcrl.league.arena import Draw
from hpcrl.league.state import Payoff

_LOAD_SECONDS = 0.1  # between two draws that may each load a snapshot


class Cast:
    """Keeps the latest so many. One that has left the cache lives on only while a match needs it."""

    def __init__(self, config: Config, spec: Spec, code: Path, fetch: Callable[[str], bytes]) -> None:
        """`fetch` gives the weights file of a name in the pool."""
        assert config.league
        self._config, self._spec, self._code, self._fetch = config, spec, code, fetch
        self._size = config.league.cache_size
        self._cached = functools.lru_cache(self._size)(self._make)

    def actor(self, entrant: Entrant) -> Actor:
        return self._cached(entrant.weights, entrant.script)

    def _make(self, weights: str | None, script: str | None) -> Actor:
        if script:
            return script_actor(script, self._spec, "an opponent")
        algorithm = (
            rebuilt(self._fetch(weights)) if weights else initial(self._config, self._spec, self._code)
        )
        require_spaces(algorithm.spec, self._spec, str(weights))
        # Chance is part of a policy that has a distribution, but only noise to one that has learned values.
        return NetworkActor(algorithm, greedy=not hasattr(algorithm.model, "distribution"))

    def draw(self, lineup: Lineup, itself: Actor) -> Draw:
        """Among more opponents than the cache holds, quick matches share a changing sample of them."""
        bounds, is_large = (
            np.cumsum([one.chance for one in lineup.opponents]),
            len(lineup.opponents) > self._size,
        )
        drawn: dict[int, Entrant] = {}
        drawn_at = 0.0

        def draw(rng: np.random.Generator) -> tuple[str, Actor]:
            nonlocal drawn_at
            place = int(rng.integers(self._size)) if is_large else 0
            if not is_large or place not in drawn or time.monotonic() > drawn_at + _LOAD_SECONDS:
                drawn_at = time.monotonic()
                drawn[place] = lineup.opponents[bounds.searchsorted(rng.random() * bounds[-1])]
            one = drawn[place]
            return one.name, itself if one.name == lineup.player else self.actor(one)

        return draw


def payoffs(matches: Iterable[Match], *, settled: bool = False) -> dict[str, Payoff]:
    """By opponent."""
    results = defaultdict(list)
    for match in matches:
        results[match.opponent].append((match.outcome, match.margin))
    means = {name: (len(each), *np.mean(each, 0).tolist()) for name, each in results.items()}
    return {name: Payoff(n, n, outcome, margin, settled) for name, (n, outcome, margin) in means.items()}
