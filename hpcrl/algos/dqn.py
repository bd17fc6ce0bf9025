"""Deep Q-learning, with double Q, dueling heads, n-step returns and prioritized replay."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcrl.algos.base import Algorithm, Metrics
from hpcrl.algos.losses import huber, q_learning_error
from hpcrl.algos.trainer import Trainer
from hpcrl.config import DQNConfig, ModelConfig
from hpcrl.envs import Arrays, Spec
from hpcrl.models import QNetwork, Tensors
from hpcrl.replay import Unrolls


class Batch(NamedTuple):
    """Transitions on the device."""

    place: np.ndarray  # in the replay
    observation: Tensors
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensors
    weight: Tensor | None  # of importance, if they were drawn by priority


class DQN(Algorithm):
    model: QNetwork

    def __init__(self, config: DQNConfig, model: ModelConfig, spec: Spec) -> None:
        self._config = config
        self._choices = spec.actions.choices
        self.model = QNetwork(spec, model, dueling=config.dueling)

    def explore(self, observation: Arrays, rng: np.random.Generator, env_steps: int) -> Arrays:
        best = self.exploit(observation)
        at_random = rng.random(len(best)) < self._config.epsilon.at(env_steps)
        return {"action": np.where(at_random, rng.integers(self._choices, size=len(best)), best)}

    def best(self, observation: Tensors) -> Tensor:
        return self.model(observation).argmax(1)

    def prepare(self, trainer: Trainer) -> None:
        config = self._config
        self.target = trainer.make_target("target", self.model)
        self.optimizer = trainer.make_optimizer("adam", self.model.parameters(), epsilon=1e-8)
        self.replay = trainer.make_replay(config.priority_alpha if config.prioritized else 0.0)

    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        self.replay.add(unrolls)
        for _ in range(self._earned(trainer.env_steps) - self._earned(trainer.env_steps - trainer.new_steps)):
            if trainer.updates % self._config.target_every_updates == 0:
                self.target.load_state_dict(self.model.state_dict())
            yield self.update(self.draw(trainer.share(self._config.batch_size), trainer), trainer)

    def _earned(self, env_steps: int) -> int:
        """The updates that so many steps pay for."""
        return int(max(0, env_steps - self._config.warmup_steps) / self._config.steps_per_update)

    def draw(self, count: int, trainer: Trainer) -> Batch:
        return self.batch(*self.replay.sample(count, trainer.rng), trainer)

    def batch(self, index: np.ndarray, probability: np.ndarray, trainer: Trainer) -> Batch:
        config, weight = self._config, None
        drawn = self.replay.transitions(index, config.n_step, config.discount)
        if config.prioritized:
            beta = self._beta(trainer.updates)
            weight = trainer.tensor(trainer.importance_weights(probability, config.batch_size, beta))
        return Batch(
            place=index,
            observation=self.model.encoder.arrange(trainer.tensors(drawn.observation)),
            action=trainer.tensor(drawn.action),
            reward=trainer.tensor(drawn.reward.sum(1)),
            discount=trainer.tensor(drawn.discount),
            next_observation=self.model.encoder.arrange(trainer.tensors(drawn.next_observation)),
            weight=weight,
        )

    def update(self, batch: Batch, trainer: Trainer) -> Metrics:
        config = self._config
        with torch.no_grad():
            next_q = trainer.forward(self.target, batch.next_observation)
            next_selector = trainer.forward(self.model, batch.next_observation) if config.double else next_q
        q = trainer.forward(self.model, batch.observation)
        error = q_learning_error(
            q=q,
            action=batch.action,
            reward=batch.reward,
            discount=batch.discount,
            next_q=next_q,
            next_selector=next_selector,
        )
        losses = huber(error) if config.loss == "huber" else error.square()
        if batch.weight is not None:
            losses = losses * batch.weight
            trainer.fetch(error, functools.partial(self.replay.reprioritize, batch.place))
        loss = losses.mean()
        self.optimizer.step(loss, len(batch.place), trainer.learning_rate)
        return {"loss": loss, "q": q.detach().mean()}

    def _beta(self, updates: int) -> float:
        start, span = self._config.priority_beta, self._config.priority_beta_updates
        return start + (1 - start) * min(1.0, updates / span) if span else start
