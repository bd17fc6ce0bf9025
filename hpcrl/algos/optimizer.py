"""Adam over one flat buffer, with the gradient averaged over ranks."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Ranks(Protocol):
    """The ranks that learn together. All must make the same calls in the same order."""

    rank: int
    size: int

    def sum(self, values: np.ndarray) -> np.ndarray: ...

    def max(self, values: np.ndarray) -> np.ndarray: ...

    def sum_in_place(self, buffer: Tensor) -> None: ...


class Optimizer:
    """Makes the parameters views of one buffer, so that a step is one allreduce and one fused kernel."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], ranks: Ranks, *, max_grad_norm: float | None, epsilon: float
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._ranks = ranks
        self._max_grad_norm = max_grad_norm
        self._epsilon = epsilon
        size = sum(parameter.numel() for parameter in self._parameters)
        self._weights = torch.empty(size, device=self._parameters[0].device)
        self._message = self._weights.new_zeros(size + 1)  # the gradient, then its number of samples
        self.gradient = self._message[:-1]
        self._gradients = self._views(self._message)
        for parameter, view in zip(self._parameters, self._views(self._weights), strict=True):
            parameter.data = view.copy_(parameter.data)
        self.state = {
            "steps": self._weights.new_zeros(()),
            "mean": torch.zeros_like(self._weights),
            "square": torch.zeros_like(self._weights),
        }

    def _views(self, flat: Tensor) -> list[Tensor]:
        views, offset = [], 0
        for parameter in self._parameters:
            views.append(flat.as_strided(parameter.shape, parameter.stride(), offset))
            offset += parameter.numel()
        return views

    def step(self, loss: Tensor | None, samples: int, learning_rate: float) -> None:
        """Descends the mean loss over all ranks' samples. `loss` is the mean over this rank's, if any."""
        if loss is None:
            self.gradient.zero_()
        else:
            weighted = loss * samples if self._ranks.size > 1 else loss
            gradients = torch.autograd.grad(weighted, self._parameters, materialize_grads=True)
            torch._foreach_copy_(self._gradients, gradients)
        if self._ranks.size > 1:
            self._message[-1:].fill_(samples)
            self._ranks.sum_in_place(self._message)
            self.gradient /= self._message[-1].clamp(min=1)
        if self._max_grad_norm is not None:
            self.gradient *= (self._max_grad_norm / self.gradient.dot(self.gradient).sqrt()).clamp(max=1)
        # The function, because building torch.optim.Adam imports the compiler, which takes seconds.
        adam(
            [self._weights],
            [self.gradient],
            [self.state["mean"]],
            [self.state["square"]],
            [],
            [self.state["steps"]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=self._epsilon,
            maximize=False,
        )
