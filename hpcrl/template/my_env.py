"""This file holds an example env. Replace it with your simulator, which may be any Gymnasium env."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """A corridor to walk left or right in. Reaching the right end pays 1, and each other step costs 0.01."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.observation_space = spaces.Box(0, 1, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.metadata = dict(render_modes=["rgb_array"], render_fps=4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = max(0, self.position + (1 if action else -1))
        self.steps += 1
        reached, out_of_time = self.position == self.length, self.steps == 10 * self.length
        info = {"reached_goal": reached} if reached or out_of_time else {}
        return self._observe(), 1.0 if reached else -0.01, reached, out_of_time, info

    def render(self) -> np.ndarray:
        """Returns an RGB picture, [height, width, 3]. Only videos need it."""
        cells = np.full((1, self.length + 1, 3), 255, np.uint8)
        cells[0, self.length] = (0, 160, 0)  # the goal
        cells[0, self.position] = (0, 0, 0)
        return cells.repeat(32, axis=0).repeat(32, axis=1)

    def _observe(self) -> np.ndarray:
        return np.array([self.position / self.length], np.float32)
