"""Proximal policy optimisation (Schulman et al., 2017).

Each iteration computes advantages for a fresh batch once, and then passes over it for some epochs, with one
update for each minibatch. The network is `ActorCritic`, and the settings are `PPOConfig`.
"""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos import (
    Acting,
    ActorCritic,
    Algorithm,
    Decision,
    Extras,
    LossBatch,
    Memory,
    Metrics,
    Minibatch,
    ModelConfig,
    Samples,
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.algos.adaptive_rate import AdaptiveRate
from hpcrl.algos.estimates import estimate
from hpcrl.algos.losses import clipped_surrogate, clipped_value_error, generalized_advantages, policy_change
from hpcrl.config.algos import PPOConfig
from hpcrl.models.networks import critic_parameters, observe_for_critic

_MAX_IMPORTANCE = 100.0  # bounds the say of a step whose action was very unlikely when it was taken


class PPO(Algorithm):
    """PPO with a clipped surrogate and GAE, and optionally a critic warm-up and a KL penalty to a teacher."""

    Config: ClassVar[type[PPOConfig]] = PPOConfig
    config: PPOConfig
    model: ActorCritic
    learner_only: ClassVar[tuple[str, ...]] = ("critic", "critic_encoder")
    adaptive_rate: AdaptiveRate | None = None

    def build(self, model: ModelConfig) -> ActorCritic:
        values = self.spec.reward_channels if self.config.value_per_channel else 1
        normalize = self.config.normalize_observations
        return ActorCritic(self.spec, model, normalize_observations=normalize, values=values)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        """Samples from the policy, and records each action's "log_prob"."""
        if self.model.critic is not None or self.model.state_size:
            return super().explore(observation, memory, acting)
        # With shared layers the value comes almost free, and saves the learner a pass.
        outputs, value, state = self.model(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {"action": action, "log_prob": log_prob, "value": self.model.value_scale.inverse(value)}, state

    def prepare(self, trainer: Trainer) -> None:
        if not self.config.normalize_returns:  # the weights of init_from may have come with a scale
            self.model.value_scale.reset()
        self._extras = Extras(self, trainer)
        parameters = [*self.model.parameters(), *self.extra.parameters()]
        self.optimizer = trainer.make_optimizer("adam", parameters, epsilon=self.config.optimizer_epsilon)
        if self.config.clip_critic_apart:
            self.optimizer.clip_apart(critic_parameters(self.model))
        if self.config.desired_kl:
            self.adaptive_rate = AdaptiveRate(self.config.desired_kl)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config, rate = self.config, trainer.learning_rate
        is_warming_up = self._is_warming_up(trainer)
        if self.adaptive_rate and not is_warming_up:  # each update then logs its own rate
            self.adaptive_rate.begin_iteration(rate)
        else:
            trainer.log(learning_rate=rate)
        settings = rate, config.clip, config.entropy_weight, is_warming_up
        epoch = []  # each update's approx_kl, with its steps
        for batch in self.minibatches(unrolls, trainer):
            metrics = trainer.compiled(self.update, batch, trainer, *settings)
            yield metrics
            epoch.append((metrics.get("approx_kl", 0.0), batch.size))
            if len(epoch) == self._minibatch_count:
                if config.target_kl is not None and _mean_over_ranks(epoch, trainer) > config.target_kl:
                    return
                epoch = []

    def minibatches(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Minibatch]:
        """Returns the shuffled minibatches of all epochs."""
        samples = Samples(unrolls, trainer)
        samples.observation = self.model.encoder.arrange(samples.observation)
        if self._is_warming_up(trainer):  # new statistics would change the policy
            observe_for_critic(self.model, samples.observation, trainer.ranks.sum)
        else:
            self.model.observe(samples.observation, trainer.ranks.sum)
        return samples.minibatches(self._targets(samples, trainer), self._minibatch_count, self.config.epochs)

    @torch.no_grad()
    def _targets(self, samples: Samples, trainer: Trainer) -> Tensors:
        """Returns what `update` needs of each step, [unrolls, steps, ...]."""
        config, steps = self.config, samples.unrolls.steps
        is_lagging = config.max_lag > 0
        # These settings compare with what the present network makes of the steps, not with any record.
        is_compared = is_lagging or config.desired_kl is not None or config.value_clip is not None
        present = estimate(self.model, samples, trainer, config.minibatch_size, log_prob=is_compared)
        # [unrolls, steps, values]: the critic has a value for each reward channel, or one for their sum.
        advantages = generalized_advantages(
            reward=steps["reward"] if config.value_per_channel else trainer.weigh(steps["reward"])[..., None],
            value=present.value,
            next_value=present.next_value,
            terminated=steps["terminated"][..., None],
            cut=steps["truncated"][..., None],
            discount=config.discount,
            trace_decay=config.gae_lambda,
        )
        returns = advantages + present.value
        targets = {"action": steps["action"], "log_prob": steps["log_prob"]}
        if config.value_clip is not None:  # the critic's own outputs, so before their scale changes
            targets["first_value"] = self.model.value_scale(present.value)
        if config.normalize_returns:
            self.model.value_scale.update(returns.flatten(0, 1), trainer.ranks.sum)
        value = self._combined(present.value, trainer)
        advantage = self._combined(advantages, trainer)
        trainer.log(**trainer.explained_variance(value, value + advantage))

        if config.teacher:
            targets["teacher_outputs"] = steps["teacher_outputs"]
        targets["return"] = self.model.value_scale(returns)
        targets["advantage"] = trainer.standardized(advantage)  # over the whole batch
        if self.adaptive_rate and present.outputs is not None:
            targets["first_policy"] = self.model.distribution.snapshot(present.outputs)
        if is_lagging and present.log_prob is not None:
            # Older weights acted. The ratio is then clipped around the present policy, and each step is
            # weighted by that policy's ratio to the one that acted (Hilton et al., 2021).
            targets["advantage"] *= (present.log_prob - steps["log_prob"]).exp().clamp(max=_MAX_IMPORTANCE)
            targets["log_prob"] = present.log_prob
        return targets

    def update(
        self,
        batch: Minibatch,
        trainer: Trainer,
        rate: float | Tensor,
        clip: float,
        entropy_weight: float,
        is_warming_up: bool,
    ) -> Metrics:
        """Takes one step on policy_loss + value_weight * value_loss - entropy_weight * entropy."""
        config, model, targets = self.config, self.model, batch.targets
        if not batch.size:  # the other ranks have steps, and need this one for the average
            if self.adaptive_rate and not is_warming_up:
                rate = self.adaptive_rate.follow(trainer.mean(torch.zeros(0, device=trainer.device)))
            self.optimizer.step(None, 0, rate)
            return {}

        def weighted(values: Tensor) -> Tensor:  # in a team, only the agents that acted have a weight
            return values * targets["weight"] if "weight" in targets else values

        def mean(values: Tensor) -> Tensor:
            return weighted(values).mean()

        (outputs, value, _), features = self._extras.forward(
            model, batch.observation, batch.memory, is_warming_up
        )
        metrics = {"value_loss": self._value_loss(value, targets)}
        loss = config.value_weight * metrics["value_loss"]
        if not is_warming_up:
            log_prob, entropy = model.distribution(outputs, targets["action"])
            surrogate = clipped_surrogate(
                log_prob=log_prob,
                acting_log_prob=targets["log_prob"],
                advantage=targets["advantage"],
                clip=clip,
            )
            metrics["policy_loss"] = mean(surrogate)
            metrics["entropy"] = mean(entropy)
            metrics |= policy_change(
                log_prob=log_prob, acting_log_prob=targets["log_prob"], clip=clip, mean=mean
            )
            loss = loss + metrics["policy_loss"] - entropy_weight * metrics["entropy"]
            if config.teacher:
                divergence = model.distribution.divergence(outputs, targets["teacher_outputs"])
                metrics["teacher_kl"] = weighted(divergence).sum() / len(divergence)  # of a joint action
                loss = loss + config.teacher_weight * metrics["teacher_kl"]
            loss = self._extras.added_to(loss, LossBatch(batch.transitions, features, outputs), metrics)
            if self.adaptive_rate:
                moved = model.distribution.divergence_since(targets["first_policy"], outputs)
                metrics["kl"] = trainer.mean(weighted(moved))  # over all ranks, so that their rates agree
                rate = metrics["learning_rate"] = self.adaptive_rate.follow(metrics["kl"])
        # The step averages the gradient over the ranks, and clips its norm to algo.max_grad_norm.
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, batch.size, rate)}

    def _value_loss(self, value: Tensor, targets: Tensors) -> Tensor:
        if (clip := self.config.value_clip) is None:
            return torch.nn.functional.mse_loss(value, targets["return"])
        return clipped_value_error(
            value=value, first_value=targets["first_value"], target=targets["return"], clip=clip
        ).mean()

    def _combined(self, values: Tensor, trainer: Trainer) -> Tensor:
        """Turns values or advantages, [unrolls, steps, values], into one for each log-probability."""
        return trainer.weigh(values) if self.config.value_per_channel else values[..., 0]

    def _is_warming_up(self, trainer: Trainer) -> bool:
        """Returns whether only the critic learns in this iteration."""
        return trainer.player_steps - trainer.new_steps < self.config.value_warmup_steps

    @property
    def _minibatch_count(self) -> int:
        """Returns the updates of an epoch. A recurrent model's minibatch has at least one whole unroll."""
        config = self.config
        return config.batch_steps // max(
            config.minibatch_size, config.unroll_steps if self.model.state_size else 1
        )


def _mean_over_ranks(means: list[tuple[Tensor | float, int]], trainer: Trainer) -> float:
    """Combines means, each with its count. Reading them waits for the GPU."""
    total = float(sum(mean * count for mean, count in means))
    total, steps = trainer.ranks.sum(np.array([total, sum(count for _, count in means)]))
    return total / steps
