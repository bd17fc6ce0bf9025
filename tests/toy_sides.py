"""One task in every form that hpcrl takes: choose the side that the goal shows. The best return is 1.

An episode has two steps, and only the second pays. With `hides`, the goal shows only in the first.
"""

from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import hpcrl

BOX = spaces.Box(-1, 1, (1,))
OBSERVATIONS = spaces.Dict(achieved_goal=BOX, desired_goal=BOX, late=BOX, secret=BOX)


def actions(continuous):
    return BOX if continuous else spaces.Discrete(2)


class Sides(gymnasium.Env):
    observation_space = OBSERVATIONS
    pay = 1.0

    def __init__(self, continuous=False, hides=False):
        self.action_space, self.hides = actions(continuous), hides

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.is_late = self.np_random.choice([-1.0, 1.0]), False
        return self._seen(0), {}

    def step(self, action):
        if not self.is_late:
            self.is_late = True
            return self._seen(0), 0.0, False, False, {}
        side = 1.0 if np.sum(action) > 0 else -1.0
        return self._seen(side), self.pay * (side == self.goal), True, False, {}

    def _seen(self, side):
        shown = 0 if self.hides and self.is_late else self.goal
        values = dict(achieved_goal=side, desired_goal=shown, late=self.is_late, secret=self.goal)
        return {name: np.float32([value]) for name, value in values.items()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0] != 0)


class TensorSides:
    single_observation_space = OBSERVATIONS
    pay = 1.0

    def __init__(self, num_envs, device, continuous=False, hides=False):
        self.num_envs, self.device, self.hides = num_envs, device, hides
        self.single_action_space, self.generator = actions(continuous), torch.Generator(device)

    def reset(self, seed=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.goal = 2.0 * torch.randint(2, (self.num_envs, 1), generator=self.generator) - 1
        self.is_late = False
        return self._seen(), {}

    def step(self, action):
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        if not self.is_late:
            self.is_late = True
            return self._seen(), never.float(), never, never, {}
        reward = self.pay * ((action.view(-1, 1) > 0) == (self.goal > 0))
        final = self._seen() | dict(achieved_goal=2.0 * (action.view(-1, 1) > 0) - 1)
        return self.reset()[0], reward, ~never, never, {"final_obs": final}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return ((achieved_goal == desired_goal) & (desired_goal != 0)).float()

    def _seen(self):
        zero = 0 * self.goal
        shown = zero if self.hides and self.is_late else self.goal
        return dict(achieved_goal=zero, desired_goal=shown, late=zero + self.is_late, secret=self.goal)


class TwoSides(ParallelEnv):
    """Two agents, each with a goal and a reward of its own."""

    possible_agents: ClassVar = ["a", "b"]
    metadata: ClassVar = {}
    pay = 1.0
    compute_reward = Sides.compute_reward

    def __init__(self, continuous=False, hides=False):
        self.envs = {agent: Sides(continuous, hides) for agent in self.possible_agents}

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        seen = {
            agent: self.envs[agent].reset(seed=own)[0] for agent, own in zip(self.agents, seeds, strict=True)
        }
        return seen, {agent: {} for agent in self.agents}

    def step(self, moves):
        results = {agent: self.envs[agent].step(move) for agent, move in moves.items()}
        seen, rewards, *rest = ({agent: result[i] for agent, result in results.items()} for i in range(5))
        self.agents = [agent for agent in self.agents if not rest[0][agent]]
        return seen, {agent: self.pay * reward for agent, reward in rewards.items()}, *rest


class Enabling(hpcrl.Callback):
    """The config's own learning rate is too small to learn with."""

    def on_start(self, run):
        run.set("algo.learning_rate", 3e-3)
        if not run.get("algo").datasets():
            run.set_env(pay=2.0)
