"""The base class of every algorithm. Its `Config` tells the runtime how it consumes data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from hpcrl.algos.trainer import Trainer
from hpcrl.config import AlgoConfig, ModelConfig
from hpcrl.envs import MASK, Arrays, Spec
from hpcrl.models import Memory, Tensors
from hpcrl.replay import Unrolls
from hpcrl.rollout.actors import Acting

Metrics = dict[str, Tensor]  # scalars, left on the device
# An "action" for each env, with whatever else `learn` wants among the unroll's steps; and the next state.
Decision = tuple[Arrays, Tensor | None]


class Algorithm(ABC):
    """Every role builds one. Collectors and the evaluator only act; learner ranks only learn."""

    Config: ClassVar[type[AlgoConfig]]
    # The attributes of the model that `explore` never uses, such as critics. Collectors are not sent them.
    learner_only: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass that acts in its own way may need any weight, unless it says otherwise."""
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            if vars(base).keys() & {"learner_only", "build", "outputs", "explore", "random_actions"}:
                cls.learner_only = vars(base).get("learner_only", ())
                break

    def __init__(self, config: Any, model: ModelConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.model = self.build(model)

    @abstractmethod
    def build(self, model: ModelConfig) -> Any:
        """The torch module, which holds all that acting depends on. A recurrent one has `state_size`."""

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Tensor | None]:
        """A score for each option and then the best value of each number, [N, outputs]; and the next state.

        Evaluation takes the highest scores. To be exported, it must use torch's operations alone.
        """
        return self.model.policy(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        """By default a draw from an `ActorCritic`'s distribution, with its "log_prob"."""
        outputs, state = self.outputs(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {"action": action, "log_prob": log_prob}, state

    def random_actions(self, observation: Tensors, rng: np.random.Generator) -> np.ndarray:
        """Uniform among those that the env allows."""
        mask = observation[MASK].numpy(force=True) if MASK in observation else None
        return self.spec.actions.random(rng, len(next(iter(observation.values()))), mask)

    @abstractmethod
    def prepare(self, trainer: Trainer) -> None:
        """Makes optimisers, target networks, other modules and replay. The trainer checkpoints them all."""

    @abstractmethod
    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        """Learns from this rank's share of an iteration, and yields after each update.

        All ranks must make equally many updates. The run may be saved or stopped at any yield.
        """
