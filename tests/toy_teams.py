"""Teams whose observations say where they came from."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

OPTIONS = [1, 0, 1]


class Crew(ParallelEnv):
    """`early` dies in the second step, `late` joins after it, and `pilot` has other spaces.

    An agent observes its number and the step, and is paid its number. Odd episodes are truncated.
    """

    possible_agents = ["early", "pilot", "late"]  # noqa: RUF012

    def __init__(self, length=4, steers=False, has_state=True, render_mode=None):
        self.length, self.steers, self.has_state = length, steers, has_state

    def observation_space(self, agent):
        box = spaces.Box(1, np.inf, (2,))
        return spaces.Dict(radar=box) if agent == "pilot" else box

    def action_space(self, agent):
        if agent != "pilot":
            return spaces.Discrete(3)
        return spaces.Box(2, 4, (2,)) if self.steers else spaces.Discrete(2, start=5)

    def state(self):
        return np.array([self.episode, self.steps]) if self.has_state else super().state()

    def reset(self, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 0
        self.agents, self.steps = ["early", "pilot"], 0
        return self._seen(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        for agent, action in actions.items():
            assert action in self.action_space(agent)
            assert agent == "pilot" or OPTIONS[action]
        self.steps += 1
        is_over, is_odd = self.steps == self.length, self.episode % 2 == 1
        terminated = {
            one: (one == "early" and self.steps == 2) or (is_over and not is_odd) for one in actions
        }
        self.agents = [] if is_over else ["early", "pilot"] if self.steps < 2 else ["pilot", "late"]
        observations, infos = self._seen({*actions, *self.agents})
        rewards = {agent: self._number(agent) for agent in actions}
        return observations, rewards, terminated, dict.fromkeys(actions, is_over and is_odd), infos

    def _number(self, agent):
        return 1 + self.possible_agents.index(agent)

    def _seen(self, agents):
        seen = {agent: np.array([self._number(agent), 1 + self.steps], np.float32) for agent in agents}
        infos = {agent: {"number": self._number(agent), "action_mask": OPTIONS} for agent in agents}
        del infos["pilot"]["action_mask"]
        return seen | {"pilot": {"radar": seen["pilot"]}}, infos

    def render(self):
        return np.full((16, 16, 3), 50 * self.steps, np.uint8)


class CountingPair(gymnasium.Env):
    """Two agents in tuples. Both observe (0, step), and are paid 1 and `other`."""

    observation_space = spaces.Tuple([spaces.Box(0, np.inf, (2,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def __init__(self, length=5, other=1.0):
        self.length, self.other = length, other

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return (np.zeros(2),) * 2, {}

    def step(self, action):
        self.steps += 1
        return (np.array([0, self.steps]),) * 2, [1.0, self.other], False, self.steps == self.length, {}


def last_option(observations, action_mask):
    assert all(mask.tolist() == ([1, 1] if one == "pilot" else OPTIONS) for one, mask in action_mask.items())
    return {agent: 6 if agent == "pilot" else 2 for agent in observations}
