"""Implements the bit-flipping task of Andrychowicz et al. (2017), the simplest goal env."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlipping(gymnasium.Env):
    """Each action flips one bit. Matching the goal within `bits` steps pays 1, so the return is success."""

    def __init__(self, bits: int = 15) -> None:
        if not isinstance(bits, int) or bits < 1:
            raise ValueError(f"bits must be a whole number of 1 or more, not {bits!r}")
        self._bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._steps, self._state = 0, self.np_random.integers(2, size=self._bits, dtype=np.int8)
        self._goal = self._state
        while (self._goal == self._state).all():
            self._goal = self.np_random.integers(2, size=self._bits, dtype=np.int8)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        self._state[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._state, self._goal, {}))
        return (
            self._observation(),
            float(success),
            success,
            self._steps >= self._bits,
            {"is_success": success},
        )

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(np.float32)

    def _observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}
