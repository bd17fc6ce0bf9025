"""Defines `QActorCritic`, the base of SAC, TD3 and IQL."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hpcrl.algos import Acting, Batch, Decision, Draw, Memory, Metrics, Tensors, Trainer, Unrolls
from hpcrl.algos.built_in import BuiltIn
from hpcrl.config.algos import QActorCriticConfig

HIDDEN = [256, 256]


class QActorCritic(BuiltIn):
    """An actor for bounded continuous actions, and Q-functions that learn from replay.

    The model has the attributes `actor` and `critics`.
    """

    config: QActorCriticConfig

    @abstractmethod
    def _sample(self, observation: Tensors, noise: Tensor) -> Tensor:
        """Returns the actions that collectors take, given standard normal noise, [N, numbers]."""

    @abstractmethod
    def _inputs(self, batch: Batch, trainer: Trainer) -> tuple[Any, ...]:
        """Returns the further arguments of `_update`: whatever is random or may follow a schedule."""

    # It takes the batch, the trainer, the critics' and the actor's learning rates, and the `_inputs`. It
    # returns the metrics, and the size of each transition's error.
    _update: Callable[..., tuple[Metrics, Tensor]]

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, None]:
        return self.model.actor(observation)[0].tanh(), None

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if acting.env_steps < self.config.warmup_steps:
            return {"action": self.random_actions(observation, acting.rng)}, None
        field = next(iter(observation.values()))
        noise = acting.rng.standard_normal((len(field), self.spec.actions.numbers), "float32")
        action = self._sample(observation, torch.from_numpy(noise).to(field.device))
        return {"action": action.numpy(force=True)}, None

    def prepare(self, trainer: Trainer) -> None:
        self.target = trainer.make_target("target", self.model.critics)
        self.critic_optimizer = trainer.make_optimizer("critics", self.model.critics.parameters())
        self.actor_optimizer = self._policy_optimizer(trainer, "actor", self.model.actor, epsilon=1e-8)
        self.replay = trainer.make_replay()

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        self.replay.add(unrolls)
        for draw in trainer.draws():
            yield self.update(draw, trainer)

    def update(self, draw: Draw, trainer: Trainer) -> Metrics:
        batch = trainer.read(draw)
        rates = self._learning_rate(trainer), self._rate(self.config.actor_learning_rate, trainer)
        metrics, errors = trainer.compiled(
            self._update, batch, trainer, *rates, *self._inputs(batch, trainer)
        )
        if draw.weight is not None:
            trainer.fetch(errors, functools.partial(self.replay.reprioritize, draw.place))
        return metrics

    def _rate(self, own: float | None, trainer: Trainer) -> float:
        return trainer.scheduled(self.config.learning_rate if own is None else own)

    def _noise(self, trainer: Trainer, *shape: int) -> Tensor:
        return trainer.tensor(trainer.rng.standard_normal((*shape, self.spec.actions.numbers), "float32"))

    def _step_critics(
        self, batch: Batch, target: Tensor, trainer: Trainer, rate: float
    ) -> tuple[Metrics, Tensor]:
        """Fits the critics to `target`, [N]. Returns the metrics, and the size of each transition's error."""
        q = trainer.forward(self.model.critics, batch.observation, batch.action)
        errors = target - q
        losses, sizes = errors.square().mean(0), errors.detach().abs().mean(0)
        loss = (losses if batch.weight is None else losses * batch.weight).mean()
        norm = self.critic_optimizer.step(loss, len(sizes), rate)
        return dict(loss=loss, q=q.detach().mean(), td_error=sizes.mean(), grad_norm=norm), sizes

    def _step_actor(
        self, loss: Tensor, batch: Batch, outputs: Tensor, metrics: Metrics, trainer: Trainer, rate: float
    ) -> None:
        """Steps the actor on `loss` and any extra losses, and adds them to `metrics`."""
        metrics["actor_loss"] = loss = self._with_extra_loss(loss, batch, outputs, metrics, trainer)
        metrics["actor_grad_norm"] = self.actor_optimizer.step(loss, len(outputs), rate)
