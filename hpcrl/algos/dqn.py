"""Deep Q-learning, with double Q, dueling heads, n-step returns and prioritized replay."""

from collections.abc import Iterator

import numpy as np
import torch

from hpcrl.algos.base import Algorithm, Metrics, as_tensors
from hpcrl.algos.losses import huber, q_learning_error
from hpcrl.algos.trainer import Trainer
from hpcrl.config import DQNConfig, ModelConfig
from hpcrl.envs import Arrays, Spec
from hpcrl.models import QNetwork
from hpcrl.replay import Unrolls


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

    def exploit(self, observation: Arrays) -> np.ndarray:
        return self.model(as_tensors(observation)).numpy().argmax(1)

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
            yield self.update(
                *self.replay.sample(trainer.share(self._config.batch_size), trainer.rng), trainer
            )

    def _earned(self, env_steps: int) -> int:
        """The updates that so many steps pay for."""
        return int(max(0, env_steps - self._config.warmup_steps) / self._config.steps_per_update)

    def update(self, index: np.ndarray, probability: np.ndarray, trainer: Trainer) -> Metrics:
        config = self._config
        batch = self.replay.transitions(index, config.n_step, config.discount)
        with torch.no_grad():
            next_observation = trainer.tensors(batch.next_observation)
            next_q = trainer.forward(self.target, next_observation)
            next_selector = trainer.forward(self.model, next_observation) if config.double else next_q
        q = trainer.forward(self.model, trainer.tensors(batch.observation))
        error = q_learning_error(
            q=q,
            action=trainer.tensor(batch.action),
            reward=trainer.tensor(batch.reward.sum(1)),
            discount=trainer.tensor(batch.discount),
            next_q=next_q,
            next_selector=next_selector,
        )
        losses = huber(error) if config.loss == "huber" else error.square()
        if config.prioritized:
            weights = trainer.importance_weights(probability, config.batch_size, self._beta(trainer.updates))
            losses = losses * trainer.tensor(weights)
            self.replay.reprioritize(index, error.detach().cpu().numpy())
        loss = losses.mean()
        self.optimizer.step(loss, len(index), trainer.learning_rate)
        return {"loss": loss, "q": q.detach().mean()}

    def _beta(self, updates: int) -> float:
        start, span = self._config.priority_beta, self._config.priority_beta_updates
        return start + (1 - start) * min(1.0, updates / span) if span else start
