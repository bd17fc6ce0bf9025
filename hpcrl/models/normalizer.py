"""Defines `Normalizer`, whose running statistics are stored with the weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

SumOverRanks = Callable[[Tensor], Tensor]


class Normalizer(nn.Module):
    """A module that standardises by the mean and standard deviation of all values seen on any rank.

    The statistics are buffers, so every snapshot and checkpoint has them.
    """

    sums: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.is_frozen = False  # by model.frozen
        self.register_buffer("sums", torch.zeros(3, size, dtype=torch.float64))  # of 1, x and x squared
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def update(self, values: Tensor, sum_over_ranks: SumOverRanks, counted: Tensor | None = None) -> None:
        """Adds `values`, `[N, size]`, or the rows where `counted` is 1. All ranks must call it together.

        Give `trainer.ranks.sum` as `sum_over_ranks`.
        """
        if self.is_frozen:
            return
        values, ones = values.double(), torch.ones_like(values, dtype=torch.float64)
        if counted is not None:
            values, ones = values * counted[:, None], ones * counted[:, None]
        local = torch.stack([ones.sum(0), values.sum(0), values.square().sum(0)])
        self.sums += sum_over_ranks(local.detach()).to(self.sums.device)
        count, total, squares = self.sums[0].clamp(min=1), self.sums[1], self.sums[2]
        self.mean.copy_(total / count)
        self.std.copy_(((squares / count - (total / count).square()).clamp(min=0) + 1e-8).sqrt())

    def reset(self) -> None:
        """Forgets all values, so that it changes nothing."""
        self.sums.zero_()
        self.mean.zero_()
        self.std.fill_(1)

    def forward(self, values: Tensor) -> Tensor:
        """Returns the standardised values."""
        return (values - self.mean) / self.std

    def inverse(self, values: Tensor) -> Tensor:
        """Returns standardised values to their own scale."""
        return values * self.std + self.mean
