"""Hindsight for a replay on the device. It relabels by the rules of `Hindsight`, with no wait for a GPU."""

import math

import torch
from torch import Tensor

from hpcrl.config.algos.transitions import HindsightConfig
from hpcrl.core.seeds import stream
from hpcrl.envs import Spec
from hpcrl.envs.goal_fields import Goals, goal_fields
from hpcrl.envs.goals import ROUNDING, GoalRules
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.learning.hindsight import KEPT_REWARDS, horizon_of
from hpcrl.learning.unrolls import Unrolls, n_step_span, where_rows
from hpcrl.models import to_device
from hpcrl.replay import Transitions
from hpcrl.spaces.teams import ACTIVE

_RANDOM_ROWS = 65_537  # a prime


class DeviceHindsight:
    """Gives a share of the transitions a goal that their episode achieved, with that goal's reward."""

    def __init__(
        self, algo: HindsightConfig, rules: GoalRules, spec: Spec, seed: int, device: torch.device
    ) -> None:
        self._algo = algo
        self._fields = goal_fields(spec.fields)
        self._rules = rules
        self._ahead = torch.arange(horizon_of(algo), device=device)
        self._random = to_device(stream(seed, "hindsight").random((_RANDOM_ROWS, 2)), device)
        self._infers_ends = algo.hindsight_infers_ends and not rules.knows_ends
        # The best reward for a real goal, of a step that did not terminate.
        self._best_going_on = torch.full((), -math.inf, device=device)
        # Better ones of steps that did, in ascending order. All are infinite if there is none.
        self._ending = torch.full((KEPT_REWARDS,), math.inf, device=device)

    def observe(self, unrolls: Unrolls, steps: int) -> None:
        """Learns from the first `steps` steps of new unrolls whether reaching a goal ends an episode."""
        if not self._infers_ends:
            return

        def goals(*, after: bool) -> Goals:
            every = unrolls.observations.every(after=after, fields=self._fields)
            by_unroll = {name: field.unflatten(0, (len(unrolls), -1)) for name, field in every.items()}
            return Goals.of({name: field[:, :steps].flatten(0, 1) for name, field in by_unroll.items()})

        before, after = goals(after=False), goals(after=True)
        achieved, desired, _ = after
        terminated = unrolls.steps["terminated"][:, :steps].flatten()
        if desired.is_floating_point():
            # A near miss that rounding turns into a hit would hide for good that hits end episodes.
            away = ROUNDING * desired.abs().maximum(achieved.abs()) * (desired - achieved).sign()
            desired = where_rows(terminated, desired, desired + away)
        reward = self._rules.rewards(Goals(achieved, desired, before.active)).sum(1)
        is_unknown = self._rules.lacks_outcome(before, after, terminated)
        reward = torch.where(is_unknown, unrolls.steps["reward"][:, :steps].sum(2).flatten(), reward)
        self._best_going_on = self._best_going_on.maximum(reward.masked_fill(terminated, -math.inf).max())
        ending = torch.cat([self._ending, reward.masked_fill(~terminated, math.inf)])
        ending = ending.masked_fill(ending <= self._best_going_on, math.inf).sort().values
        last = (ending.isfinite().sum() - 1).clamp(min=0)
        self._ending = ending[torch.arange(KEPT_REWARDS, device=last.device) * last // (KEPT_REWARDS - 1)]

    def _chances(self, cells: Tensor) -> Tensor:
        """Returns two uniform numbers for each cell, [2, N].

        The draw, which is random itself, picks them, as a prefetching thread must not share a generator.
        """
        order = torch.arange(1, len(cells) + 1, device=cells.device)
        start = (cells * order % _RANDOM_ROWS).sum()
        return self._random[(start + order) % _RANDOM_ROWS].T

    def __call__(self, storage: DeviceStorage, cells: Tensor, drawn: Transitions) -> Transitions:
        whether, how_far = self._chances(cells)
        covered = cells[:, None] + self._ahead
        left = n_step_span(
            storage.steps["terminated"][covered], storage.steps["truncated"][covered], 1.0
        ).steps
        later = (how_far * left).long() if self._algo.hindsight == "future" else left - 1
        before, after = Goals.of(drawn.observation), Goals.of(drawn.next_observation)
        reached = Goals.of(storage.following(cells + later, self._fields))
        goals = after._replace(active=before.active).aiming_at(reached)
        ended = storage.steps["terminated"][cells] | storage.steps["truncated"][cells]
        is_unknown = self._rules.lacks_outcome(before, after, ended)
        is_changed = (whether < self._algo.hindsight_share) & ~is_unknown
        reward, ends = self._rules.rewards(goals), self._rules.terminated(goals)
        if goals.active is not None:  # the others go on without an agent whose own episode ends
            drawn.next_observation[ACTIVE] = drawn.next_observation[ACTIVE] * ~(ends & is_changed[:, None])
            ends = ~drawn.next_observation[ACTIVE].any(1)
        # If the best rewards have only ever come with the end of an episode, so they do for a new goal.
        ends = ends | (reward.sum(1) >= self._ending[0])
        for observation in drawn.observation, drawn.next_observation:
            for name, goal in goals.desired_fields(observation).items():
                observation[name] = where_rows(
                    is_changed, goal.to(observation[name].dtype), observation[name]
                )
        return drawn._replace(
            reward=where_rows(is_changed, reward, drawn.reward),
            discount=drawn.discount * ~(is_changed & ends),
        )
