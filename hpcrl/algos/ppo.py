"""Implements proximal policy optimisation (Schulman et al., 2017)."""

import functools
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos import Metrics, Minibatch, Tensors, Trainer, Unrolls
from hpcrl.algos.losses import clipped_surrogate, policy_change
from hpcrl.algos.policy_gradient import PolicyGradient
from hpcrl.config.algos import PPOConfig

_MAX_IMPORTANCE = 100.0  # bounds the say of a step whose action was very unlikely when it was taken


class PPO(PolicyGradient):
    """PPO with a clipped surrogate and GAE, and optionally a critic warm-up and a KL penalty to a teacher."""

    Config: ClassVar[type[PPOConfig]] = PPOConfig
    config: PPOConfig

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        target, epoch = self.config.target_kl, []
        for minibatch in self.minibatches(unrolls.unpacked(), trainer):
            yield (metrics := self.update(minibatch, trainer))
            if target is not None:
                epoch.append((metrics.get("approx_kl", 0.0) * minibatch.size, minibatch.size))
            if len(epoch) == self._minibatch_count(
                self.config.minibatch_size
            ):  # not at each update, as reading it waits for the GPU
                kl, steps = trainer.ranks.sum(
                    np.array([float(sum(part)) for part in zip(*epoch, strict=True)])
                )
                if kl / steps > target:
                    return
                epoch = []

    def minibatches(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Minibatch]:
        """Updates the normalisers, computes the targets, and returns the minibatches of all epochs."""
        size = self.config.minibatch_size
        # During the critic's warm-up, new statistics would change the policy.
        samples, targets = self._prepared(unrolls, trainer, size, observes=not self._is_warming_up(trainer))
        targets["advantage"] = trainer.standardized(targets["advantage"])
        if "present_log_prob" in targets:
            log_ratio = targets["present_log_prob"] - targets["log_prob"]
            targets["importance"] = log_ratio.exp().clamp(max=_MAX_IMPORTANCE)
        return samples.minibatches(targets, self._minibatch_count(size), self.config.epochs)

    def _is_warming_up(self, trainer: Trainer) -> bool:
        return trainer.player_steps - trainer.new_steps < self.config.value_warmup_steps

    def update(self, batch: Minibatch, trainer: Trainer) -> Metrics:
        if not batch.size:
            self.optimizer.step(None, 0, trainer.learning_rate)
            return {}
        scheduled = self._learning_rate(trainer), self.config.clip, self.config.entropy_weight
        return trainer.compiled(self._update, batch, self._is_warming_up(trainer), trainer, *scheduled)

    def _policy_mean(self, values: Tensor, targets: Tensors) -> Tensor:
        return values.mean()

    def _update(
        self,
        batch: Minibatch,
        warming_up: bool,
        trainer: Trainer,
        rate: float,
        clip: float,
        entropy_weight: float,
    ) -> Metrics:
        config, targets = self.config, batch.targets
        outputs, value, _ = trainer.forward(self.model, batch.observation, batch.memory, warming_up)
        metrics = {"value_loss": torch.nn.functional.mse_loss(value, targets["return"])}
        loss = config.value_weight * metrics["value_loss"]
        if not warming_up:
            log_prob, entropy = self.model.distribution(outputs, targets["action"])
            mean = functools.partial(self._policy_mean, targets=targets)
            metrics["entropy"] = mean(entropy)
            # On data from older weights, the range is around the policy with which this iteration began, and
            # each step is weighted by that policy's ratio to the one that acted (Hilton et al., 2021).
            anchor = targets.get("present_log_prob", targets["log_prob"])
            advantage = targets["advantage"]
            if "importance" in targets:
                advantage = advantage * targets["importance"]
            ratio: dict = dict(log_prob=log_prob, acting_log_prob=anchor, clip=clip)
            metrics["policy_loss"] = mean(clipped_surrogate(advantage=advantage, **ratio))
            metrics |= policy_change(**ratio, mean=mean)
            loss = loss + metrics["policy_loss"] - entropy_weight * metrics["entropy"]
            if config.teacher:
                metrics["teacher_kl"] = self.model.distribution.divergence(
                    outputs, targets["teacher_outputs"]
                ).mean()
                loss = loss + config.teacher_weight * metrics["teacher_kl"]
            loss = loss + self._added_loss(batch, outputs, metrics, trainer)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, batch.size, rate)}
