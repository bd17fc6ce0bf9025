"""`NetworkActor`, the one way in which an algorithm's network chooses actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcrl.config import AlgoConfig
from hpcrl.envs import Arrays
from hpcrl.learning.algorithm import Algorithm
from hpcrl.models import StateLayout, Tensors, load_arrays, to_device
from hpcrl.models.distributions import best_action
from hpcrl.models.numpy_policy import with_numpy_policy
from hpcrl.rollout.actors import Acting
from hpcrl.store import weights

CPU = torch.device("cpu")


class NetworkActor:
    """An actor that runs an algorithm's network.

    With `greedy` it takes the best action and also returns the network's "outputs". Otherwise it explores as
    in training.
    """

    def __init__(self, algorithm: Algorithm, *, greedy: bool, device: torch.device = CPU) -> None:
        self.algorithm = algorithm
        self.greedy = greedy
        self._layout = StateLayout.of(algorithm.model)
        self.recorded_size = self._layout.size  # the part of the state that a learner needs
        self.state_size = self.recorded_size + (0 if greedy else algorithm.exploration_size)
        self.last_steps = tuple(filter(None, [self._layout.last_step]))
        self.device = device
        self._scheduled_for = -1  # the env steps to which the algorithm's schedules have been advanced
        algorithm.model.eval()
        algorithm.model.to(device)
        if device == CPU and not greedy:
            with_numpy_policy(algorithm.model)

    def load(self, data: bytes) -> None:
        """Loads weights published by the learner, which may omit those that acting does not need."""
        load_arrays(self.algorithm.model, weights.decode(data), strict=False)

    def set_config(self, algo: AlgoConfig) -> None:
        self.algorithm.config = algo
        self._scheduled_for = -1

    def advance(self, env_steps: int) -> None:
        """Gives the algorithm's scheduled settings their values after that many env steps."""
        if env_steps != self._scheduled_for and not self.greedy:
            self.algorithm.config = self.algorithm.config.at(env_steps)
            self._scheduled_for = env_steps

    @torch.no_grad()
    def decide(self, observation: Tensors, state: Tensor, acting: Acting) -> tuple[Tensors, Tensor]:
        """Does what `act` does, for tensors on the actor's device. It can be compiled, so `advance` first."""
        decision, following = self._decide(observation, state.clone(), acting)
        return {name: to_device(values, self.device) for name, values in decision.items()}, following

    @torch.inference_mode()
    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        self.advance(acting.env_steps)
        tensors = {name: to_device(array, self.device) for name, array in observation.items()}
        decision, following = self._decide(tensors, to_device(state.copy(), self.device), acting)
        arrays = {name: _as_array(values) for name, values in decision.items()}
        return arrays, following.numpy(force=True) if self.state_size else state

    def _decide(self, observation: Tensors, state: Tensor, acting: Acting) -> tuple[dict[str, Any], Tensor]:
        """`state` must be a copy, as an algorithm may change it in place, or return it."""
        algorithm = self.algorithm
        if is_shared := self.state_size > self.recorded_size:
            state, acting = (
                state[:, : self.recorded_size],
                acting._replace(state=state[:, self.recorded_size :].clone()),
            )
        memory = self._layout.memory(state)
        if self.greedy:
            outputs, following = algorithm.outputs(observation, memory)
            decision = {"action": best_action(outputs, algorithm.spec.actions), "outputs": outputs}
        else:
            decision, following = algorithm.explore(observation, memory, acting)
        if following is not None and self.recorded_size:
            state = self._layout.rows(following)
        return decision, torch.cat([state, acting.state], 1) if is_shared else state


def _as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else values
