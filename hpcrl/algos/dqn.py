"""Implements deep Q-learning, with each part of Rainbow (Hessel et al., 2018) as a setting."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpcrl.algos import (
    Acting,
    Batch,
    Decision,
    DistributionalQNetwork,
    Draw,
    Memory,
    Metrics,
    ModelConfig,
    Network,
    Tensors,
    Trainer,
    Unrolls,
    make_noisy,
    set_noise,
)
from hpcrl.algos.losses import categorical_loss, munchausen_target, q_learning_error, quantile_loss
from hpcrl.algos.q_learning import QLearning
from hpcrl.config.algos import DQNConfig

_Losses = tuple[Tensor, Tensor, Tensor, Metrics]  # the action values, each loss, each priority, and metrics


class DQN(QLearning):
    """Q-learning on single transitions from replay, with a feed-forward network."""

    Config = DQNConfig
    config: DQNConfig
    model: Any  # a QNetwork or a DistributionalQNetwork
    target: Any

    def build(self, model: ModelConfig) -> Network:
        config = self.config
        if config.distribution:
            values = torch.linspace(config.min_value, config.max_value, config.atoms)
            support = values if config.distribution == "categorical" else None
            network: Network = DistributionalQNetwork(
                self.spec, model, config.atoms, support, dueling=config.dueling
            )
        else:
            network = super().build(model)
        if config.noisy:
            make_noisy(network)
        return network

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        if not self.config.noisy:
            return super().explore(observation, memory, acting)
        set_noise(self.model, True)
        decision = super().explore(observation, memory, acting)
        set_noise(self.model, False)  # the same network may also play greedily
        return decision

    def prepare(self, trainer: Trainer) -> None:
        set_noise(self.model, True)
        super().prepare(trainer)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        self.replay.add(unrolls)
        upcoming = None
        for left in reversed(range(trainer.updates_due())):
            self._move_target(trainer)
            batch = upcoming() if upcoming else self.batch(trainer.draw(), trainer)
            upcoming = None
            # Prefetch the next batch only if no new unrolls or target move come before its update.
            # A noisy target draws random numbers, which a prefetch must not.
            if left and (trainer.updates + 1) % self.config.target_every_updates and not self.config.noisy:
                upcoming = trainer.ahead(functools.partial(self.batch, trainer.draw(), trainer))
            yield self.update(batch, trainer)

    @torch.no_grad()
    def batch(self, draw: Draw, trainer: Trainer) -> Batch:
        """Reads the drawn transitions from replay and runs the target network on their next observations."""
        batch, arrange = trainer.read(draw), self.model.encoder.arrange
        following = arrange(batch.next_observation)
        if self.config.distribution:
            next_q = trainer.forward(self.target.atoms, following)
        else:
            next_q, _ = trainer.forward(self.target, following)
        return batch._replace(
            observation=arrange(batch.observation), next_observation=following, next_q=next_q
        )

    def update(self, batch: Batch, trainer: Trainer) -> Metrics:
        metrics, error = trainer.compiled(
            self._update, batch, batch.next_q, trainer, self._learning_rate(trainer)
        )
        if batch.weight is not None:
            trainer.fetch(error, functools.partial(self.replay.reprioritize, batch.place))
        return metrics

    def _update(self, batch: Batch, next_q: Tensor, trainer: Trainer, rate: float) -> tuple[Metrics, Tensor]:
        """Returns the metrics, and each transition's priority."""
        learn = self._distribution_losses if self.config.distribution else self._value_losses
        q, losses, priority, metrics = learn(batch, next_q, trainer)
        loss = (losses if batch.weight is None else losses * batch.weight).mean()
        loss = self._with_extra_loss(loss, batch, q, metrics, trainer)
        return {"loss": loss, **metrics, "grad_norm": self.optimizer.step(loss, len(q), rate)}, priority

    @torch.no_grad()
    def _selector(self, batch: Batch, next_q: Tensor, trainer: Trainer) -> Tensor:
        return trainer.forward(self.model, batch.next_observation)[0] if self.config.double else next_q

    def _value_losses(self, batch: Batch, next_q: Tensor, trainer: Trainer) -> _Losses:
        config = self.config
        step: dict = dict(action=batch.action, reward=batch.reward, discount=batch.discount, next_q=next_q)
        q, _ = trainer.forward(self.model, batch.observation)
        if config.munchausen is None:
            error = q_learning_error(q=q, next_selector=self._selector(batch, next_q, trainer), **step)
        else:
            step |= dict(weight=config.munchausen, temperature=config.munchausen_temperature)
            now, _ = trainer.forward(self.target, batch.observation)
            error = munchausen_target(q=now, **step) - _at(q, batch.action)
        return q, self._losses(error), error, self._diagnostics(q, error)

    def _distribution_losses(self, batch: Batch, next_atoms: Tensor, trainer: Trainer) -> _Losses:
        model, next_q = self.model, self.model.means(next_atoms, batch.next_observation)
        next_action = self._selector(batch, next_q, trainer).argmax(1)
        atoms, following = trainer.forward(model.atoms, batch.observation), _at(next_atoms, next_action)
        q, taken = model.means(atoms, batch.observation), _at(atoms, batch.action)
        error = batch.reward + batch.discount * _at(next_q, next_action) - _at(q, batch.action)
        metrics, support = self._diagnostics(q, error), model.support
        next_returns = following if support is None else support
        returns = batch.reward[:, None] + batch.discount[:, None] * next_returns
        if support is None:
            losses = quantile_loss(quantiles=taken, returns=returns)
        else:
            chances = following.softmax(1)
            losses = categorical_loss(logits=taken, returns=returns, probabilities=chances, support=support)
            is_outside = (returns < support[0]) | (returns > support[-1])
            metrics["clipped_mass"] = (chances * is_outside).sum(1).mean()
        return q, losses, losses, metrics


def _at(values: Tensor, action: Tensor) -> Tensor:
    """Picks each row's action from [N, actions, ...]."""
    return values[torch.arange(len(action), device=action.device), action]
