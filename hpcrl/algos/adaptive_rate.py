"""The learning rate of `algo.desired_kl`, which follows how far the updates have moved the policy."""

import torch
from torch import Tensor, nn

_FACTOR = 1.5
_LOWEST = 1e-5
_HIGHEST = 1e-2


class AdaptiveRate(nn.Module):
    """A rate that falls above twice the desired KL divergence, and rises below half of it, as in rsl_rl.

    Its state is buffers, so checkpoints hold it, and an update never waits for a GPU to read it.
    """

    rate: Tensor
    configured: Tensor  # the algo.learning_rate from which it started
    has_stepped: Tensor  # in this iteration

    def __init__(self, desired_kl: float) -> None:
        super().__init__()
        self._desired_kl = desired_kl
        self.register_buffer("rate", torch.zeros(()))
        self.register_buffer("configured", torch.zeros(()))
        self.register_buffer("has_stepped", torch.tensor(False), persistent=False)

    def begin_iteration(self, learning_rate: float) -> None:
        """Starts again from `learning_rate` if that is new, as when a callback or a resume has set it."""
        self.rate.masked_fill_(self.configured != learning_rate, learning_rate)
        self.configured.fill_(learning_rate)
        self.has_stepped.fill_(False)

    def follow(self, kl: Tensor) -> Tensor:
        """Returns the rate for the next step, given the divergence since the iteration began."""
        # A rate that starts beyond a limit must not jump to it, against what the divergence asks for.
        lower = (self.rate / _FACTOR).clamp(min=_LOWEST).minimum(self.rate)
        higher = (self.rate * _FACTOR).clamp(max=_HIGHEST).maximum(self.rate)
        rate = torch.where(kl > 2 * self._desired_kl, lower, self.rate)
        rate = torch.where(kl < self._desired_kl / 2, higher, rate)
        # Before the first step the divergence is only rounding error, which says nothing of the rate.
        rate = torch.where(self.has_stepped, rate, self.rate)
        self.rate.copy_(rate)
        self.has_stepped.fill_(True)
        return rate
