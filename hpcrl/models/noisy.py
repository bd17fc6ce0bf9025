"""Defines noisy layers (Fortunato et al., 2018), through which a network explores."""

import math

import torch
from torch import Tensor, nn

_INITIAL_DEVIATION = 0.5  # times 1 / sqrt(inputs)


class NoisyLinear(nn.Module):
    """A linear layer whose weights have factorised Gaussian noise of a learned size, while it `is_on`.

    Each row of a batch gets noise of its own, so that envs explore independently.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer, self.is_on = layer, False
        deviation = _INITIAL_DEVIATION / math.sqrt(layer.in_features)
        self.weight_deviation = nn.Parameter(torch.full_like(layer.weight, deviation))
        self.bias_deviation = nn.Parameter(torch.full((layer.out_features,), deviation))

    def forward(self, features: Tensor) -> Tensor:
        mean = self.layer(features)
        if not self.is_on:
            return mean
        noise = nn.functional.linear(features * _factor(features), self.weight_deviation, self.bias_deviation)
        return mean + noise * _factor(mean)


def _factor(like: Tensor) -> Tensor:
    normal = torch.randn_like(like)
    return normal.sign() * normal.abs().sqrt()


def make_noisy(module: nn.Module) -> None:
    """Replaces the module's linear layers by noisy ones, apart from those of its `encoder`."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, NoisyLinear(child))
        elif name != "encoder":
            make_noisy(child)


def set_noise(module: nn.Module, is_on: bool) -> None:
    """Turns the noise of the module's noisy layers on or off. It is off after `make_noisy`."""
    for layer in module.modules():
        if isinstance(layer, NoisyLinear):
            layer.is_on = is_on
