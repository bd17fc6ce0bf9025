"""Envs and algorithms with which the right curve and the right score are known."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np

from hpcrl.algos.dqn import DQN


class Lottery(gymnasium.Env):
    """One step, which pays the action times `pay`, plus noise. With `pay` at 0, every policy is worth 0."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=0.0, noise=1.0):
        self.pay, self.noise = pay, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = self.pay * action + self.noise * self.np_random.standard_normal()
        return np.ones(1, np.float32), reward, True, False, {}


class Gated(Lottery):
    """With `is_gated`, an episode starts only once the file `gate` exists."""

    def __init__(self, gate, is_gated=False):
        super().__init__()
        self.gate, self.is_gated = Path(gate), is_gated

    def reset(self, *, seed=None, options=None):
        while self.is_gated and not self.gate.exists():
            time.sleep(0.05)
        return super().reset(seed=seed)


class Interrupted(DQN):
    """It gets SIGTERM after the update that the variable INTERRUPT_AT names, and then reports at once."""

    def learn(self, unrolls, trainer):
        for metrics in super().learn(unrolls, trainer):
            if os.environ.get("INTERRUPT_AT") == str(trainer.updates):
                os.kill(os.getpid(), signal.SIGTERM)
            yield metrics
