"""Implements hindsight experience replay (Andrychowicz et al., 2017), as transitions leave the replay."""

import dataclasses
import zlib

import numpy as np

from hpcrl.config import Config
from hpcrl.config.algos.transitions import ACHIEVED, DESIRED, TransitionConfig, with_hindsight
from hpcrl.core.seeds import stream
from hpcrl.envs.goals import GoalRules
from hpcrl.replay import PackedUnrolls, Transitions
from hpcrl.store.code import run_frozen_config


class Hindsight:
    """Gives a share of the transitions a goal that their episode achieved, with that goal's reward.

    An unroll overlaps the next by `hindsight_steps` - 1, so each step sees that far ahead within its own.
    """

    def __init__(self, algo: TransitionConfig, rules: GoalRules, seed: int) -> None:
        self._algo, self._rules, self._seed = algo, rules, seed

    def __call__(
        self, ring: PackedUnrolls, rows: np.ndarray, times: np.ndarray, drawn: Transitions
    ) -> Transitions:
        # Seeded by the draw, which is random itself, as a prefetching thread must not share a generator.
        rng = stream(self._seed, "hindsight", zlib.crc32(np.stack([rows, times]).tobytes()))
        changed = np.flatnonzero(rng.random(len(rows)) < self._algo.hindsight_share)
        if not len(changed):
            return drawn
        rows, times = rows[changed], times[changed]
        last = ring.ends.n_step_span(rows, times, self._algo.hindsight_steps, 1.0).last
        when = rng.integers(times, last + 1) if self._algo.hindsight == "future" else last
        goals = dataclasses.replace(ring, frames={ACHIEVED: ring.frames[ACHIEVED]})
        goal = goals.observations(rows, when, after=True)[ACHIEVED]
        achieved = drawn.next_observation[ACHIEVED][changed]
        drawn.observation[DESIRED][changed] = drawn.next_observation[DESIRED][changed] = goal
        drawn.reward[changed] = self._rules.rewards(achieved, goal)
        drawn.discount[changed] *= ~self._rules.terminated(achieved, goal)
        return drawn


def make_hindsight(config: Config) -> Hindsight | None:
    if not (algo := with_hindsight(config.algo)):
        return None
    run_frozen_config()
    return Hindsight(algo, GoalRules(config.env), config.seed)
