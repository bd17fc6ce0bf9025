"""Holds the two-step game of QMIX's paper (Rashid et al., 2018, section 5) as a PettingZoo parallel env."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

# By state, then by the two agents' actions. State 0 is the first step.
PAYOFFS = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], float)


class TwoStepGame(ParallelEnv):
    """The first agent's first action chooses the matrix that both then play for a shared reward."""

    metadata = {"name": "two_step"}  # noqa: RUF012
    possible_agents = ("first", "second")
    state_space = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return self._state

    def reset(self, seed=None, options=None):
        self.agents, self._state = list(self.possible_agents), 0
        return self._each(0), self._each({})

    def step(self, actions):
        reward, is_over = PAYOFFS[self._state, actions["first"], actions["second"]], self._state > 0
        if is_over:
            self.agents = []
        else:
            self._state = 1 + int(actions["first"])
        return tuple(map(self._each, (self._state, reward, is_over, False, {})))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)
