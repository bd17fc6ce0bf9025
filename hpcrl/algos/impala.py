"""IMPALA (Espeholt et al., 2018)."""

from collections.abc import Iterator

import torch

from hpcrl.algos import (
    ActorCritic,
    Algorithm,
    Batch,
    Extras,
    LossBatch,
    Metrics,
    ModelConfig,
    Sequences,
    Trainer,
    Unrolls,
)
from hpcrl.algos.losses import policy_change, vtrace
from hpcrl.config.algos import IMPALAConfig


class IMPALA(Algorithm):
    """An actor-critic algorithm that corrects for policy lag with V-trace."""

    Config = IMPALAConfig
    config: IMPALAConfig
    model: ActorCritic
    learner_only = ("critic", "critic_encoder")

    def build(self, model: ModelConfig) -> ActorCritic:
        return ActorCritic(self.spec, model, normalize_observations=self.config.normalize_observations)

    def prepare(self, trainer: Trainer) -> None:
        self._extras = Extras(self, trainer)
        parameters = [*self.model.parameters(), *self.extra.parameters()]
        self.optimizer = trainer.make_optimizer("adam", parameters, epsilon=1e-5)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        batch = Sequences(unrolls, trainer)
        batch.observation = self.model.encoder.arrange(batch.observation)
        self.model.observe(batch.seen(), trainer.ranks.sum)
        trainer.log(learning_rate=trainer.learning_rate)
        for _ in range(self.config.epochs):
            yield trainer.compiled(
                self.update, batch, trainer, trainer.learning_rate, self.config.entropy_weight
            )

    def update(self, batch: Sequences, trainer: Trainer, rate: float, entropy_weight: float) -> Metrics:
        config, model, steps = self.config, self.model, batch.steps
        reward = trainer.weigh(steps["reward"])
        (outputs, values, _), features = self._extras.forward(model, batch.observation, batch.memory)
        value = batch.now(values[:, 0])
        log_prob, entropy = model.distribution(
            batch.now(outputs).flatten(0, 1), steps["action"].flatten(0, 1)
        )
        log_prob = log_prob.view_as(value)
        target, advantage = vtrace(
            log_ratio=log_prob - steps["log_prob"],
            reward=reward,
            value=value,
            next_value=batch.next(values[:, 0]),
            terminated=steps["terminated"],
            cut=steps["truncated"],
            discount=config.discount,
            trace_decay=config.trace_decay,
            rho_clip=config.rho_clip,
            trace_clip=config.trace_clip,
            policy_rho_clip=config.policy_rho_clip,
        )
        policy_loss, value_loss = -(log_prob * advantage).mean(), (target - value).square().mean()
        loss = policy_loss + config.value_weight * value_loss - entropy_weight * entropy.mean()
        metrics = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy.mean())
        with torch.no_grad():
            change = policy_change(log_prob=log_prob, acting_log_prob=steps["log_prob"], clip=0.0)
            metrics |= dict(approx_kl=change["approx_kl"], td_error=(target - value).abs().mean())

        def transitions() -> Batch:
            action = steps["action"].flatten(0, 1)
            discount = (~steps["terminated"].flatten()).float()
            return Batch(None, None, batch.seen(), action, reward.flatten(), discount, batch.following())

        extra = LossBatch(transitions, features, outputs, lambda rows: batch.now(rows).flatten(0, 1))
        loss = self._extras.added_to(loss, extra, metrics)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, value.numel(), rate)}
