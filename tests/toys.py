"""Envs whose every observation says where it came from, and envs that go wrong on request."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counting(gymnasium.Env):
    """Observes (episode, step) in one reused array. Even episodes terminate; odd ones are truncated."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length
        self.state = np.array([-1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        over, odd = self.state[1] == self.length, self.state[0] % 2 == 1
        return self.state, float(self.state[1]), over and not odd, over and odd, {}


class Slow(gymnasium.Wrapper):
    """CartPole at under 1,000 steps a second, which leaves the cores to Slurm's daemons."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.001)
        return super().step(action)


class Mixed(gymnasium.Env):
    """A tree of observations, and actions that do not start at zero. Repeating the hint pays."""

    observation_space = spaces.Dict(
        hint=spaces.Discrete(2, start=5),
        more=spaces.Tuple([spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Box(-1, 1, (2, 2))]),
    )
    action_space = spaces.Discrete(2, start=5)

    def _observe(self):
        self.hint = 5 + int(self.np_random.integers(2))
        return dict(hint=self.hint, more=(np.zeros((40, 40, 3), np.uint8), np.zeros((2, 2), np.float32)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action == self.hint)
        return self._observe(), reward, True, False, {}


class Faulty(gymnasium.Wrapper):
    """CartPole with a fault: always from its tenth step on, or once each time that a trigger file appears."""

    def __init__(self, fault, trigger=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.trigger, self.steps = fault, trigger, 0

    def _is_due(self):
        self.steps += 1
        if self.trigger is None:
            return self.steps >= 10
        try:
            Path(self.trigger).unlink()
        except FileNotFoundError:
            return False
        return True

    def step(self, action):
        observation, reward, *rest = super().step(action)
        match self._is_due() and self.fault:
            case "raise":
                raise ValueError("the simulator fell over")
            case "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                threading.Event().wait()
            case "jitter":
                time.sleep(random.random() * 0.002)
            case "breakpoint":
                self.fault = None
                breakpoint()
            case "nan reward":
                reward = np.nan
            case "huge reward":
                reward = 1e30
            case "inf observation":
                observation[0] = np.inf
        return observation, reward, *rest
