"""Defines `QLearning`, the base of DQN and R2D2."""

import numpy as np
from torch import Tensor

from hpcrl.algos import Acting, Decision, Memory, Metrics, ModelConfig, Network, QNetwork, Tensors, Trainer
from hpcrl.algos.built_in import BuiltIn
from hpcrl.algos.losses import huber
from hpcrl.config.algos import QLearningConfig


class QLearning(BuiltIn):
    """The base of DQN and R2D2: a Q-network, its target network, replay and epsilon-greedy exploration."""

    config: QLearningConfig
    model: Network

    def build(self, model: ModelConfig) -> Network:
        return QNetwork(self.spec, model, dueling=self.config.dueling)

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Tensor | None]:
        return self.model(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        q, state = self.model(observation, memory)
        at_random = acting.rng.random(len(q)) < self.config.epsilon.at(acting.env_steps, acting.rung)
        return {
            "action": np.where(
                at_random, self.random_actions(observation, acting.rng), q.numpy(force=True).argmax(1)
            )
        }, state

    def prepare(self, trainer: Trainer) -> None:
        self.target = trainer.make_target("target", self.model)
        self.optimizer = self._policy_optimizer(trainer, "adam", self.model, epsilon=1e-8)
        self.replay = trainer.make_replay()

    def _move_target(self, trainer: Trainer) -> None:
        if trainer.updates % self.config.target_every_updates == 0:
            trainer.move_target(self.target, self.model, self.config.target_step)

    def _losses(self, error: Tensor) -> Tensor:
        return huber(error) if self.config.loss == "huber" else error.square()

    @staticmethod
    def _diagnostics(q: Tensor, error: Tensor) -> Metrics:
        return {"q": q.detach().amax(1).mean(), "td_error": error.detach().abs().mean()}
