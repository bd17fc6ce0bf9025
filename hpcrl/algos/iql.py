"""Implements implicit Q-learning (Kostrikov et al., 2022)."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hpcrl.algos import Batch, Critics, Metrics, ModelConfig, Network, Tensors, Trainer, Unrolls
from hpcrl.algos.losses import advantage_weighted_loss, expectile_loss
from hpcrl.algos.q_actor_critic import HIDDEN, QActorCritic
from hpcrl.config.algos import IQLConfig

_LOG_STD_RANGE = (-5.0, 2.0)


class IQL(QActorCritic):
    """Offline RL that values only the actions in its data, and clones the better ones more."""

    Config = IQLConfig
    config: IQLConfig
    learner_only = ("critics", "critic_of_states")

    def build(self, model: ModelConfig) -> nn.Module:
        spec, normalize = self.spec, self.config.normalize_observations
        actor = Network(spec, model, spec.actions.numbers, HIDDEN, normalize_observations=normalize)
        actor.log_std = nn.Parameter(torch.zeros(spec.actions.numbers))
        critics = Critics(spec, model, 2, HIDDEN, normalize_observations=normalize)
        value = Critics(spec, model, 1, HIDDEN, normalize_observations=normalize, takes_action=False)
        return nn.ModuleDict(dict(actor=actor, critics=critics, critic_of_states=value))

    def _std(self) -> Tensor:
        return self.model.actor.log_std.clamp(*_LOG_STD_RANGE).exp()

    def _sample(self, observation: Tensors, noise: Tensor) -> Tensor:
        return (self.model.actor(observation)[0].tanh() + self._std() * noise).clamp(-1, 1)

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        self.value_optimizer = trainer.make_optimizer("value", self.model.critic_of_states.parameters())

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        if self.config.normalize_observations:
            trainer.observe(unrolls, self.model, self.target)
        return super().learn(unrolls, trainer)

    def _inputs(self, batch: Batch, trainer: Trainer) -> tuple[Any, ...]:
        return self.config.expectile, self.config.inverse_temperature, self.config.max_weight

    def _update(
        self,
        batch: Batch,
        trainer: Trainer,
        rate: float,
        actor_rate: float,
        expectile: float,
        inverse_temperature: float,
        max_weight: float,
    ) -> tuple[Metrics, Tensor]:
        model = self.model
        with torch.no_grad():
            q = trainer.forward(self.target, batch.observation, batch.action).amin(0)
            (next_value,) = trainer.forward(model.critic_of_states, batch.next_observation)
        metrics, errors = self._step_critics(batch, batch.reward + batch.discount * next_value, trainer, rate)

        advantage = q - trainer.forward(model.critic_of_states, batch.observation)[0]
        weight = 1 if batch.weight is None else batch.weight
        metrics["value_loss"] = (weight * expectile_loss(advantage, expectile)).mean()
        self.value_optimizer.step(metrics["value_loss"], len(q), rate)

        mean = trainer.forward(model.actor, batch.observation)[0].tanh()
        normal = torch.distributions.Normal(mean, self._std(), validate_args=False)
        losses = advantage_weighted_loss(
            log_prob=normal.log_prob(batch.action).sum(1),
            advantage=advantage,
            inverse_temperature=inverse_temperature,
            max_weight=max_weight,
        )
        self._step_actor((weight * losses).mean(), batch, mean, metrics, trainer, actor_rate)
        trainer.move_target(self.target, model.critics, self.config.target_step)
        return metrics, errors
