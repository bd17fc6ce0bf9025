"""This module holds CartPole with its velocities hidden, so that a policy needs memory."""

import gymnasium
from gymnasium import spaces


def make() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    whole = env.observation_space
    positions = spaces.Box(whole.low[::2], whole.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], positions)
