"""Defines `NetworkActor`, which implements `Actor` with an algorithm's network."""

import numpy as np
import torch

from hpcrl.algos.base import Algorithm
from hpcrl.algos.factory import state_size
from hpcrl.config import AlgoConfig
from hpcrl.envs import Arrays
from hpcrl.models import Memory, load_arrays
from hpcrl.models.distributions import best_action
from hpcrl.models.numpy_policy import with_numpy_policy
from hpcrl.rollout.actors import Acting
from hpcrl.store import weights


class NetworkActor:
    """An actor that runs an algorithm's network.

    With `greedy` it takes the best action and also returns the network's "outputs". Otherwise it explores as
    in training.
    """

    def __init__(self, algorithm: Algorithm, *, greedy: bool, device: torch.device | None = None) -> None:
        self.algorithm = algorithm
        self.state_size = state_size(algorithm)
        self.greedy = greedy
        self._device = device
        self._scheduled_for = -1  # the env steps to which the algorithm's schedules have been advanced
        algorithm.model.eval()
        if device:
            algorithm.model.to(device)
        elif not greedy and type(algorithm).__module__.startswith(
            "hpcrl."
        ):  # a user's code may replace layers
            with_numpy_policy(algorithm.model)

    def load(self, data: bytes) -> None:
        """Loads weights published by the learner, which may omit those that acting does not need."""
        load_arrays(self.algorithm.model, weights.decode(data), strict=False)

    def set_config(self, algo: AlgoConfig) -> None:
        self.algorithm.config, self._scheduled_for = algo, -1

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device) if self._device else torch.from_numpy(array)

    @torch.inference_mode()
    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        algorithm = self.algorithm
        # An algorithm may return the state that it was given, or change it in place. Without the copy, each
        # state would be a view that keeps the one before it alive, back to the first step.
        memory = Memory(self._tensor(state.copy()))
        tensors = {name: self._tensor(array) for name, array in observation.items()}
        if self.greedy:
            outputs, following = algorithm.outputs(tensors, memory)
            action = best_action(outputs, algorithm.spec.actions)
            decision = {"action": action.numpy(force=True), "outputs": outputs.numpy(force=True)}
        else:
            if acting.env_steps != self._scheduled_for:
                algorithm.config, self._scheduled_for = (
                    algorithm.config.at(acting.env_steps),
                    acting.env_steps,
                )
            decision, following = algorithm.explore(tensors, memory, acting)
        if following is None or not self.state_size:
            return decision, state
        return decision, following.numpy(force=True)
