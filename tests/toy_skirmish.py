"""A team's task with padded entities, masks, a pointer, agents that die, two rewards and a global state."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

PLAIN, ENEMIES, NUMBERS = 5, 3, 13
STRUCTURE = dict(
    entities=dict(allies="sees_ally", enemies="sees_enemy"),
    action_parts=dict(action=dict(points_at="enemies", plain_options=PLAIN)),
)


def _box(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


class Skirmish(ParallelEnv):
    """Each agent is paid for attacking the weakest enemy that it sees, or for option 4 if it sees none.

    `scout` dies in the second step. The second reward is 1 at the last step.
    """

    possible_agents: ClassVar = ["scout", "left", "right"]
    metadata: ClassVar = {}
    reward_space, state_space = _box(2), _box(72)

    def __init__(self, length=6):
        self.length = length

    def observation_space(self, agent):
        return spaces.Dict(
            own=_box(10),
            allies=_box(2, NUMBERS),
            sees_ally=spaces.MultiBinary(2),
            enemies=_box(ENEMIES, NUMBERS),
            sees_enemy=spaces.MultiBinary(ENEMIES),
            action_mask=spaces.MultiBinary(PLAIN + ENEMIES),
        )

    def action_space(self, agent):
        return spaces.Discrete(PLAIN + ENEMIES)

    def state(self):
        return np.full(72, 100.0 + self.steps, np.float32)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self._look(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.seen[agent]["action_mask"][action] for agent, action in actions.items())
        self.steps += 1
        best, is_over = weakest(self.seen), self.steps == self.length
        rewards = {agent: np.array([actions[agent] == best[agent], is_over], float) for agent in self.agents}
        dead = {agent: is_over or (agent == "scout" and self.steps == 2) for agent in self.agents}
        seen, self.agents = self._look(), [agent for agent in self.agents if not dead[agent]]
        return seen, rewards, dead, dict.fromkeys(dead, False), {agent: {} for agent in dead}

    def _look(self):
        self.seen = {}
        for agent in self.agents:
            in_sight, enemies = self.rng.random(ENEMIES) < 0.7, np.zeros((ENEMIES, NUMBERS))
            enemies[:, 0] = self.rng.permutation(ENEMIES)  # their health
            self.seen[agent] = dict(
                own=np.full(10, self.steps),
                allies=np.ones((2, NUMBERS)),
                sees_ally=np.array([1, len(self.agents) == 3]),
                enemies=enemies,
                sees_enemy=in_sight,
                action_mask=np.array([0, 1, 1, 1, 1, *in_sight]),
            )
        return self.seen


def weakest(observations):
    return {
        agent: PLAIN + np.where(seen["sees_enemy"], seen["enemies"][:, 0], np.inf).argmin()
        if seen["sees_enemy"].any()
        else PLAIN - 1
        for agent, seen in observations.items()
    }
