"""Draws the random numbers with which policies explore.

They come from the caller's NumPy generator, so that they are the same on every device. Compiled code cannot
call that, and draws from torch's global generator on the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpcrl.models.state import to_device


def normal_noise(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Returns standard normal noise on the device. Unlike a direct call of `rng`, it can be compiled."""
    if torch.compiler.is_compiling():
        return torch.randn(shape, device=device)
    return to_device(rng.standard_normal(tuple(shape), np.float32), device)


def uniform_noise(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Returns numbers from 0 to 1."""
    if torch.compiler.is_compiling():
        return torch.rand(shape, device=device)
    return to_device(rng.random(tuple(shape)), device)


def gumbel_noise(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        uniform = torch.rand(shape, device=device).clamp(1e-20, 1 - 2**-24)  # so that both logs are finite
        return -(-uniform.log()).log()
    return to_device(rng.gumbel(size=tuple(shape)).astype(np.float32), device)
