"""Soft actor-critic (Haarnoja et al., 2018).

Each update draws transitions from replay, and steps the critics, the actor and the temperature in turn. It
then moves the target critics. The settings are `SACConfig`.
"""

import math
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
    Spec,
    Tensors,
    Trainer,
    Unrolls,
    normal_noise,
    squashed_gaussian,
)
from hpcrl.algos.exploration import random_actions
from hpcrl.algos.losses import critic_loss, soft_q_target
from hpcrl.config.algos import SACConfig

_HIDDEN = [256, 256]


class SACModel(nn.Module):
    """SAC's actor, its two critics and the logarithm of its temperature."""

    def __init__(self, spec: Spec, config: ModelConfig, temperature: float) -> None:
        super().__init__()
        self.actor = Network(spec, config, 2 * spec.actions.numbers, _HIDDEN)  # means and log deviations
        self.critics = Critics(spec, config, 2, _HIDDEN)
        self.log_temperature = nn.Parameter(torch.tensor([math.log(temperature)]))


class SAC(Algorithm):
    """Soft actor-critic for bounded continuous actions, with twin critics and a learned temperature."""

    Config = SACConfig
    config: SACConfig
    model: SACModel
    learner_only = ("critics", "log_temperature")
    gains_by_compiling = True

    def build(self, model: ModelConfig) -> SACModel:
        return SACModel(self.spec, model, self.config.temperature)

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, None]:
        mean, _ = self.model.actor(observation)[0].chunk(2, 1)
        return mean.tanh(), None

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if acting.env_steps < self.config.warmup_steps:
            return {"action": random_actions(self, observation, acting.rng)}, None
        outputs, _ = self.model.actor(observation)
        noise = normal_noise(acting.rng, (len(outputs), self.spec.actions.numbers), outputs.device)
        return {"action": squashed_gaussian(outputs, noise)[0]}, None

    def prepare(self, trainer: Trainer) -> None:
        model = self.model
        model.log_temperature.data.fill_(math.log(self.config.temperature))  # and not that of init_from
        self.target = trainer.make_target("target", model.critics)
        self.critic_optimizer = trainer.make_optimizer("critics", model.critics.parameters())
        self._extras = Extras(self, trainer)
        self.actor_optimizer = trainer.make_optimizer(
            "actor", [*model.actor.parameters(), *self.extra.parameters()]
        )
        self.temperature_optimizer = trainer.make_optimizer(
            "temperature", [model.log_temperature], decays=False
        )
        self.replay = trainer.make_replay()

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config = self.config
        rates = (
            trainer.learning_rate,
            trainer.scheduled(config.actor_learning_rate),
            trainer.scheduled(config.temperature_learning_rate),
        )
        trainer.log(learning_rate=trainer.learning_rate)
        self.replay.add(unrolls)
        for draw in trainer.draws():  # one for every algo.steps_per_update env steps after the warm-up
            batch = trainer.read(draw)
            noise = normal_noise(trainer.rng, (2, *batch.action.shape), trainer.device)
            metrics, errors = trainer.compiled(self.update, batch, noise, trainer, *rates)
            self.replay.reprioritize(draw.place, errors)
            yield metrics

    def update(
        self,
        batch: Batch,
        noise: Tensor,
        trainer: Trainer,
        critic_rate: float,
        actor_rate: float,
        temperature_rate: float,
    ) -> tuple[Metrics, Tensor]:
        """Returns the metrics, and the size of each transition's error. `noise` samples two actions each."""
        config, model, size = self.config, self.model, len(batch.action)
        if config.learn_temperature:
            temperature = model.log_temperature.detach().exp()[0]
        else:
            temperature = batch.reward.new_full((), config.temperature)

        # Both critics fit: reward + discount * (the lower target critic - temperature * log pi), for an
        # action that the present actor samples at the next observation.
        with torch.no_grad():
            next_outputs, _ = trainer.forward(model.actor, batch.next_observation)
            next_action, next_log_prob = squashed_gaussian(next_outputs, noise[0])
            target = soft_q_target(
                reward=batch.reward,
                discount=batch.discount,
                next_qs=trainer.forward(self.target, batch.next_observation, next_action),
                next_log_prob=next_log_prob,
                temperature=temperature,
            )
        qs = trainer.forward(model.critics, batch.observation, batch.action)
        loss, errors = critic_loss(qs=qs, target=target, weight=batch.weight)
        metrics = dict(loss=loss, q=qs.detach().mean(), td_error=errors.mean(), temperature=temperature)
        metrics["grad_norm"] = self.critic_optimizer.step(loss, size, critic_rate)

        # The actor lowers: temperature * log pi - the lower of the critics that have just been stepped.
        (outputs, _), features = self._extras.forward(model.actor, batch.observation)
        action, log_prob = squashed_gaussian(outputs, noise[1])
        q = trainer.forward(model.critics, batch.observation, action).amin(0)
        metrics["entropy"] = -log_prob.detach().mean()
        loss = (temperature * log_prob - q).mean()
        loss = self._extras.added_to(loss, LossBatch(lambda: batch, features, outputs), metrics)
        metrics["actor_loss"] = loss
        metrics["actor_grad_norm"] = self.actor_optimizer.step(loss, size, actor_rate)

        # The temperature rises while the entropy is below its target, and falls while it is above.
        if config.learn_temperature:
            wanted = -self.spec.actions.numbers if config.target_entropy is None else config.target_entropy
            loss = model.log_temperature[0] * (metrics["entropy"] - wanted)
            self.temperature_optimizer.step(loss, size, temperature_rate)

        trainer.move_target(self.target, model.critics, config.target_step)
        return metrics, errors
