"""Behaviour cloning, from a dataset or from an expert that labels the env's steps."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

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
from hpcrl.config.algos import BCConfig
from hpcrl.models.modes import evaluating


class Mismatch(NamedTuple):
    """How a policy differs from the expert at each of N steps."""

    loss: Tensor
    correct: Tensor  # how many of the `graded` discrete actions it predicts
    graded: Tensor


class BC(Algorithm):
    """Behaviour cloning with PPO's network, so that PPO can start from the cloned weights.

    The critic and the standard deviations of continuous actions stay untrained.
    """

    Config: ClassVar[type[BCConfig]] = BCConfig
    config: BCConfig
    model: ActorCritic
    learner_only: ClassVar[tuple[str, ...]] = ("critic", "critic_encoder")

    def build(self, model: ModelConfig) -> ActorCritic:
        return ActorCritic(self.spec, model, normalize_observations=self.config.normalize_observations)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        decision, state = super().explore(observation, memory, acting)
        return {"action": decision["action"]}, state

    def prepare(self, trainer: Trainer) -> None:
        self._extras = Extras(self, trainer)
        self.optimizer = trainer.make_optimizer("adam", [*self.model.parameters(), *self.extra.parameters()])
        self.replay = trainer.make_replay(by_uses=True) if self.config.expert else None

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        config, rate = self.config, trainer.learning_rate
        trainer.log(learning_rate=rate)
        metrics = {}
        if self.replay is not None:
            self.replay.add(unrolls, np.full((len(unrolls), unrolls.length), float(config.max_reuse)))
        elif count := int(unrolls.origin["held_out"].sum()):
            metrics = self._validate(unrolls.take(slice(-count, None)), trainer)
            unrolls = unrolls.take(slice(-count))
        updates = config.batch_steps // max(config.batch_size, unrolls.length if self.model.state_size else 1)
        for epoch in range(config.epochs):
            drawn = unrolls if self.replay is None else self.replay.spend(len(unrolls))
            samples = Samples(drawn, trainer)
            if not epoch:
                self.model.observe(samples.observation, trainer.ranks.sum)
            for batch in samples.minibatches(_labels(drawn), updates):
                yield metrics | trainer.compiled(self.update, batch, trainer, rate)
                metrics = {}

    def update(self, batch: Minibatch, trainer: Trainer, rate: float) -> Metrics:
        if not batch.size:
            return {"grad_norm": self.optimizer.step(None, 0, rate)}
        (outputs, _), features = self._extras.forward(self.model.policy, batch.observation, batch.memory)
        metrics, _ = self._losses(outputs, batch)
        extra = LossBatch(batch.transitions, features, outputs)
        metrics["loss"] = self._extras.added_to(metrics["loss"], extra, metrics)
        return metrics | {"grad_norm": self.optimizer.step(metrics["loss"], batch.size, rate)}

    @torch.no_grad()
    def _validate(self, unrolls: Unrolls, trainer: Trainer) -> Metrics:
        samples = Samples(unrolls, trainer)
        totals: dict[str, tuple[Any, Any]] = {}
        count = math.ceil(samples.size / max(1, trainer.share(self.config.batch_size)))  # so that each fits
        for batch in filter(lambda batch: batch.size, samples.minibatches(_labels(unrolls), count)):
            with evaluating(self.model):
                outputs, _ = trainer.forward(self.model.policy, batch.observation, batch.memory)
            metrics, graded = self._losses(outputs, batch)
            # The loss is a mean over all steps, and the accuracy one over the actions that have a weight.
            weights: dict[str, Any] = {"loss": batch.size, "accuracy": graded}
            for name, value in metrics.items():
                total, weight = totals.get(name, (0, 1e-9))
                totals[name] = total + value * weights[name], weight + weights[name]
        return {f"validation_{name}": total / weight for name, (total, weight) in totals.items()}

    def _losses(self, outputs: Tensor, batch: Minibatch) -> tuple[Metrics, Tensor]:
        """Returns the loss and, for discrete actions, the accuracy. Then the weight of the actions graded."""
        found = self._mismatch(outputs, batch)
        weight = batch.targets.get("weight", 1.0)
        metrics, graded = {"loss": (found.loss * weight).mean()}, (found.graded * weight).sum()
        if self.spec.actions.choices:
            metrics["accuracy"] = (found.correct * weight).sum() / graded.clamp(min=1e-9)
        return metrics, graded

    def _mismatch(self, outputs: Tensor, batch: Minibatch) -> Mismatch:
        losses, agreement = self.model.distribution.mismatch(outputs, batch.targets["teacher_action"])
        if self.config.fit == "logits":
            losses = (outputs - batch.targets["teacher_outputs"]).square().mean(1)
        return Mismatch(losses, agreement, torch.ones_like(agreement))


def _labels(unrolls: Unrolls) -> Tensors:
    return {name: labels for name, labels in unrolls.steps.items() if name.startswith(("teacher_", "weight"))}
