"""Your network goes here. It maps a batch of observations to features, and hpcrl adds the heads."""

from gymnasium import spaces
from torch import nn


def make_encoder(observation_space: spaces.Box, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(observation_space.shape[0], width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    )
