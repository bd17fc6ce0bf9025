"""Whatever can choose actions for a batch of envs, behind one interface, in numpy."""

from typing import Protocol

import numpy as np
import torch

from hpcrl.algos.base import Acting, Algorithm
from hpcrl.algos.building import state_size
from hpcrl.envs import Arrays, Step
from hpcrl.models import Memory
from hpcrl.models.distributions import best_action


class Actor(Protocol):
    state_size: int

    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        """The decisions, each with an "action", and the next state. An episode starts from zeros."""


def fresh_state(actor: Actor, count: int) -> np.ndarray:
    return np.zeros((count, actor.state_size), np.float32)


def wiped(state: np.ndarray, result: Step) -> np.ndarray:
    return state * ~result.starting[:, None] if state.size else state


class NetworkActor:
    """Explores as in training or else, `greedy`, takes the best action and gives the "outputs" too."""

    def __init__(self, algorithm: Algorithm, *, greedy: bool) -> None:
        self.algorithm = algorithm
        self.state_size = state_size(algorithm)
        self._greedy = greedy

    @torch.inference_mode()
    def act(self, observation: Arrays, state: np.ndarray, acting: Acting) -> tuple[Arrays, np.ndarray]:
        algorithm, memory = self.algorithm, Memory(torch.from_numpy(state))
        tensors = {name: torch.from_numpy(array) for name, array in observation.items()}
        if self._greedy:
            outputs, following = algorithm.outputs(tensors, memory)
            decision = {
                "action": best_action(outputs, algorithm.spec.actions).numpy(),
                "outputs": outputs.numpy(),
            }
        else:
            decision, following = algorithm.explore(tensors, memory, acting)
        return decision, state if following is None else following.numpy()
