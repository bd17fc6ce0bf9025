"""Implements the optimiser of `Trainer.make_optimizer`, which averages the gradient over the ranks."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from hpcrl.algos.compiler import outside_graph
from hpcrl.algos.update_rules import FusedAdam, make_rule, used_mask, views
from hpcrl.comm.collective import Collective
from hpcrl.config.algo_base import OptimizerSettings


class Optimizer:
    """An optimiser that keeps its gradient in one flat buffer, for a fast allreduce, and clips the mean.

    Its `rule` then changes the parameters. They keep their own storage, so several optimisers can share them.
    As in torch, a parameter that no loss depends on is not stepped.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        ranks: Collective,
        *,
        max_grad_norm: float | None,
        epsilon: float,
        settings: OptimizerSettings,
        weight_decay: float | None = None,
        decays: bool = True,
    ) -> None:
        self.parameters = list(dict.fromkeys(one for one in parameters if one.requires_grad))
        self._ranks, self.max_grad_norm = ranks, max_grad_norm
        self.weight_decay = weight_decay
        self._decays = decays
        count, size = len(self.parameters), sum(parameter.numel() for parameter in self.parameters)
        # The allreduce buffer: the sample count, that count per parameter (0 if unused), and the gradient.
        self._message = torch.zeros(1 + count + size, device=self.parameters[0].device)
        self._samples, self.gradient = self._message.split([1 + count, size])
        self._gradients = views(self.gradient, self.parameters)
        self.rule = make_rule(self.parameters, self._gradients, settings, epsilon)
        start_sum = ranks.start_sum
        self._overlap = start_sum and _Overlap(self.parameters, self._gradients, self._message, start_sum)

    def step(self, loss: Tensor | None, samples: int, learning_rate: float | Tensor) -> Tensor:
        """Takes one step on the mean loss over all ranks' samples. All ranks must call it together.

        `loss` is the mean over this rank's `samples` samples, or None if the rank has none. Returns the
        averaged gradient's norm before clipping.
        """
        if torch.compiler.is_compiling():
            if self._ranks.size == 1 and isinstance(self.rule, FusedAdam) and loss is not None:
                return self._traced_step(self.rule, loss, learning_rate)
            return outside_graph(self.step, loss, samples, learning_rate)
        unused = self._backward(loss if loss is None or self._ranks.size == 1 else loss * samples)
        if self._ranks.size > 1:
            unused = self._average(samples, unused)
        norm = self.gradient.dot(self.gradient).sqrt()
        if self.max_grad_norm is not None:
            self.gradient *= (self.max_grad_norm / norm).clamp(max=1)
        self.rule.step(unused, learning_rate, self.weight_decay if self._decays else 0.0)
        return norm

    def _traced_step(self, rule: FusedAdam, loss: Tensor, learning_rate: float | Tensor) -> Tensor:
        """Takes the same step in operations that the compiler can fuse with the rest of the update."""
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        norm = torch.stack([one.square().sum() for one in found if one is not None]).sum().sqrt()
        scale = 1.0 if self.max_grad_norm is None else (self.max_grad_norm / norm).clamp(max=1)
        gradients = [None if one is None else one * scale for one in found]
        rule.traced_step(gradients, learning_rate, self.weight_decay if self._decays else 0.0)
        return norm

    def _backward(self, loss: Tensor | None) -> list[int]:
        """Fills the gradient. Returns the indices of the parameters that the loss does not reach."""
        if self._overlap:
            self._overlap.arm()
        if loss is None:
            self.gradient.zero_()
            return list(range(len(self.parameters)))
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        if count := self._overlap.first if self._overlap and self._overlap.started else len(found):
            parts = self._gradients[:count]
            torch._foreach_copy_(
                parts, [view.zero_() if one is None else one for view, one in zip(parts, found, strict=False)]
            )
        return [index for index, one in enumerate(found) if one is None]

    def _average(self, samples: int, unused: list[int]) -> list[int]:
        """Averages the gradient over the ranks. Returns the indices of the parameters that no rank used."""
        self._samples.fill_(samples)
        if unused:
            self._samples[1:] *= used_mask(len(self.parameters), tuple(unused), self.gradient.device)
        self._overlap.finish() if self._overlap else self._ranks.sum_in_place(self._message)
        self.gradient /= self._samples[0].clamp(min=1)
        # Reading the counts waits for the GPU, so it is skipped if this rank used every parameter.
        return unused and (self._samples[1:] == 0).nonzero().flatten().tolist()


class _Overlap:
    """An allreduce in two parts, which sums the last layers' gradients while backpropagation goes on.

    The last layers begin at the largest parameter. After a CNN, they hold most of the bytes and take little
    of the backward pass.
    """

    def __init__(
        self,
        parameters: list[nn.Parameter],
        gradients: list[Tensor],
        message: Tensor,
        start_sum: Callable[[Tensor], Callable[[], object]],
    ) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.first = sizes.index(max(sizes))
        self._head, self._tail = message.tensor_split([len(message) - sum(sizes[self.first :])])
        self._start_sum = start_sum
        self._expected = len(parameters) - self.first
        self._missing = 0
        self.started: Callable[[], object] | None = None
        for parameter, view in zip(parameters[self.first :], gradients[self.first :], strict=True):
            parameter.register_hook(functools.partial(self._arrived, view))

    def arm(self) -> None:
        """Prepares the gradient hooks for the next backward pass."""
        self._missing, self.started = self._expected, None

    def _arrived(self, view: Tensor, gradient: Tensor) -> None:
        if self._missing:
            view.copy_(gradient)
            self._missing -= 1
            if not self._missing:
                self.started = self._start_sum(self._tail)

    def finish(self) -> None:
        """Sums the rest of the buffer and waits for both parts.

        A rank whose loss missed one of the last layers still makes the same sums in the same order.
        """
        self._missing = 0
        for wait in self.started or self._start_sum(self._tail), self._start_sum(self._head):
            wait()
