"""Implements proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator

import numpy as np
import torch

from hpcrl.algos import (
    Acting,
    ActorCritic,
    Algorithm,
    Decision,
    Memory,
    Metrics,
    Minibatch,
    ModelConfig,
    Samples,
    Sequences,
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.algos.losses import clipped_surrogate, generalized_advantages
from hpcrl.config.algos import PPOConfig


class PPO(Algorithm):
    """PPO with a clipped surrogate and GAE, and optionally a critic warm-up and a KL penalty to a teacher."""

    Config = PPOConfig
    config: PPOConfig
    model: ActorCritic
    learner_only = ("critic",)

    def build(self, model: ModelConfig) -> ActorCritic:
        values = self.spec.reward_channels if self.config.value_per_channel else 1
        return ActorCritic(
            self.spec, model, normalize_observations=self.config.normalize_observations, values=values
        )

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if self.model.critic is not None or self.model.state_size:
            return super().explore(observation, memory, acting)
        # With shared layers the value comes almost free, and saves the learner a pass.
        outputs, value, state = self.model(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {
            "action": action,
            "log_prob": log_prob,
            "value": self.model.value_scale.inverse(value).numpy(force=True),
        }, state

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = trainer.make_optimizer("adam", self.model.parameters(), epsilon=1e-5)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        for minibatch in self.minibatches(unrolls.unpacked(), trainer):
            yield self.update(minibatch, trainer)

    def minibatches(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Minibatch]:
        """Updates the normalisers, computes the targets, and returns the minibatches of all epochs."""
        config, samples = self.config, Samples(unrolls, trainer)
        samples.observation = self.model.encoder.arrange(samples.observation)
        if not self._is_warming_up(trainer):  # new statistics would change the policy
            self.model.encoder.observe(samples.observation, trainer.ranks.sum)
        count = config.batch_steps // max(
            config.minibatch_size, unrolls.length if self.model.state_size else 1
        )
        return samples.minibatches(self._targets(unrolls, trainer), count, config.epochs)

    def _is_warming_up(self, trainer: Trainer) -> bool:
        return trainer.player_steps - trainer.new_steps < self.config.value_warmup_steps

    @torch.no_grad()
    def _targets(self, unrolls: Unrolls, trainer: Trainer) -> dict[str, np.ndarray]:
        """Returns what the loss needs for each step besides the observation, each [B, T, ...]."""
        config, steps = self.config, unrolls.steps
        value, next_value = self._values(unrolls, trainer)
        by_channel = generalized_advantages(
            reward=steps["reward"] if config.value_per_channel else trainer.weigh(steps["reward"])[..., None],
            value=value,
            next_value=next_value,
            terminated=steps["terminated"][..., None],
            cut=steps["truncated"][..., None],
            discount=config.discount,
            trace_decay=config.gae_lambda,
        )
        advantage = trainer.weigh(by_channel) if config.value_per_channel else by_channel[..., 0]
        returns = trainer.tensor(by_channel + value)
        if config.normalize_returns:
            self.model.value_scale.update(returns.flatten(0, 1), trainer.ranks.sum)
        return {
            "action": steps["action"],
            "log_prob": steps["log_prob"],
            "advantage": trainer.standardized(advantage),
            **({"teacher_outputs": steps["teacher_outputs"]} if config.teacher else {}),
            "return": self.model.value_scale(returns).cpu().numpy(),
        }

    def _values(self, unrolls: Unrolls, trainer: Trainer) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of each step's observation and next observation, each [B, T, values]."""
        inverse, steps = self.model.value_scale.inverse, unrolls.steps
        if "value" not in steps:
            batch = Sequences(unrolls, trainer)
            value = inverse(trainer.forward(self.model, batch.observation, batch.memory).value)
            return batch.now(value).cpu().numpy(), batch.next(value).cpu().numpy()
        next_value = np.roll(steps["value"], -1, 1)
        rows, times = (steps["truncated"] | (np.arange(unrolls.length) == unrolls.length - 1)).nonzero()
        last = trainer.tensors(unrolls.observations(rows, times, after=True))
        next_value[rows, times] = inverse(trainer.forward(self.model, last).value).cpu().numpy()
        return steps["value"], next_value

    def update(self, batch: Minibatch, trainer: Trainer) -> Metrics:
        config, targets, warming_up = self.config, batch.targets, self._is_warming_up(trainer)
        if not batch.size:
            self.optimizer.step(None, 0, trainer.learning_rate)
            return {}
        outputs, value, _ = trainer.forward(self.model, batch.observation, batch.memory, warming_up)
        metrics = {"value_loss": torch.nn.functional.mse_loss(value, targets["return"])}
        loss = config.value_weight * metrics["value_loss"]
        if not warming_up:
            log_prob, entropy = self.model.distribution(outputs, targets["action"])
            metrics["entropy"] = entropy.mean()
            metrics["policy_loss"] = clipped_surrogate(
                log_prob=log_prob,
                acting_log_prob=targets["log_prob"],
                advantage=targets["advantage"],
                clip=config.clip,
            ).mean()
            loss = loss + metrics["policy_loss"]
            if config.entropy_weight:
                loss = loss - config.entropy_weight * metrics["entropy"]
            if config.teacher:
                metrics["teacher_kl"] = self.model.distribution.divergence(
                    outputs, targets["teacher_outputs"]
                ).mean()
                loss = loss + config.teacher_weight * metrics["teacher_kl"]
        self.optimizer.step(loss, batch.size, trainer.learning_rate)
        return {"loss": loss, **metrics}
