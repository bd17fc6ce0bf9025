"""Implements hindsight experience replay (Andrychowicz et al., 2017), as transitions leave the replay."""

import dataclasses
import math
import zlib

import numpy as np

from hpcrl.config.algos.transitions import ACHIEVED, DESIRED, TransitionConfig
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import stream
from hpcrl.envs.goals import GoalRules, nudged
from hpcrl.replay import PackedUnrolls, Transitions

KEPT_REWARDS = 1024


class Hindsight:
    """Gives a share of the transitions a goal that their episode achieved, with that goal's reward.

    An unroll overlaps the next by `hindsight_steps` - 1, so each step sees that far ahead within its own.
    """

    def __init__(self, algo: TransitionConfig, rules: GoalRules, seed: int) -> None:
        self._algo, self._rules, self._seed, self._steps = algo, rules, seed, horizon_of(algo)
        self._infers_ends = algo.hindsight_infers_ends and not rules.knows_ends
        self._best_going_on = -math.inf  # the best reward for a real goal, of a step that did not terminate
        self._ending = np.zeros(0, np.float32)  # better ones of steps that did, in ascending order

    def observe(self, unrolls: PackedUnrolls, steps: int) -> None:
        """Learns from the first `steps` steps of new unrolls whether reaching a goal ends an episode."""
        if not self._infers_ends:
            return
        rows, times = np.divmod(np.arange(len(unrolls) * steps), steps)
        frames = {name: unrolls.frames[name] for name in (ACHIEVED, DESIRED)}
        before, goals = (
            dataclasses.replace(unrolls, frames=frames).observations(rows, times, after)
            for after in (False, True)
        )
        achieved, terminated = goals[ACHIEVED], unrolls.steps["terminated"][rows, times]
        # A near miss that rounding turns into a hit would hide for good that hits end episodes.
        reward = self._rules.rewards(achieved, nudged(goals[DESIRED], achieved, ~terminated)).sum(1)
        is_unknown = self._rules.lacks_outcome(before[ACHIEVED], achieved, terminated)
        reward = np.where(is_unknown, unrolls.steps["reward"][rows, times].sum(1), reward)
        self._best_going_on = reward[~terminated].max(initial=self._best_going_on)
        ending = np.union1d(self._ending, reward[terminated])
        ending = ending[ending > self._best_going_on]
        self._ending = ending[:: 1 + len(ending) // KEPT_REWARDS]

    def _ends(self, achieved: np.ndarray, goal: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """If the best rewards have only ever come with the end of an episode, so they do for a new goal."""
        if len(ending := self._ending):
            return reward.sum(1) >= ending[0]
        return self._rules.terminated(achieved, goal)

    def __call__(
        self, ring: PackedUnrolls, rows: np.ndarray, times: np.ndarray, drawn: Transitions
    ) -> Transitions:
        # Seeded by the draw, which is random itself, as a prefetching thread must not share a generator.
        rng = stream(self._seed, "hindsight", zlib.crc32(np.stack([rows, times]).tobytes()))
        ended = ring.steps["terminated"][rows, times] | ring.steps["truncated"][rows, times]
        is_unknown = self._rules.lacks_outcome(
            drawn.observation[ACHIEVED], drawn.next_observation[ACHIEVED], ended
        )
        changed = np.flatnonzero((rng.random(len(rows)) < self._algo.hindsight_share) & ~is_unknown)
        if not len(changed):
            return drawn
        rows, times = rows[changed], times[changed]
        last = ring.ends.n_step_span(rows, times, self._steps, 1.0).last
        when = rng.integers(times, last + 1) if self._algo.hindsight == "future" else last
        goals = dataclasses.replace(ring, frames={ACHIEVED: ring.frames[ACHIEVED]})
        goal = goals.observations(rows, when, after=True)[ACHIEVED]
        achieved = drawn.next_observation[ACHIEVED][changed]
        drawn.observation[DESIRED][changed] = drawn.next_observation[DESIRED][changed] = goal
        drawn.reward[changed] = reward = self._rules.rewards(achieved, goal)
        drawn.discount[changed] *= ~self._ends(achieved, goal, reward)
        return drawn


def horizon_of(algo: TransitionConfig) -> int:
    if algo.hindsight_steps is None:
        raise InputError("The env's episodes were not measured at the start. Set algo.hindsight_steps.")
    return algo.hindsight_steps
