"""Defines `BuiltIn`, the base class that lets users add modules and losses to a built-in algorithm."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hpcrl.algos.base import Algorithm, Metrics
from hpcrl.algos.optimizer import Optimizer
from hpcrl.algos.trainer import Batch, Trainer
from hpcrl.core.errors import RunError
from hpcrl.models import Tensors
from hpcrl.models.layers import Trunk
from hpcrl.models.teams import TeamTrunk


@dataclass(frozen=True, kw_only=True)
class LossBatch:
    """The N steps of one update, on the learner's device. Gradients flow through the last two fields."""

    observation: Tensors  # each [N, ...]
    action: Tensor  # [N, ...]
    reward: Tensor  # [N]: summed over the channels, and with replay over algo.n_step steps
    terminated: Tensor  # [N]
    next_observation: Tensors  # after the steps that `reward` covers
    features: Tensor  # [N, feature_size]: the input of the policy's head
    outputs: Tensor  # [N, outputs]: that head's result


class BuiltIn(Algorithm):
    """An algorithm whose subclasses can add to its loss. Users override the two `extra_` methods."""

    _features: Tensor  # of the policy's latest forward pass that records gradients
    _has_checked_extra_losses = False
    unsaved: ClassVar[tuple[str, ...]] = ("_features", "_has_checked_extra_losses")

    def extra_modules(self) -> dict[str, nn.Module]:
        """Returns modules that are trained with the policy. `self.extra` holds them, on learner ranks."""
        return {}

    def extra_losses(self, batch: LossBatch, trainer: Trainer) -> Metrics:
        """Returns scalars that are added to the policy's loss as they are, and logged under their names."""
        return {}

    @property
    def feature_size(self) -> int:
        return self._trunk().size

    def _trunk(self) -> Trunk | TeamTrunk:
        """Returns the policy's trunk, which each built-in network makes first."""
        trunk = next((one for one in self.model.modules() if isinstance(one, Trunk | TeamTrunk)), None)
        if trunk is None:
            raise RunError("Extra losses need a built-in network. Give your own layers as model.factory.")
        return trunk

    @property
    def _has_extra_losses(self) -> bool:
        return type(self).extra_losses is not BuiltIn.extra_losses

    def _policy_optimizer(self, trainer: Trainer, name: str, policy: nn.Module, epsilon: float) -> Optimizer:
        """Returns the optimiser of the policy and the extra modules. Call it after any `make_target`."""
        self.extra = nn.ModuleDict(self.extra_modules())
        if self._has_extra_losses:
            self._trunk().register_forward_hook(self._keep_features)
        return trainer.make_optimizer(name, [*policy.parameters(), *self.extra.parameters()], epsilon)

    def _keep_features(self, _trunk: nn.Module, _inputs: Any, result: tuple[Tensor, Any]) -> None:
        if torch.is_grad_enabled():
            self._features = result[0].float()

    def _extra_loss(self, batch: LossBatch, metrics: Metrics, trainer: Trainer) -> Tensor | float:
        """Returns the sum of the extra losses, and adds each to `metrics`."""
        extra = self.extra_losses(batch, trainer)
        if not self._has_checked_extra_losses:
            _require_trainable(extra, metrics, trainer)
            self._has_checked_extra_losses = bool(extra)
        metrics.update(extra)
        return sum(extra.values())

    def _with_extra_loss(
        self, loss: Tensor, batch: Batch, outputs: Tensor, metrics: Metrics, trainer: Trainer
    ) -> Tensor:
        """Adds any extra losses on a batch from replay."""
        if not self._has_extra_losses:
            return loss
        extra = LossBatch(
            observation=batch.observation,
            action=batch.action,
            reward=batch.reward,
            terminated=batch.discount == 0,
            next_observation=batch.next_observation,
            features=self._features,
            outputs=outputs,
        )
        return loss + self._extra_loss(extra, metrics, trainer)

    @staticmethod
    def _learning_rate(trainer: Trainer) -> float:
        """Returns the learning rate for an update, and logs it."""
        trainer.log(learning_rate=(rate := trainer.learning_rate))
        return rate


def _require_trainable(losses: Any, metrics: Metrics, trainer: Trainer) -> None:
    """Raises RunError for the mistakes with which an extra loss would silently train nothing."""
    if not isinstance(losses, dict):
        raise RunError(f'extra_losses() must return a dict, such as {{"my_loss": loss}}, not {losses!r:.60}.')
    unstepped = trainer.registry.unstepped_parameters()
    for name, loss in losses.items():
        if name in {*metrics, "loss", "actor_loss", "grad_norm", "learning_rate"}:
            raise RunError(f"The algorithm logs {name!r} itself. Give the extra loss another name.")
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.requires_grad):
            raise RunError(
                f"The extra loss {name!r} must be a scalar tensor with a gradient, such as a mean over the "
                f"batch, but it is {loss!r:.60}. To log a number, call trainer.log({name}=...)."
            )
        for key, parameter in unstepped.items():
            if torch.autograd.grad(loss, parameter, retain_graph=True, allow_unused=True)[0] is not None:
                raise RunError(
                    f"The extra loss {name!r} depends on {key}, which no optimiser trains. Return its module "
                    "from extra_modules(), or freeze it with requires_grad_(False)."
                )
