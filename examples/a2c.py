"""Advantage actor-critic, as an algorithm of your own: algo=dict(name="a2c:A2C")."""

from collections.abc import Iterator

from pydantic import Field

from hpcrl.algos import (
    ActorCritic,
    Algorithm,
    Metrics,
    ModelConfig,
    OnPolicyConfig,
    Sequences,
    Trainer,
    Unrolls,
)
from hpcrl.algos.losses import generalized_advantages


class A2CConfig(OnPolicyConfig):
    learning_rate: float = Field(2e-3, gt=0)
    unroll_steps: int = Field(16, ge=1)
    batch_steps: int = Field(256, ge=1)
    entropy_weight: float = Field(0.01, ge=0)


class A2C(Algorithm):
    Config = A2CConfig

    def build(self, model: ModelConfig) -> ActorCritic:
        return ActorCritic(self.spec, model, normalize_observations=False)

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = trainer.make_optimizer("adam", self.model.parameters())

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        batch = Sequences(unrolls, trainer)
        outputs, values, _ = trainer.forward(self.model, batch.observation, batch.memory)
        value = batch.now(values[:, 0])  # [unrolls, steps]
        advantage = generalized_advantages(
            reward=trainer.weigh(unrolls.steps["reward"]),
            value=value.detach(),
            next_value=batch.next(values[:, 0]).detach(),
            terminated=unrolls.steps["terminated"],
            cut=unrolls.steps["truncated"],
            discount=self.config.discount,
            trace_decay=1.0,
        )
        action = unrolls.steps["action"].flatten(0, 1)
        log_prob, entropy = self.model.distribution(batch.now(outputs).flatten(0, 1), action)
        policy_loss = -(log_prob * trainer.standardized(advantage).flatten()).mean()
        value_loss = (advantage + value.detach() - value).square().mean()
        loss = policy_loss + 0.05 * value_loss - self.config.entropy_weight * entropy.mean()
        self.optimizer.step(loss, value.numel(), trainer.learning_rate)  # averaged over all ranks
        yield {"policy_loss": policy_loss, "value_loss": value_loss}
