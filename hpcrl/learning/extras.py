"""Lets a subclass add modules and losses to a built-in algorithm's update."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hpcrl.core.errors import RunError
from hpcrl.learning.batches import Batch
from hpcrl.learning.trainer import Trainer
from hpcrl.models import Tensors
from hpcrl.models.teams import TeamTrunk
from hpcrl.models.trunk import Trunk

NO_TRUNK = "Extra losses on features need a built-in network. Give your own layers as model.factory."


def policy_trunk(model: nn.Module) -> Trunk | TeamTrunk | None:
    """Returns the layers whose output the policy's head reads. Each built-in network makes them first."""
    return next((module for module in model.modules() if isinstance(module, Trunk | TeamTrunk)), None)


class LossBatch:
    """This rank's N steps of one update, as `extra_losses` gets them, on the learner's device.

    Gradients flow through `features` and `outputs`. With a replay, `reward`, `terminated` and
    `next_observation` span `algo.n_step` steps. Nothing is computed until it is read, so an algorithm without
    extra losses pays nothing.
    """

    def __init__(
        self,
        transitions: Callable[[], Batch],
        features: Tensor | None,
        outputs: Tensor,
        pick: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> None:
        """`pick` selects the N steps from the rows of `features` and `outputs`."""
        self._read = transitions
        self._transitions: Batch | None = None
        self._features = features
        self._outputs = outputs
        self._pick = pick

    def _batch(self) -> Batch:
        if self._transitions is None:
            self._transitions = self._read()
        return self._transitions

    @property
    def observation(self) -> Tensors:
        """What the steps acted on, as the env gave it."""
        return self._batch().observation

    @property
    def action(self) -> Tensor:
        """`[N]` integers for a `Discrete` space, and otherwise `[N, parts]`.

        Bounded continuous actions are scaled so that the bounds are -1 and 1.
        """
        return self._batch().action

    @property
    def reward(self) -> Tensor:
        """`[N]`: the rewards, summed over the channels."""
        return self._batch().reward

    @property
    def terminated(self) -> Tensor:
        """`[N]`: whether the episode terminated."""
        return self._batch().discount == 0

    @property
    def next_observation(self) -> Tensors:
        """What followed. At an episode's end, it is the final observation."""
        return self._batch().next_observation

    @property
    def features(self) -> Tensor:
        """`[N, feature_size]`: the output of the policy's last hidden layer, which its head reads."""
        if self._features is None:
            raise RunError(NO_TRUNK)
        return self._pick(self._features).float()

    @property
    def outputs(self) -> Tensor:
        """`[N, outputs]`: the result of the policy's head.

        That is its logits and means, the Q values, SAC's means and log deviations, or the best action of TD3
        and IQL.
        """
        return self._pick(self._outputs)


class _Tap:
    """A forward hook that keeps a trunk's output while it is open."""

    def __init__(self) -> None:
        self.is_open = False
        self.features: Tensor | None = None

    def __call__(self, _trunk: nn.Module, _inputs: Any, result: tuple[Tensor, Any]) -> None:
        if self.is_open:
            self.features = result[0]


class Extras:
    """Calls an algorithm's `extra_modules` and `extra_losses`, so that its subclasses can add losses.

    Make it in `prepare`. That sets `algorithm.extra`, whose parameters the policy's optimiser must train.
    """

    def __init__(self, algorithm: Any, trainer: Trainer) -> None:
        algorithm.extra = nn.ModuleDict(algorithm.extra_modules())
        self._algorithm = algorithm
        self._trainer = trainer
        self._is_checked = False
        self._tap = _Tap()
        if trunk := policy_trunk(algorithm.model):
            trunk.register_forward_hook(self._tap)

    def forward(self, policy: Callable[..., Any], *inputs: Any) -> tuple[Any, Tensor | None]:
        """Returns what `trainer.forward` does, and the features that the policy's head read."""
        tap = self._tap
        tap.is_open = True
        result = self._trainer.forward(policy, *inputs)
        features = tap.features
        tap.is_open = False
        tap.features = None
        return result, features

    def added_to(self, loss: Tensor, batch: LossBatch, metrics: Tensors) -> Tensor:
        """Returns the loss plus the extra losses, and enters each of those in `metrics`."""
        extra = self._algorithm.extra_losses(batch, self._trainer)
        if extra != {} and not self._is_checked:
            _require_trainable(extra, metrics, self._trainer)
            self._is_checked = True
        metrics.update(extra)
        return sum(extra.values(), loss)


def _require_trainable(losses: Any, metrics: Tensors, trainer: Trainer) -> None:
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
