"""Implements soft actor-critic (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hpcrl.algos import (
    Batch,
    Critics,
    Memory,
    Metrics,
    ModelConfig,
    Network,
    Spec,
    Tensors,
    Trainer,
    squashed_gaussian,
)
from hpcrl.algos.losses import soft_q_target
from hpcrl.algos.q_actor_critic import HIDDEN, QActorCritic
from hpcrl.config.algos import SACConfig


class SACModel(nn.Module):
    """SAC's actor, its two critics and the logarithm of its temperature."""

    def __init__(self, spec: Spec, config: ModelConfig, temperature: float) -> None:
        super().__init__()
        self.actor = Network(spec, config, 2 * spec.actions.numbers, HIDDEN)
        self.critics = Critics(spec, config, 2, HIDDEN)
        self.log_temperature = nn.Parameter(torch.tensor([math.log(temperature)]))


class SAC(QActorCritic):
    """Soft actor-critic for bounded continuous actions, with twin critics and a learned temperature."""

    Config = SACConfig
    config: SACConfig
    model: SACModel
    learner_only = ("critics", "log_temperature")

    def build(self, model: ModelConfig) -> SACModel:
        return SACModel(self.spec, model, self.config.temperature)

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, None]:
        return self.model.actor(observation)[0].chunk(2, 1)[0].tanh(), None

    def _sample(self, observation: Tensors, noise: Tensor) -> Tensor:
        return squashed_gaussian(self.model.actor(observation)[0], noise)[0]

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        self.temperature_optimizer = trainer.make_optimizer(
            "temperature", [self.model.log_temperature], decays=False
        )

    def _inputs(self, batch: Batch, trainer: Trainer) -> tuple[Any, ...]:
        return self._rate(self.config.temperature_learning_rate, trainer), self._noise(
            trainer, 2, len(batch.action)
        )

    def _update(
        self,
        batch: Batch,
        trainer: Trainer,
        rate: float,
        actor_rate: float,
        temperature_rate: float,
        noise: Tensor,
    ) -> tuple[Metrics, Tensor]:
        config, model, following = self.config, self.model, batch.next_observation
        with torch.no_grad():
            temperature = model.log_temperature.exp()[0]
            next_action, next_log_prob = squashed_gaussian(
                trainer.forward(model.actor, following)[0], noise[0]
            )
            target = soft_q_target(
                reward=batch.reward,
                discount=batch.discount,
                next_qs=trainer.forward(self.target, following, next_action),
                next_log_prob=next_log_prob,
                temperature=temperature,
            )
        metrics, errors = self._step_critics(batch, target, trainer, rate)

        outputs, _ = trainer.forward(model.actor, batch.observation)
        action, log_prob = squashed_gaussian(outputs, noise[1])
        q = trainer.forward(model.critics, batch.observation, action).amin(0)
        metrics |= dict(temperature=temperature, entropy=-log_prob.detach().mean())
        self._step_actor((temperature * log_prob - q).mean(), batch, outputs, metrics, trainer, actor_rate)

        if config.learn_temperature:
            wanted = -self.spec.actions.numbers if config.target_entropy is None else config.target_entropy
            loss = model.log_temperature[0] * (metrics["entropy"] - wanted)
            self.temperature_optimizer.step(loss, len(q), temperature_rate)
        trainer.move_target(self.target, model.critics, config.target_step)
        return metrics, errors
