"""Action distributions over a network's outputs.

Sampling is in numpy with the caller's generator: it is several times faster than torch.distributions at
a collector's batch sizes, and owes nothing to global random state.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(nn.Module):
    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Actions [N] by the Gumbel-max trick, and their log-probabilities [N]."""
        action = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        return action, logits[np.arange(len(action)), action] - np.logaddexp.reduce(logits, 1)

    def mode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def forward(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities [N] and entropies [N]."""
        log_probs = logits.log_softmax(1)
        return log_probs.gather(1, action[:, None]).squeeze(1), -(log_probs.exp() * log_probs).sum(1)


class Gaussian(nn.Module):
    """Independent normals around the network's outputs, with a learned deviation for each dimension."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), -0.5))

    def sample(self, mean: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        log_std = self.log_std.detach().numpy()
        noise = rng.standard_normal(mean.shape, np.float32)
        return mean + np.exp(log_std) * noise, (-0.5 * noise**2 - log_std - _LOG_SQRT_2PI).sum(1)

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def forward(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        noise = (action - mean) * (-self.log_std).exp()
        log_prob = (-0.5 * noise.square() - self.log_std - _LOG_SQRT_2PI).sum(1)
        return log_prob, (self.log_std + 0.5 + _LOG_SQRT_2PI).sum().expand(len(mean))
