"""Defines `Algorithm`, the base class of every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Generator, Tensor

from hpcrl.algos.trainer import Trainer
from hpcrl.config import AlgoConfig, ModelConfig
from hpcrl.envs import MASK, Arrays, Spec
from hpcrl.models import Memory, Tensors
from hpcrl.replay import Unrolls
from hpcrl.rollout.actors import Acting

Metrics = dict[str, Tensor]  # scalars, left on the device
# What `explore` returns: a dict of arrays with a row per env, and the next recurrent state. The dict holds
# "action" and anything else that `learn` needs to find in `Unrolls.steps`.
Decision = tuple[Arrays, Tensor | None]
DevicePolicy = Callable[[Tensors, Generator], Tensors]  # from observations to a decision


class Algorithm(ABC):
    """The base class of an RL algorithm, which builds a model, acts with it and learns from unrolls.

    Collectors and the evaluator only act with their instance, and learner ranks only learn with theirs.
    `Config` is the class of the settings, which also tell the runtime how the algorithm consumes data.
    """

    Config: ClassVar[type[AlgoConfig]]
    # The attributes of the model that `explore` never uses, such as critics. Collectors are not sent them.
    learner_only: ClassVar[tuple[str, ...]] = ()
    # The attributes that checkpoints leave out, such as caches. A subclass's names add to those of its bases.
    unsaved: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Clears an inherited `learner_only` if the subclass builds or acts differently.

        Such a subclass may need any weight in order to act, so it must declare its own `learner_only`.
        """
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            if vars(base).keys() & {"learner_only", "build", "outputs", "explore", "random_actions"}:
                cls.learner_only = vars(base).get("learner_only", ())
                break

    def __init__(self, config: Any, model: ModelConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        if spec.critic_only:
            model = model.model_copy(update={"critic_only": [*model.critic_only, *spec.critic_only]})
        self.actor_spec = spec.for_actor(model.critic_only)
        self.model = self.build(model)

    @abstractmethod
    def build(self, model: ModelConfig) -> Any:
        """Returns the torch module that holds everything needed to act.

        A recurrent module must have a `state_size` attribute.
        """

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Tensor | None]:
        """Returns the policy's outputs, [N, outputs], and the next recurrent state.

        A row holds a score for each discrete option, then the best value of each continuous dimension.
        Evaluation takes the options with the highest scores. Export needs this method to use only torch
        operations.
        """
        return self.model.policy(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        """Chooses the actions that collectors take during training.

        The default samples from an `ActorCritic`'s distribution and also records "log_prob".
        """
        outputs, state = self.outputs(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {"action": action, "log_prob": log_prob}, state

    def device_policy(self) -> DevicePolicy | None:
        """Returns what `explore` does in tensors alone, if `learn` also takes `DeviceUnrolls`.

        With it, the steps of learner.envs never leave the device.
        """
        return None

    def random_actions(self, observation: Tensors, rng: np.random.Generator) -> np.ndarray:
        """Returns uniformly random actions among those that the env's action mask allows."""
        mask = observation[MASK].numpy(force=True) if MASK in observation else None
        return self.spec.actions.random(rng, len(next(iter(observation.values()))), mask)

    @abstractmethod
    def prepare(self, trainer: Trainer) -> None:
        """Creates optimisers, target networks, extra modules and replay, all of which are checkpointed."""

    def transform_rewards(self, unrolls: Unrolls, trainer: Trainer) -> np.ndarray | Tensor:
        """Returns the rewards to learn from, [unrolls, steps, channels]. Reported returns stay the env's.

        It sees each new unroll once, before `learn` does. A replay therefore holds its result.
        """
        return unrolls.steps["reward"]

    @abstractmethod
    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        """Learns from this rank's share of an iteration, and yields after each update.

        All ranks must make equally many updates. The run may be saved or stopped at any yield.
        """
