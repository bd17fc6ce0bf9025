"""Implements soft actor-critic (Haarnoja et al., 2018)."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hpcrl.algos import (
    Acting,
    Algorithm,
    Critics,
    Decision,
    Draw,
    Memory,
    Metrics,
    ModelConfig,
    Network,
    Spec,
    Tensors,
    Trainer,
    Unrolls,
    squashed_gaussian,
)
from hpcrl.algos.losses import soft_q_target
from hpcrl.config.algos import SACConfig

_HIDDEN = [256, 256]


class SACModel(nn.Module):
    """SAC's actor, its two critics and the logarithm of its temperature."""

    def __init__(self, spec: Spec, config: ModelConfig, temperature: float) -> None:
        super().__init__()
        self.actor = Network(spec, config, 2 * spec.actions.numbers, _HIDDEN)
        self.critics = Critics(spec, config, 2, _HIDDEN)
        self.log_temperature = nn.Parameter(torch.tensor([math.log(temperature)]))


class SAC(Algorithm):
    """Soft actor-critic for bounded continuous actions, with twin critics and a learned temperature."""

    Config = SACConfig
    config: SACConfig
    model: SACModel
    learner_only = ("critics", "log_temperature")

    def build(self, model: ModelConfig) -> SACModel:
        return SACModel(self.spec, model, self.config.temperature)

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, None]:
        return self.model.actor(observation)[0].chunk(2, 1)[0].tanh(), None

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if acting.env_steps < self.config.warmup_steps:
            return {"action": self.random_actions(observation, acting.rng)}, None
        outputs, _ = self.model.actor(observation)
        noise = acting.rng.standard_normal((len(outputs), self.spec.actions.numbers), "float32")
        return {"action": squashed_gaussian(outputs, outputs.new_tensor(noise))[0].numpy(force=True)}, None

    def prepare(self, trainer: Trainer) -> None:
        model = self.model
        self.target = trainer.make_target("target", model.critics)
        self.critic_optimizer = trainer.make_optimizer("critics", model.critics.parameters())
        self.actor_optimizer = trainer.make_optimizer("actor", model.actor.parameters())
        self.temperature_optimizer = trainer.make_optimizer("temperature", [model.log_temperature])
        self.replay = trainer.make_replay()

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        self.replay.add(unrolls)
        for _ in range(trainer.updates_due()):
            yield self.update(trainer.draw(), trainer)

    def _sample(self, observation: Tensors, trainer: Trainer) -> tuple[Tensor, Tensor]:
        outputs, _ = trainer.forward(self.model.actor, observation)
        noise = trainer.rng.standard_normal((len(outputs), self.spec.actions.numbers), "float32")
        return squashed_gaussian(outputs, trainer.tensor(noise))

    def update(self, draw: Draw, trainer: Trainer) -> Metrics:
        config, model, count = self.config, self.model, len(draw.place)
        drawn = self.replay.transitions(draw.place, config.n_step, config.discount)
        observation, following = trainer.tensors(drawn.observation), trainer.tensors(drawn.next_observation)
        temperature = model.log_temperature.detach().exp()[0]
        with torch.no_grad():
            next_action, next_log_prob = self._sample(following, trainer)
            target = soft_q_target(
                reward=trainer.tensor(trainer.weigh(drawn.reward)),
                discount=trainer.tensor(drawn.discount),
                next_qs=trainer.forward(self.target, following, next_action),
                next_log_prob=next_log_prob,
                temperature=temperature,
            )
        errors = target - trainer.forward(model.critics, observation, trainer.tensor(drawn.action))
        losses = errors.square().mean(0)
        if draw.weight is not None:
            losses = losses * draw.weight
            trainer.fetch(errors.abs().mean(0), functools.partial(self.replay.reprioritize, draw.place))
        critic_loss = losses.mean()
        self.critic_optimizer.step(critic_loss, count, trainer.learning_rate)

        action, log_prob = self._sample(observation, trainer)
        actor_loss = (
            temperature * log_prob - trainer.forward(model.critics, observation, action).amin(0)
        ).mean()
        self.actor_optimizer.step(
            actor_loss, count, trainer.scheduled(config.actor_learning_rate or config.learning_rate)
        )

        entropy = -log_prob.detach().mean()
        if config.learn_temperature:
            wanted = -self.spec.actions.numbers if config.target_entropy is None else config.target_entropy
            rate = trainer.scheduled(config.temperature_learning_rate or config.learning_rate)
            self.temperature_optimizer.step(model.log_temperature[0] * (entropy - wanted), count, rate)
        trainer.move_target(self.target, model.critics, config.target_step)
        return {"loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy, "temperature": temperature}
