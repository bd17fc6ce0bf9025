"""An algorithm's network as an actor."""

import numpy as np
import torch

from hpcrl.algos.base import Algorithm
from hpcrl.algos.building import state_size
from hpcrl.envs import Arrays
from hpcrl.envs.acting import Acting
from hpcrl.models import Memory
from hpcrl.models.distributions import best_action


class NetworkActor:
    """Explores as in training or else, `greedy`, takes the best action and gives the "outputs" too."""

    def __init__(self, algorithm: Algorithm, *, greedy: bool, device: torch.device | None = None) -> None:
        self.algorithm = algorithm
        self.state_size = state_size(algorithm)
        self.greedy = greedy
        self._device = device
        if device:
            algorithm.model.to(device)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device) if self._device else torch.from_numpy(array)

    @torch.inference_mode()
    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        algorithm, memory = self.algorithm, Memory(self._tensor(state))
        tensors = {name: self._tensor(array) for name, array in observation.items()}
        if self.greedy:
            outputs, following = algorithm.outputs(tensors, memory)
            action = best_action(outputs, algorithm.spec.actions)
            decision = {"action": action.numpy(force=True), "outputs": outputs.numpy(force=True)}
        else:
            decision, following = algorithm.explore(tensors, memory, acting)
        return decision, state if following is None else following.numpy(force=True)
