"""This file holds an example encoder. It maps a batch of observations to features; hpcrl adds the heads."""

from gymnasium import spaces
from torch import nn


def make_encoder(observation_space: spaces.Box, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(observation_space.shape[0], width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    )
