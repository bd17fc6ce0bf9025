"""Defines `PolicyGradient`, the base of PPO and A2C."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from hpcrl.algos import (
    Acting,
    ActorCritic,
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
from hpcrl.algos.base import DevicePolicy
from hpcrl.algos.batches import in_chunks
from hpcrl.algos.built_in import BuiltIn
from hpcrl.algos.losses import generalized_advantages
from hpcrl.config.algos import PolicyGradientConfig
from hpcrl.models.modes import evaluating

# A subclass that overrides one of these expects NumPy arrays in its unrolls.
_USE_NUMPY = ("explore", "outputs", "transform_rewards", "learn", "minibatches")


class PolicyGradient(BuiltIn):
    """An actor-critic that learns from each fresh batch, in minibatches, by generalised advantages."""

    config: PolicyGradientConfig
    model: ActorCritic
    learner_only: ClassVar[tuple[str, ...]] = ("critic", "critic_encoder")
    unsaved: ClassVar[tuple[str, ...]] = ("_samples",)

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

    def device_policy(self) -> DevicePolicy | None:
        base = next(one for one in type(self).__mro__ if PolicyGradient in one.__bases__)
        is_changed = any(
            getattr(type(self), name, None) is not getattr(base, name, None) for name in _USE_NUMPY
        )
        return None if is_changed or self.model.state_size or self.config.guide() else self._decide

    def _decide(self, observation: Tensors, generator: torch.Generator) -> Tensors:
        outputs, value, _ = self.model(observation)
        action = self.model.distribution.sample_on_device(outputs, generator)
        log_prob, _ = self.model.distribution(outputs, action)
        return {"action": action, "log_prob": log_prob, "value": self.model.value_scale.inverse(value)}

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = self._policy_optimizer(trainer, "adam", self.model, epsilon=1e-5)

    def _prepared(
        self, unrolls: Unrolls, trainer: Trainer, minibatch_size: int, *, observes: bool = True
    ) -> tuple[Samples, Tensors]:
        """Updates the normalisers. Returns the steps, and what the loss needs of each, [B, T, ...]."""
        samples = Samples(unrolls, trainer)
        self._samples = samples if self._has_extra_losses else None
        samples.observation = self.model.encoder.arrange(samples.observation)
        if observes:
            self.model.observe(samples.observation, trainer.ranks.sum)
        steps = trainer.tensors(unrolls.steps)
        is_lagging = self.config.max_lag > 0 and isinstance(unrolls, Unrolls)
        with evaluating(self.model):  # so that a value does not depend on the other steps of its pass
            size = max(1, trainer.share(minibatch_size))
            estimates = estimate(self.model, unrolls, samples, trainer, size, is_lagging=is_lagging)
        targets = self._targets(steps, estimates.value, estimates.next_value, trainer)
        if estimates.log_prob is not None:
            targets["present_log_prob"] = estimates.log_prob
        return samples, targets | (samples.transitions() if self._has_extra_losses else {})

    def _minibatch_count(self, size: int) -> int:
        return self.config.batch_steps // max(size, self.config.unroll_steps if self.model.state_size else 1)

    @torch.no_grad()
    def _targets(self, steps: Tensors, value: Tensor, next_value: Tensor, trainer: Trainer) -> Tensors:
        config = self.config
        by_channel = generalized_advantages(
            reward=steps["reward"] if config.value_per_channel else trainer.weigh(steps["reward"])[..., None],
            value=value,
            next_value=next_value,
            terminated=steps["terminated"][..., None],
            cut=steps["truncated"][..., None],
            discount=config.discount,
            trace_decay=config.gae_lambda,
        )
        advantage, total = self._for_policy(by_channel, trainer), self._for_policy(value, trainer)
        trainer.log(**trainer.explained_variance(total, total + advantage))
        returns = by_channel + value
        if config.normalize_returns:
            self.model.value_scale.update(returns.flatten(0, 1), trainer.ranks.sum)
        recorded = {name: steps[name] for name in ("action", "log_prob", "teacher_outputs") if name in steps}
        return recorded | {"advantage": advantage, "return": self.model.value_scale(returns)}

    def _for_policy(self, values: Tensor, trainer: Trainer) -> Tensor:
        """Combines values or advantages, [B, T, the critic's outputs], into one for each log-probability."""
        return trainer.weigh(values) if self.config.value_per_channel else values[..., 0]

    def _added_loss(
        self, batch: Minibatch, outputs: Tensor, metrics: Metrics, trainer: Trainer
    ) -> Tensor | float:
        if not self._samples:
            return 0.0
        return self._extra_loss(self._samples.loss_batch(batch, outputs, self._features), metrics, trainer)


class Estimates(NamedTuple):
    """What the learner's present weights make of B unrolls of T steps."""

    log_prob: Tensor | None  # [B, T, ...]: of each action taken. None unless the data lags.
    value: Tensor  # [B, T, values]: of each step's observation
    next_value: Tensor  # the same, of the observation that followed


@torch.no_grad()
def estimate(
    model: ActorCritic, unrolls: Unrolls, samples: Samples, trainer: Trainer, size: int, *, is_lagging: bool
) -> Estimates:
    """Runs the model over the unrolls, in passes of at most `size` steps or one recurrent unroll.

    Unless the data `is_lagging`, the present weights made it, so what the collectors recorded still holds.
    """
    steps = unrolls.steps
    shape = len(unrolls), unrolls.length

    def predict(observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor]:
        outputs, value, _ = trainer.forward(model, observation, memory)
        return outputs, model.value_scale.inverse(value)

    if model.state_size:
        parts = []
        rows = max(1, size // unrolls.length)
        for start in range(0, len(unrolls), rows):
            batch = Sequences(unrolls.take(slice(start, start + rows)), trainer)
            outputs, values = predict(batch.observation, batch.memory)
            parts.append((batch.now(outputs).flatten(0, 1), batch.now(values), batch.next(values)))
        outputs, value, next_value = map(torch.cat, zip(*parts, strict=True))
    else:
        if "value" in steps and not is_lagging:
            value = trainer.tensor(steps["value"])
        else:
            outputs, value = in_chunks(predict, samples.observation, size)
            value = value.unflatten(0, shape)
        index, last = samples.cuts()
        _, last_value = in_chunks(predict, last, size)
        next_value = value.roll(-1, 1).flatten(0, 1).index_copy_(0, index, last_value).view_as(value)
    if not is_lagging:
        return Estimates(None, value, next_value)
    log_prob, _ = model.distribution(outputs, trainer.tensor(steps["action"]).flatten(0, 1))
    return Estimates(log_prob.unflatten(0, shape), value, next_value)
