"""The optimiser of `Trainer.make_optimizer`, which averages the ranks' gradients and clips the mean."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from hpcrl.comm.collective import Collective
from hpcrl.config.algo_base import OptimizerSettings
from hpcrl.learning.batch_norms import SharedStatistics
from hpcrl.learning.compiler import outside_graph
from hpcrl.learning.gradients import Gradient, require_real
from hpcrl.learning.parts import PartRates
from hpcrl.learning.update_rules import FusedAdam, make_rule


class Optimizer:
    """What `Trainer.make_optimizer` returns. It turns a loss into a step of `algo.optimizer`.

    As in torch, a frozen or unused parameter stays. The parameters keep their own storage, so several
    optimisers can share them.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        ranks: Collective,
        *,
        statistics: SharedStatistics | None = None,
        max_grad_norm: float | None,
        epsilon: float,
        settings: OptimizerSettings,
        weight_decay: float | None = None,
        decays: bool = True,
        rates: PartRates | None = None,
    ) -> None:
        self.parameters = list(dict.fromkeys(parameters))
        require_real(self.parameters)
        self.max_grad_norm = max_grad_norm
        self.weight_decay = weight_decay
        self._ranks = ranks
        self._statistics = statistics or SharedStatistics(ranks, 1)
        self._decays = decays
        self._groups = [list(range(len(self.parameters)))]  # the indices of those that are clipped together
        self._copies = {
            index: _Float32Copy(parameter)
            for index, parameter in enumerate(self.parameters)
            if parameter.dtype != torch.float32
        }
        self._stepped = list(self.parameters)
        for index, copy in self._copies.items():
            self._stepped[index] = copy.value
        self.gradient = Gradient(self._stepped, ranks)
        factors = [rates.of(parameter) for parameter in self.parameters] if rates else None
        self.rule = make_rule(self._stepped, self.gradient.parts, settings, epsilon, factors)
        # Otherwise a loss without a gradient is the algorithm's mistake, which torch reports.
        self._allows_constant_loss = rates is not None and rates.has_frozen

    @property
    def state(self) -> dict[str, Tensor]:
        return self.rule.state | {f"rest.{index}": copy.rest for index, copy in self._copies.items()}

    def clip_apart(self, parameters: Collection[Tensor]) -> None:
        """Limits the norm of these parameters' gradient by itself, and that of the others' by itself."""
        ids = set(map(id, parameters))
        apart = [index for index, parameter in enumerate(self.parameters) if id(parameter) in ids]
        others = [index for index, parameter in enumerate(self.parameters) if id(parameter) not in ids]
        self._groups = [group for group in (apart, others) if group]

    def forget(self, parameters: Collection[Tensor]) -> None:
        """Clears the moments of those of the parameters that it steps."""
        ids = set(map(id, parameters))
        indices = [index for index, parameter in enumerate(self.parameters) if id(parameter) in ids]
        self.rule.forget(indices)
        for index in self._copies.keys() & indices:
            self._copies[index].rest.zero_()

    def step(self, loss: Tensor | None, samples: int, learning_rate: float | Tensor) -> Tensor:
        """Takes one step on the mean loss over all ranks' samples. All ranks must call it together.

        Args:
            loss: The mean over this rank's samples, or None if the rank has none.
            samples: Their number, by which the rank counts in the mean.
            learning_rate: Usually `trainer.learning_rate`.

        Returns:
            The norm of the averaged gradient, before it was clipped to `algo.max_grad_norm`.
        """
        if not self.parameters:
            return torch.zeros((), device=None if loss is None else loss.device)
        if loss is not None and self._allows_constant_loss and not loss.requires_grad:
            loss = None
        decay = self.weight_decay if self._decays else 0.0
        if torch.compiler.is_compiling():
            is_whole = self._ranks.size == 1 and not self._copies
            if is_whole and isinstance(self.rule, FusedAdam) and loss is not None:
                return self._traced_step(self.rule, loss, learning_rate, decay)
            return outside_graph(self.step, loss, samples, learning_rate)
        with self._statistics.weighted(samples):
            own = [None] * len(self.parameters) if loss is None else self._differentiate(loss)
        unused = self.gradient.average(own, samples)
        flat = self.gradient.flat
        norm = flat.dot(flat).sqrt()
        if self.max_grad_norm is not None and len(self._groups) > 1:
            for group in self._groups:
                parts = [self.gradient.parts[index] for index in group]
                group_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
                torch._foreach_mul_(parts, (self.max_grad_norm / group_norm).clamp(max=1))
        elif self.max_grad_norm is not None:
            flat *= (self.max_grad_norm / norm).clamp(max=1)
        for copy in self._copies.values():
            copy.read()
        self.rule.step(unused, learning_rate, decay)
        for copy in self._copies.values():
            copy.write_back()
        return norm

    def _differentiate(self, loss: Tensor) -> list[Tensor | None]:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        found = iter(torch.autograd.grad(loss, trained, allow_unused=True) if trained else ())
        return [next(found) if parameter.requires_grad else None for parameter in self.parameters]

    def _traced_step(
        self, rule: FusedAdam, loss: Tensor, learning_rate: float | Tensor, decay: float | None
    ) -> Tensor:
        """Takes the same step without the flat buffer, which would keep the compiler from fusing it."""
        found = self._differentiate(loss)
        squares = []  # of each group's norm
        for group in self._groups:
            parts = {index: part for index in group if (part := found[index]) is not None}
            if not parts:
                continue
            squares.append(torch.stack([part.square().sum() for part in parts.values()]).sum())
            if self.max_grad_norm is not None:
                scale = (self.max_grad_norm / squares[-1].sqrt()).clamp(max=1)
                for index, part in parts.items():
                    found[index] = part * scale
        rule.traced_step(found, learning_rate, decay)
        return torch.stack(squares).sum().sqrt()


class _Float32Copy:
    """Stands in for a parameter of another type, as bfloat16 would round most steps away."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter
        self.value = nn.Parameter(parameter.detach().float())
        self.rest = torch.zeros_like(self.value)  # what the parameter's type could not hold

    @torch.no_grad()
    def read(self) -> None:
        self.value.copy_(self._parameter).add_(self.rest)

    @torch.no_grad()
    def write_back(self) -> None:
        self._parameter.data.copy_(self.value)
        self.rest.copy_(self.value - self._parameter)
