"""Implements TD3 (Fujimoto et al., 2018), of which DDPG and TD3+BC are settings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hpcrl.algos import Batch, Critics, Metrics, ModelConfig, Network, Tensors, Trainer, Unrolls
from hpcrl.algos.losses import smoothed_action, td3_bc_loss
from hpcrl.algos.q_actor_critic import HIDDEN, QActorCritic
from hpcrl.config.algos import TD3Config


class TD3(QActorCritic):
    """A deterministic actor, which learns less often than its critics and has a target network too."""

    Config = TD3Config
    config: TD3Config
    learner_only = ("critics",)

    def build(self, model: ModelConfig) -> nn.Module:
        spec, normalize = self.spec, self.config.normalize_observations
        actor = Network(spec, model, spec.actions.numbers, HIDDEN, normalize_observations=normalize)
        critics = Critics(spec, model, self.config.critics, HIDDEN, normalize_observations=normalize)
        return nn.ModuleDict(dict(actor=actor, critics=critics))

    def _sample(self, observation: Tensors, noise: Tensor) -> Tensor:
        return (self.model.actor(observation)[0].tanh() + self.config.exploration_noise * noise).clamp(-1, 1)

    def prepare(self, trainer: Trainer) -> None:
        self.target_actor = trainer.make_target("target_actor", self.model.actor)
        super().prepare(trainer)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        if self.config.normalize_observations:
            trainer.observe(unrolls, self.model, self.target, self.target_actor)
        return super().learn(unrolls, trainer)

    def _inputs(self, batch: Batch, trainer: Trainer) -> tuple[Any, ...]:
        config = self.config
        noise = config.target_noise * self._noise(trainer, len(batch.action))
        return (
            noise,
            config.target_noise_clip,
            config.bc_alpha,
            trainer.updates % config.actor_every_updates == 0,
        )

    def _update(
        self,
        batch: Batch,
        trainer: Trainer,
        rate: float,
        actor_rate: float,
        noise: Tensor,
        noise_clip: float,
        bc_alpha: float | None,
        steps_actor: bool,
    ) -> tuple[Metrics, Tensor]:
        model, following = self.model, batch.next_observation
        with torch.no_grad():
            next_action = trainer.forward(self.target_actor, following)[0].tanh()
            next_action = smoothed_action(action=next_action, noise=noise, limit=noise_clip)
            next_q = trainer.forward(self.target, following, next_action).amin(0)
        metrics, errors = self._step_critics(batch, batch.reward + batch.discount * next_q, trainer, rate)
        if not steps_actor:
            return metrics, errors

        action = trainer.forward(model.actor, batch.observation)[0].tanh()
        (q,) = trainer.forward(model.critics, batch.observation, action, 1)
        losses = -q
        if bc_alpha is not None:
            weight = bc_alpha / trainer.mean(q.abs()).clamp(min=1e-8)
            losses = td3_bc_loss(q=q, action=action, recorded_action=batch.action, q_weight=weight)
        self._step_actor(losses.mean(), batch, action, metrics, trainer, actor_rate)
        trainer.move_target(self.target, model.critics, self.config.target_step)
        trainer.move_target(self.target_actor, model.actor, self.config.target_step)
        return metrics, errors
