"""Implements behaviour cloning, from a dataset or from an expert that collectors run."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpcrl.algos import (
    Acting,
    ActorCritic,
    Decision,
    Memory,
    Metrics,
    Minibatch,
    ModelConfig,
    Samples,
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.algos.built_in import BuiltIn
from hpcrl.config.algos import BCConfig
from hpcrl.models.modes import evaluating


class BC(BuiltIn):
    """Behaviour cloning with PPO's network, so that PPO can start from the cloned weights.

    The critic and the standard deviations of continuous actions stay untrained.
    """

    Config = BCConfig
    config: BCConfig
    model: ActorCritic
    learner_only = ("critic", "critic_encoder")

    def build(self, model: ModelConfig) -> ActorCritic:
        return ActorCritic(self.spec, model, normalize_observations=self.config.normalize_observations)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        decision, state = super().explore(observation, memory, acting)
        return {"action": decision["action"]}, state

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = self._policy_optimizer(trainer, "adam", self.model, epsilon=1e-8)
        self.replay = trainer.make_replay(by_uses=True) if self.config.expert else None

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config, metrics = self.config, {}
        if self.replay is not None:
            self.replay.add(unrolls, np.full((len(unrolls), unrolls.length), float(config.max_reuse)))
        elif count := int(unrolls.origin["held_out"].sum()):
            metrics = self._validate(unrolls.take(slice(-count, None)), trainer)
            unrolls = unrolls.take(slice(-count))
        updates = config.batch_steps // max(config.batch_size, unrolls.length if self.model.state_size else 1)
        for epoch in range(config.epochs):
            drawn = (
                unrolls if self.replay is None else self.replay.spend(len(unrolls), trainer.rng).unpacked()
            )
            samples = Samples(drawn, trainer)
            if not epoch:
                self.model.observe(samples.observation, trainer.ranks.sum)
            labels = self._labels(drawn) | (samples.transitions() if self._has_extra_losses else {})
            for batch in samples.minibatches(labels, updates):
                yield metrics | trainer.compiled(
                    self._update, batch, trainer, samples, self._learning_rate(trainer)
                )
                metrics = {}

    def _update(self, batch: Minibatch, trainer: Trainer, samples: Samples, rate: float) -> Metrics:
        losses = self._losses(batch, trainer, samples) if batch.size else {}
        return losses | {"grad_norm": self.optimizer.step(losses.get("loss"), batch.size, rate)}

    @staticmethod
    def _labels(unrolls: Unrolls) -> dict[str, np.ndarray]:
        return {
            name: array for name, array in unrolls.steps.items() if name.startswith(("teacher_", "weight"))
        }

    @torch.no_grad()
    def _validate(self, unrolls: Unrolls, trainer: Trainer) -> Metrics:
        samples = Samples(unrolls, trainer)
        totals: dict[str, tuple[Any, Any]] = {}
        count = math.ceil(samples.size / max(1, trainer.share(self.config.batch_size)))  # so that each fits
        for batch in filter(lambda one: one.size, samples.minibatches(self._labels(unrolls), count)):
            # The loss is a mean over all steps, and the accuracy one over those that have a weight.
            weights: dict[str, Any] = {"loss": batch.size, "accuracy": batch.targets["weight"].sum()}
            with evaluating(self.model):
                losses = self._losses(batch, trainer)
            for name, value in losses.items():
                total, weight = totals.get(name, (0, 1e-9))
                totals[name] = total + value * weights[name], weight + weights[name]
        return {f"validation_{name}": total / weight for name, (total, weight) in totals.items()}

    def _losses(self, batch: Minibatch, trainer: Trainer, samples: Samples | None = None) -> Metrics:
        """Returns the loss and the accuracy. With `samples`, the loss includes any extra ones."""
        outputs, _ = trainer.forward(self.model.policy, batch.observation, batch.memory)
        losses, agreement = self.model.distribution.mismatch(outputs, batch.targets["teacher_action"])
        if self.config.fit == "logits":
            losses = (outputs - batch.targets["teacher_outputs"]).square().mean(1)
        weight = batch.targets.get("weight", torch.ones_like(losses))
        metrics = {"loss": (losses * weight).mean()}
        if self.spec.actions.choices:
            metrics["accuracy"] = (agreement * weight).sum() / weight.sum().clamp(min=1e-9)
        if samples and self._has_extra_losses:
            extra = samples.loss_batch(batch, outputs, self._features)
            metrics["loss"] = metrics["loss"] + self._extra_loss(extra, metrics, trainer)
        return metrics
