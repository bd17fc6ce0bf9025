"""What the runtime asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.algos.trainer import Trainer
from hpcrl.config import ModelConfig
from hpcrl.envs import Arrays, Spec
from hpcrl.models import Tensors
from hpcrl.replay import Unrolls

Metrics = dict[str, Tensor]  # scalars, left on the device


class Algorithm(ABC):
    """Every role builds one. Collectors and the evaluator only act; learner ranks only learn."""

    model: nn.Module  # its state is all that acting may depend on

    @abstractmethod
    def __init__(self, config: Any, model: ModelConfig, spec: Spec) -> None: ...

    @abstractmethod
    def explore(self, observation: Arrays, rng: np.random.Generator, env_steps: int) -> Arrays:
        """An "action" for each env, and whatever else `learn` wants to find among the unroll's steps."""

    @abstractmethod
    def best(self, observation: Tensors) -> Tensor:
        """The best action for each env, by torch's operations alone, so that it can be exported."""

    def exploit(self, observation: Arrays) -> np.ndarray:
        return self.best(as_tensors(observation)).numpy()

    @abstractmethod
    def prepare(self, trainer: Trainer) -> None:
        """Gets optimisers, target networks and replay from the trainer, which checkpoints them."""

    @abstractmethod
    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        """Learns from this rank's share of an iteration, and yields after each update.

        All ranks must make equally many updates. The run may be saved or stopped at any yield.
        """


def as_tensors(arrays: Arrays) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
