"""`Algorithm`, the base class of every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.config import AlgoConfig, ModelConfig
from hpcrl.core.errors import RunError
from hpcrl.envs import Spec
from hpcrl.learning.extras import NO_TRUNK, LossBatch, policy_trunk
from hpcrl.learning.trainer import Trainer
from hpcrl.learning.unrolls import Unrolls
from hpcrl.models import Memory, Tensors
from hpcrl.rollout.actors import Acting

Metrics = dict[str, Tensor]  # scalars, left on the device
# What `explore` returns: a dict of tensors or arrays with a row per env, and the next recurrent state. The
# dict holds "action" and anything else that `learn` needs to find in `Unrolls.steps`.
Decision = tuple[dict[str, Any], Any]


class Algorithm(ABC):
    """The base class of an RL algorithm, which builds a model, acts with it and learns from unrolls.

    An instance either acts or learns, and never both. `Config` is the class of the settings, which also tell
    the runtime how the algorithm consumes data.
    """

    Config: ClassVar[type[AlgoConfig]]
    # The attributes of the model that `explore` never uses, such as critics. Collectors are not sent them.
    learner_only: ClassVar[tuple[str, ...]] = ()
    # The attributes that checkpoints leave out, such as caches. A subclass's names add to those of its bases.
    unsaved: ClassVar[tuple[str, ...]] = ()
    # Whether learner.compile="auto" should compile it on a CPU, where few kinds of update gain.
    gains_by_compiling: ClassVar[bool] = False
    # How many numbers `explore` keeps for each env, in `acting.state`. `build` may set it.
    exploration_size = 0

    extra: nn.ModuleDict  # what `extra_modules` returned

    def __init__(self, config: Any, model: ModelConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        if spec.critic_only and not spec.groups:  # in a team, the config's keys are those of each agent
            model = model.model_copy(update={"critic_only": [*model.critic_only, *spec.critic_only]})
        self.actor_spec = spec.for_actor(model.critic_only)
        self.model = self.build(model)

    @abstractmethod
    def build(self, model: ModelConfig) -> Any:
        """Returns the torch module that holds everything needed to act.

        A recurrent module must have a `state_size` attribute.
        """

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Any]:
        """Returns the policy's outputs, [N, outputs], and the next recurrent state.

        A row holds a score for each discrete option, then the best value of each continuous dimension.
        Evaluation takes the options with the highest scores. Export needs this method to use only torch
        operations.
        """
        return self.model.policy(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        """Chooses the actions to take during training: in collectors, inference servers and ranks alike.

        The default samples from an `ActorCritic`'s distribution and also records "log_prob".
        """
        if not hasattr(self.model, "distribution"):
            raise NotImplementedError
        outputs, state = self.outputs(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {"action": action, "log_prob": log_prob}, state

    def random_actions(self, observation: Tensors, rng: np.random.Generator) -> np.ndarray:
        """Returns uniformly random actions among those that the env's action mask allows."""
        allowed = self.spec.allowed(observation, torch)
        mask = None if allowed is None else allowed.numpy(force=True)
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

        All ranks must make equally many updates.
        """

    def extra_modules(self) -> dict[str, nn.Module]:
        """Returns modules that a built-in algorithm trains with its policy. `self.extra` then holds them."""
        return {}

    def extra_losses(self, batch: LossBatch, trainer: Trainer) -> Metrics:
        """Returns scalars that a built-in algorithm adds to its policy's loss, and logs under their names."""
        return {}

    @cached_property
    def feature_size(self) -> int:
        if not (trunk := policy_trunk(self.model)):
            raise RunError(NO_TRUNK)
        return trunk.size
