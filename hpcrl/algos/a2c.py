"""Implements advantage actor-critic, the synchronous form of Mnih et al. (2016)."""

from collections.abc import Iterator

from hpcrl.algos import Metrics, Minibatch, Trainer, Unrolls
from hpcrl.algos.losses import policy_gradient_loss
from hpcrl.algos.policy_gradient import PolicyGradient
from hpcrl.config.algos import A2CConfig


class A2C(PolicyGradient):
    """A plain policy gradient with GAE, which passes over each batch once."""

    Config = A2CConfig
    config: A2CConfig

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config = self.config
        size = config.minibatch_size or config.batch_steps
        samples, targets = self._prepared(unrolls.unpacked(), trainer, size)
        if config.standardize_advantages:
            targets["advantage"] = trainer.standardized(targets["advantage"])
        for batch in samples.minibatches(targets, self._minibatch_count(size)):
            yield trainer.compiled(
                self._update, batch, trainer, self._learning_rate(trainer), config.entropy_weight
            )

    def _update(self, batch: Minibatch, trainer: Trainer, rate: float, entropy_weight: float) -> Metrics:
        if not batch.size:
            return {"grad_norm": self.optimizer.step(None, 0, rate)}
        targets = batch.targets
        outputs, value, _ = trainer.forward(self.model, batch.observation, batch.memory)
        log_prob, entropy = self.model.distribution(outputs, targets["action"])
        policy_loss = policy_gradient_loss(log_prob=log_prob, advantage=targets["advantage"]).mean()
        value_loss = (value - targets["return"]).square().mean()
        metrics = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy.mean())
        loss = policy_loss + self.config.value_weight * value_loss - entropy_weight * metrics["entropy"]
        loss = loss + self._added_loss(batch, outputs, metrics, trainer)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, batch.size, rate)}
