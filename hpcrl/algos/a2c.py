"""Advantage actor-critic, the synchronous form of Mnih et al. (2016)."""

from collections.abc import Iterator

import torch

from hpcrl.algos import (
    ActorCritic,
    Algorithm,
    Extras,
    LossBatch,
    Metrics,
    Minibatch,
    ModelConfig,
    Samples,
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.algos.estimates import estimate
from hpcrl.algos.losses import generalized_advantages, policy_gradient_loss
from hpcrl.config.algos import A2CConfig


class A2C(Algorithm):
    """A plain policy gradient with GAE, which passes over each batch once."""

    Config = A2CConfig
    config: A2CConfig
    model: ActorCritic
    learner_only = ("critic", "critic_encoder")

    def build(self, model: ModelConfig) -> ActorCritic:
        values = self.spec.reward_channels if self.config.value_per_channel else 1
        normalize = self.config.normalize_observations
        return ActorCritic(self.spec, model, normalize_observations=normalize, values=values)

    def prepare(self, trainer: Trainer) -> None:
        if not self.config.normalize_returns:  # the weights of init_from may have come with a scale
            self.model.value_scale.reset()
        self._extras = Extras(self, trainer)
        parameters = [*self.model.parameters(), *self.extra.parameters()]
        self.optimizer = trainer.make_optimizer("adam", parameters, epsilon=1e-5)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config, rate = self.config, trainer.learning_rate
        trainer.log(learning_rate=rate)
        samples = Samples(unrolls, trainer)
        samples.observation = self.model.encoder.arrange(samples.observation)
        self.model.observe(samples.observation, trainer.ranks.sum)
        size = max(
            config.minibatch_size or config.batch_steps, unrolls.length if self.model.state_size else 1
        )
        for batch in samples.minibatches(self._targets(samples, trainer, size), config.batch_steps // size):
            yield trainer.compiled(self.update, batch, trainer, rate, config.entropy_weight)

    @torch.no_grad()
    def _targets(self, samples: Samples, trainer: Trainer, minibatch_size: int) -> Tensors:
        config, steps = self.config, samples.unrolls.steps
        value, next_value, *_ = estimate(self.model, samples, trainer, minibatch_size)
        # The critic has a value for each reward channel, or one for their sum.
        combined = trainer.weigh if config.value_per_channel else lambda values: values[..., 0]
        advantages = generalized_advantages(
            reward=steps["reward"] if config.value_per_channel else trainer.weigh(steps["reward"])[..., None],
            value=value,
            next_value=next_value,
            terminated=steps["terminated"][..., None],
            cut=steps["truncated"][..., None],
            discount=config.discount,
            trace_decay=config.gae_lambda,
        )
        returns = advantages + value
        if config.normalize_returns:
            self.model.value_scale.update(returns.flatten(0, 1), trainer.ranks.sum)
        trainer.log(**trainer.explained_variance(combined(value), combined(returns)))
        advantage = combined(advantages)
        if config.standardize_advantages:
            advantage = trainer.standardized(advantage)
        return {"action": steps["action"], "advantage": advantage, "return": self.model.value_scale(returns)}

    def update(self, batch: Minibatch, trainer: Trainer, rate: float, entropy_weight: float) -> Metrics:
        if not batch.size:
            return {"grad_norm": self.optimizer.step(None, 0, rate)}
        targets = batch.targets
        (outputs, value, _), features = self._extras.forward(self.model, batch.observation, batch.memory)
        log_prob, entropy = self.model.distribution(outputs, targets["action"])
        policy_loss = policy_gradient_loss(log_prob=log_prob, advantage=targets["advantage"]).mean()
        value_loss = (value - targets["return"]).square().mean()
        metrics = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy.mean())
        loss = policy_loss + self.config.value_weight * value_loss - entropy_weight * metrics["entropy"]
        loss = self._extras.added_to(loss, LossBatch(batch.transitions, features, outputs), metrics)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, batch.size, rate)}
