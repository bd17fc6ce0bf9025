"""TD3 (Fujimoto et al., 2018), of which DDPG and TD3+BC are settings."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hpcrl.algos import (
    Acting,
    Algorithm,
    Batch,
    Critics,
    Decision,
    Extras,
    LossBatch,
    Memory,
    Metrics,
    ModelConfig,
    Network,
    Tensors,
    Trainer,
    Unrolls,
    normal_noise,
)
from hpcrl.algos.exploration import random_actions
from hpcrl.algos.losses import critic_loss, smoothed_action, td3_bc_loss
from hpcrl.config.algos import TD3Config

_HIDDEN = [256, 256]


class TD3(Algorithm):
    """A deterministic actor, which learns less often than its critics and has a target network too."""

    Config = TD3Config
    config: TD3Config
    learner_only = ("critics",)

    def build(self, model: ModelConfig) -> nn.Module:
        spec, normalize = self.spec, self.config.normalize_observations
        actor = Network(spec, model, spec.actions.numbers, _HIDDEN, normalize_observations=normalize)
        critics = Critics(spec, model, self.config.critics, _HIDDEN, normalize_observations=normalize)
        return nn.ModuleDict(dict(actor=actor, critics=critics))

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, None]:
        return self.model.actor(observation)[0].tanh(), None

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if acting.env_steps < self.config.warmup_steps:
            return {"action": random_actions(self, observation, acting.rng)}, None
        best = self.model.actor(observation)[0].tanh()
        noise = self.config.exploration_noise * normal_noise(acting.rng, best.shape, best.device)
        return {"action": (best + noise).clamp(-1, 1)}, None

    def prepare(self, trainer: Trainer) -> None:
        model = self.model
        self.target_actor = trainer.make_target("target_actor", model.actor)
        self.target = trainer.make_target("target", model.critics)
        self.critic_optimizer = trainer.make_optimizer("critics", model.critics.parameters())
        self._extras = Extras(self, trainer)
        self.actor_optimizer = trainer.make_optimizer(
            "actor", [*model.actor.parameters(), *self.extra.parameters()]
        )
        self.replay = trainer.make_replay()

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config = self.config
        rates = trainer.learning_rate, trainer.scheduled(config.actor_learning_rate)
        trainer.log(learning_rate=trainer.learning_rate)
        if config.normalize_observations:
            trainer.observe(unrolls, self.model, self.target, self.target_actor)
        self.replay.add(unrolls)
        for draw in trainer.draws():
            batch = trainer.read(draw)
            noise = config.target_noise * normal_noise(trainer.rng, batch.action.shape, trainer.device)
            steps_actor = trainer.updates % config.actor_every_updates == 0
            settings = *rates, config.target_noise_clip, config.bc_alpha, steps_actor
            metrics, errors = trainer.compiled(self.update, batch, noise, trainer, *settings)
            self.replay.reprioritize(draw.place, errors)
            yield metrics

    def update(
        self,
        batch: Batch,
        noise: Tensor,
        trainer: Trainer,
        critic_rate: float,
        actor_rate: float,
        noise_clip: float,
        bc_alpha: float | None,
        steps_actor: bool,
    ) -> tuple[Metrics, Tensor]:
        """Returns the metrics, and the size of each transition's error."""
        model, size = self.model, len(batch.action)
        with torch.no_grad():
            next_action = trainer.forward(self.target_actor, batch.next_observation)[0].tanh()
            next_action = smoothed_action(action=next_action, noise=noise, limit=noise_clip)
            next_q = trainer.forward(self.target, batch.next_observation, next_action).amin(0)
        qs = trainer.forward(model.critics, batch.observation, batch.action)
        loss, errors = critic_loss(qs=qs, target=batch.reward + batch.discount * next_q, weight=batch.weight)
        metrics = dict(loss=loss, q=qs.detach().mean(), td_error=errors.mean())
        metrics["grad_norm"] = self.critic_optimizer.step(loss, size, critic_rate)
        if not steps_actor:
            return metrics, errors

        (outputs, _), features = self._extras.forward(model.actor, batch.observation)
        action = outputs.tanh()
        (q,) = trainer.forward(model.critics, batch.observation, action, 1)  # the first critic alone
        losses = -q
        if bc_alpha is not None:
            weight = bc_alpha / trainer.mean(q.abs()).clamp(min=1e-8)
            losses = td3_bc_loss(q=q, action=action, recorded_action=batch.action, q_weight=weight)
        loss = self._extras.added_to(losses.mean(), LossBatch(lambda: batch, features, action), metrics)
        metrics["actor_loss"] = loss
        metrics["actor_grad_norm"] = self.actor_optimizer.step(loss, size, actor_rate)
        trainer.move_target(self.target, model.critics, self.config.target_step)
        trainer.move_target(self.target_actor, model.actor, self.config.target_step)
        return metrics, errors
