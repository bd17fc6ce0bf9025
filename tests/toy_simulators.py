"""Tensor envs with the habits of GPU simulators."""

import os
import signal
import sys

import numpy as np
import torch
from gymnasium import spaces

STAND_IN = "cpu:0"  # for a GPU: it computes, and its name is not "cpu"


class Timer:
    """Its episodes have 10 steps that pay 1. It keeps their ages as Isaac Lab does, and shows them."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))
    single_action_space = spaces.Box(-1, 1, (1,))
    max_episode_length = 10

    def __init__(self, num_envs, device, pay=1.0):
        self.num_envs, self.device, self.pay = num_envs, device, pay
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(self, seed=None):
        return self.episode_length_buf.zero_()[:, None].float(), {}

    def step(self, action):
        truncated = self.episode_length_buf.add_(1) >= self.max_episode_length
        ages = self.episode_length_buf.mul_(~truncated)[:, None].float()
        reward = torch.full((self.num_envs,), self.pay, device=self.device)
        return ages, reward, torch.zeros_like(truncated), truncated, {"envs": self.num_envs}

    def render(self):
        return np.full((32, 32, 3), 20 * int(self.episode_length_buf[0]), np.uint8)


class Lonely(Timer):
    def __init__(self, num_envs, device, pay=1.0):
        if hasattr(sys, "has_simulator"):  # not in this module, which a process may import several times
            raise RuntimeError("a simulation context already exists")
        sys.has_simulator = True
        print("Starting the simulator.")
        super().__init__(num_envs, device, pay)


class OnGpu(Timer):
    def __init__(self, num_envs, device, pay=1.0):
        if device == "cpu":
            raise RuntimeError("this simulator has no CPU backend")
        super().__init__(num_envs, device, pay)
        self.drawn = torch.rand(4, device=device)


class Possessive(Timer):
    """When it is made and when it is reset, it arranges to exit at once on a signal."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        self._take_signals()

    def _take_signals(self):
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, lambda *_: os._exit(1))

    def reset(self, seed=None):
        self._take_signals()
        return super().reset(seed)


class Course(Timer):
    """A curriculum. It counts all its steps, and pays the count that it had at its reset."""

    def __init__(self, num_envs, device, extra=None):
        super().__init__(num_envs, device)
        self.steps, self.levels, self.extra = 0, torch.zeros(num_envs, device=device), extra

    def reset(self, seed=None):
        self.pay = float(self.steps)
        return super().reset(seed)

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def state_dict(self):
        extra = {"terrain": {"mesh": object()}} if isinstance(self.extra, str) else self.extra
        return {"steps": self.steps, "levels": self.levels, "extra": extra}

    def load_state_dict(self, state):
        self.steps, self.extra = state["steps"], state["extra"]
        self.levels.copy_(state["levels"])


class Hiding:
    """A wrapper that shows only the interface of what it wraps."""

    def __init__(self, env):
        self.num_envs, self.device, self.reset, self.step = env.num_envs, env.device, env.reset, env.step
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


class Tally(Forwarding):
    """A wrapper with a state of its own."""

    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Centred(Forwarding):
    """Subtracts the mean of all the actions so far from the observation."""

    total = count = 0

    def reset(self, seed=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        observation, *others = self.env.step(action)
        self.total, self.count = self.total + action.mean(), self.count + 1
        return observation - self.total / self.count, *others
