"""Implements hindsight experience replay (Andrychowicz et al., 2017), as transitions leave the replay."""

import dataclasses
import math
import zlib

import numpy as np

from hpcrl.config.algos.transitions import HindsightConfig
from hpcrl.core.errors import InputError
from hpcrl.core.seeds import stream
from hpcrl.envs.goal_fields import Goals, goal_fields
from hpcrl.envs.goals import GoalRules, nudged
from hpcrl.replay import PackedUnrolls, Transitions
from hpcrl.spaces.teams import ACTIVE

KEPT_REWARDS = 1024


class Hindsight:
    """Gives a share of the transitions a goal that their episode achieved, with that goal's reward.

    An unroll overlaps the next by `hindsight_steps` - 1, so each step sees that far ahead within its own.
    In a team, each agent gets the goal that it achieved at one and the same later step.
    """

    def __init__(self, algo: HindsightConfig, rules: GoalRules, seed: int) -> None:
        self._algo, self._rules, self._seed, self._steps = algo, rules, seed, horizon_of(algo)
        self._infers_ends = algo.hindsight_infers_ends and not rules.knows_ends
        self._best_going_on = -math.inf  # the best reward for a real goal, of a step that did not terminate
        self._ending = np.zeros(0, np.float32)  # better ones of steps that did, in ascending order

    def observe(self, unrolls: PackedUnrolls, steps: int) -> None:
        """Learns from the first `steps` steps of new unrolls whether reaching a goal ends an episode."""
        if not self._infers_ends:
            return
        rows, times = np.divmod(np.arange(len(unrolls) * steps), steps)
        before, after = (_goals(unrolls, rows, times, after=side) for side in (False, True))
        terminated = unrolls.steps["terminated"][rows, times]
        # A near miss that rounding turns into a hit would hide for good that hits end episodes.
        desired = nudged(after.desired, after.achieved, ~terminated)
        reward = self._rules.rewards(Goals(after.achieved, desired, before.active)).sum(1)
        is_unknown = self._rules.lacks_outcome(before, after, terminated)
        reward = np.where(is_unknown, unrolls.steps["reward"][rows, times].sum(1), reward)
        self._best_going_on = reward[~terminated].max(initial=self._best_going_on)
        ending = np.union1d(self._ending, reward[terminated])
        ending = ending[ending > self._best_going_on]
        self._ending = ending[:: 1 + len(ending) // KEPT_REWARDS]

    def __call__(
        self, ring: PackedUnrolls, rows: np.ndarray, times: np.ndarray, drawn: Transitions
    ) -> Transitions:
        # Seeded by the draw, which is random itself, as a prefetching thread must not share a generator.
        rng = stream(self._seed, "hindsight", zlib.crc32(np.stack([rows, times]).tobytes()))
        ended = ring.steps["terminated"][rows, times] | ring.steps["truncated"][rows, times]
        before, after = Goals.of(drawn.observation), Goals.of(drawn.next_observation)
        is_unknown = self._rules.lacks_outcome(before, after, ended)
        changed = np.flatnonzero((rng.random(len(rows)) < self._algo.hindsight_share) & ~is_unknown)
        if not len(changed):
            return drawn
        rows, times = rows[changed], times[changed]
        last = ring.ends.n_step_span(rows, times, self._steps, 1.0).last
        when = rng.integers(times, last + 1) if self._algo.hindsight == "future" else last
        goals = after._replace(active=before.active).take(changed)
        goals = goals.aiming_at(_goals(ring, rows, when, after=True))
        for name, goal in goals.desired_fields(drawn.observation).items():
            drawn.observation[name][changed] = drawn.next_observation[name][changed] = goal
        drawn.reward[changed] = reward = self._rules.rewards(goals)
        ends = self._rules.terminated(goals)
        if goals.active is not None:  # the others go on without an agent whose own episode ends
            drawn.next_observation[ACTIVE][changed] *= ~ends
            ends = ~drawn.next_observation[ACTIVE][changed].any(1)
        # If the best rewards have only ever come with the end of an episode, so they do for a new goal.
        if len(ending := self._ending):
            ends = reward.sum(1) >= ending[0]
        drawn.discount[changed] *= ~ends
        return drawn


def _goals(unrolls: PackedUnrolls, rows: np.ndarray, times: np.ndarray, *, after: bool) -> Goals:
    frames = {name: unrolls.frames[name] for name in goal_fields(unrolls.frames)}
    return Goals.of(dataclasses.replace(unrolls, frames=frames).observations(rows, times, after))


def horizon_of(algo: HindsightConfig) -> int:
    if algo.hindsight_steps is None:
        raise InputError("The env's episodes were not measured at the start. Set algo.hindsight_steps.")
    return algo.hindsight_steps
