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


class Draw(NamedTuple):
    place: np.ndarray  # in the replay
    weight: np.ndarray | None  # of importance, if drawn by priority


class Batch(NamedTuple):
    """Transitions on the device, with all that does not depend on the weights being learned."""

    place: np.ndarray
    weight: Tensor | None
    observation: Tensors
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_observation: Tensors
    next_q: Tensor  # by the target network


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
        due = self._earned(trainer.env_steps) - self._earned(trainer.env_steps - trainer.new_steps)
        count, every = trainer.share(self._config.batch_size), self._config.target_every_updates
        upcoming = None
        for left in reversed(range(due)):
            if trainer.updates % every == 0:
                self.target.load_state_dict(self.model.state_dict())
            batch = upcoming() if upcoming else self.batch(self.draw(count, trainer), trainer)
            upcoming = None
            if left and (trainer.updates + 1) % every:  # neither replay nor target changes before it is used
                upcoming = trainer.ahead(functools.partial(self.batch, self.draw(count, trainer), trainer))
            yield self.update(batch, trainer)

    def _earned(self, env_steps: int) -> int:
        """The updates that so many steps pay for."""
        return int(max(0, env_steps - self._config.warmup_steps) / self._config.steps_per_update)

    def draw(self, count: int, trainer: Trainer) -> Draw:
        config, (place, probability) = self._config, self.replay.sample(count, trainer.rng)
        if not config.prioritized:
            return Draw(place, None)
        return Draw(
            place, trainer.importance_weights(probability, config.batch_size, self._beta(trainer.updates))
        )

    @torch.no_grad()
    def batch(self, draw: Draw, trainer: Trainer) -> Batch:
        drawn = self.replay.transitions(draw.place, self._config.n_step, self._config.discount)
        next_observation = self.model.encoder.arrange(trainer.tensors(drawn.next_observation))
        return Batch(
            place=draw.place,
            weight=None if draw.weight is None else trainer.tensor(draw.weight),
            observation=self.model.encoder.arrange(trainer.tensors(drawn.observation)),
            action=trainer.tensor(drawn.action),
            reward=trainer.tensor(drawn.reward.sum(1)),
            discount=trainer.tensor(drawn.discount),
            next_observation=next_observation,
            next_q=trainer.forward(self.target, next_observation),
        )

    def update(self, batch: Batch, trainer: Trainer) -> Metrics:
        config = self._config
        with torch.no_grad():
            next_selector = (
                trainer.forward(self.model, batch.next_observation) if config.double else batch.next_q
            )
        q = trainer.forward(self.model, batch.observation)
        error = q_learning_error(
            q=q,
            action=batch.action,
            reward=batch.reward,
            discount=batch.discount,
            next_q=batch.next_q,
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
