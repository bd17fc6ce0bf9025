"""Adam over one flat buffer, with the gradient averaged over ranks."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Ranks(Protocol):
    """The ranks that learn together. All must make the same calls in the same order."""

    rank: int
    size: int
    start_sum: Callable[[Tensor], Callable[[], object]] | None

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
        self.max_grad_norm = max_grad_norm
        self._epsilon = epsilon
        size = sum(parameter.numel() for parameter in self._parameters)
        self._weights = torch.empty(size, device=self._parameters[0].device)
        self._message = self._weights.new_zeros(size + 1)  # the gradient, then its number of samples
        self.gradient = self._message[:-1]
        self._gradients = self._views(self._message)
        for parameter, view in zip(self._parameters, self._views(self._weights), strict=True):
            parameter.data = view.copy_(parameter.data)
        start_sum = ranks.start_sum
        self._overlap = (
            _Overlap(self._parameters, self._gradients, self._message, start_sum) if start_sum else None
        )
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
        shared = self._ranks.size > 1
        if shared:
            self._message[-1:].fill_(samples)
        if self._overlap:
            self._overlap.arm()
        if loss is None:
            self.gradient.zero_()
        else:
            weighted = loss * samples if shared else loss
            gradients = torch.autograd.grad(weighted, self._parameters, materialize_grads=True)
            count = self._overlap.first if self._overlap and self._overlap.started else len(gradients)
            if count:
                torch._foreach_copy_(self._gradients[:count], gradients[:count])
        if shared:
            self._overlap.finish() if self._overlap else self._ranks.sum_in_place(self._message)
            self.gradient /= self._message[-1].clamp(min=1)
        if self.max_grad_norm is not None:
            self.gradient *= (self.max_grad_norm / self.gradient.dot(self.gradient).sqrt()).clamp(max=1)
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


class _Overlap:
    """Sums the gradients of the last layers while those of the first are still being computed.

    The last layers begin at the largest one. After a CNN, that is most of the bytes and little of the time.
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        views: list[Tensor],
        message: Tensor,
        start_sum: Callable[[Tensor], Callable[[], object]],
    ) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.first = sizes.index(max(sizes))
        self._head, self._tail = message[: sum(sizes[: self.first])], message[sum(sizes[: self.first]) :]
        self._start_sum = start_sum
        self._expected = len(parameters) - self.first
        self._missing = 0
        self.started: Callable[[], object] | None = None
        for parameter, view in zip(parameters[self.first :], views[self.first :], strict=True):
            parameter.register_hook(functools.partial(self._arrived, view))

    def arm(self) -> None:
        self._missing, self.started = self._expected, None

    def _arrived(self, view: Tensor, gradient: Tensor) -> None:
        if self._missing:
            view.copy_(gradient)
            self._missing -= 1
            if not self._missing:
                self.started = self._start_sum(self._tail)

    def finish(self) -> None:
        """A rank whose loss missed one of the last layers still makes the same sums in the same order."""
        self._missing, waits = 0, [self.started or self._start_sum(self._tail)]
        if len(self._head):
            waits.append(self._start_sum(self._head))
        for wait in waits:
            wait()
