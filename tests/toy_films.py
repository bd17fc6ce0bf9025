"""An env whose pictures show what was done to it, and whose renderer can break."""

import os
import signal
import threading

import gymnasium
import numpy as np
from gymnasium import spaces


class Reel(gymnasium.Env):
    """Its picture brightens with each step. Its pay depends on all that any copy in the process has done."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    calls = 0

    def __init__(self, length=4, renderer="works", render_mode=None):
        self.length, self.renderer = length, renderer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps, Reel.calls = self.steps + 1, Reel.calls + 1
        reward = action + np.random.random() + Reel.calls / 1000
        return np.float32([self.np_random.random()]), reward, self.steps == self.length, False, {}

    def render(self):
        if self.renderer == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.renderer == "hangs":
            threading.Event().wait()
        return np.full((33, 48, 3), min(255, 50 * self.steps), np.uint8)
