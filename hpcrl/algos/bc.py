"""Implements behaviour cloning, from a dataset or from an expert that collectors run."""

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
    Tensors,
    Trainer,
    Unrolls,
)
from hpcrl.config.algos import BCConfig


class BC(Algorithm):
    """Behaviour cloning with PPO's network, so that PPO can start from the cloned weights.

    The critic and the standard deviations of continuous actions stay untrained.
    """

    Config = BCConfig
    config: BCConfig
    model: ActorCritic
    learner_only = ("critic",)

    def build(self, model: ModelConfig) -> ActorCritic:
        return ActorCritic(self.spec, model, normalize_observations=self.config.normalize_observations)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        decision, state = super().explore(observation, memory, acting)
        return {"action": decision["action"]}, state

    def prepare(self, trainer: Trainer) -> None:
        self.optimizer = trainer.make_optimizer("adam", self.model.parameters())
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
                self.model.encoder.observe(samples.observation, trainer.ranks.sum)
            for batch in samples.minibatches(self._labels(drawn), updates):
                losses = self._losses(batch, trainer) if batch.size else {}
                self.optimizer.step(losses.get("loss"), batch.size, trainer.learning_rate)
                yield losses | metrics
                metrics = {}

    @staticmethod
    def _labels(unrolls: Unrolls) -> dict[str, np.ndarray]:
        return {
            name: array for name, array in unrolls.steps.items() if name.startswith(("teacher_", "weight"))
        }

    @torch.no_grad()
    def _validate(self, unrolls: Unrolls, trainer: Trainer) -> Metrics:
        self.model.eval()
        (batch,) = Samples(unrolls, trainer).minibatches(self._labels(unrolls), 1)
        losses = self._losses(batch, trainer)
        self.model.train()
        return {f"validation_{name}": value for name, value in losses.items()}

    def _losses(self, batch: Minibatch, trainer: Trainer) -> Metrics:
        outputs, _ = trainer.forward(self.model.policy, batch.observation, batch.memory)
        losses, agreement = self.model.distribution.mismatch(outputs, batch.targets["teacher_action"])
        if self.config.fit == "logits":
            losses = (outputs - batch.targets["teacher_outputs"]).square().mean(1)
        weight = batch.targets.get("weight", torch.ones_like(losses))
        metrics = {"loss": (losses * weight).mean()}
        if self.spec.actions.choices:
            metrics["accuracy"] = (agreement * weight).sum() / weight.sum().clamp(min=1e-9)
        return metrics
