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

Metrics = dict[str, Tensor]
"""Scalars by name, which are left on the device."""

Decision = tuple[dict[str, Any], Any]
"""What `explore` returns: a dict of tensors or arrays with a row for each env, and the next recurrent state.

The dict holds "action", and anything else that `learn` needs to find in `Unrolls.steps`.
"""


class Algorithm(ABC):
    """The base class of an RL algorithm, which builds a model, acts with it and learns from unrolls.

    A subclass defines `Config`, `build`, `prepare` and `learn`. Unless its model is an `ActorCritic`, it also
    defines `outputs` and `explore`. An instance either acts or learns, and never both.

    Attributes:
        Config: The class of the settings: a subclass of `OnPolicyConfig`, `ReplayConfig` or `SequenceConfig`.
            It also tells the runtime how the algorithm consumes data.
        config (Config): The settings, with each schedule at its present value.
        model (nn.Module): What `build` returned.
        spec (Spec): The env's spaces.
        actor_spec (Spec): The same, without the fields of `model.critic_only`.
        learner_only: The attributes of the model that acting never uses, such as critics. Collectors are not
            sent them, and acting with one is an error. A subclass inherits the list.
        unsaved: The attributes that checkpoints leave out, such as caches. A subclass's names add to those of
            its bases.
        exploration_size (int): How many numbers `explore` keeps for each env, in `acting.state`. `build` may
            set it.
        extra: What `extra_modules` returned.
    """

    Config: ClassVar[type[AlgoConfig]]
    learner_only: ClassVar[tuple[str, ...]] = ()
    unsaved: ClassVar[tuple[str, ...]] = ()
    # Whether learner.compile="auto" should compile it on a CPU, where few kinds of update gain.
    gains_by_compiling: ClassVar[bool] = False
    exploration_size = 0

    extra: nn.ModuleDict

    def __init__(self, config: Any, model: ModelConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        if spec.critic_only and not spec.groups:  # in a team, the config's keys are those of each agent
            model = model.model_copy(update={"critic_only": [*model.critic_only, *spec.critic_only]})
        self.actor_spec = spec.for_actor(model.critic_only)
        self.model = self.build(model)

    @abstractmethod
    def build(self, model: ModelConfig) -> Any:
        """Returns the torch module that holds everything needed to act, which becomes `self.model`.

        Its state is saved, and sent to the collectors. A recurrent module must have a `state_size`: a length,
        a shape, or a dict of those. `memory.state` then has that form, with a row for each sequence.
        """

    def outputs(self, observation: Tensors, memory: Memory) -> tuple[Tensor, Any]:
        """Returns the policy's outputs, `[N, outputs]`, and the next recurrent state.

        A row holds a score for each discrete option, then the best value of each continuous dimension.
        Evaluation takes the options with the highest scores. Export needs this method to use only torch
        operations. The default runs the policy of an `ActorCritic`.
        """
        return self.model.policy(observation, memory)

    def explore(self, observation: Tensors, memory: Memory, acting: Acting) -> Decision:
        """Chooses the actions to take during training: in collectors, inference servers and ranks alike.

        The inputs may be on a GPU. Return tensors to keep the steps there, and draw noise with
        `normal_noise`. The default samples from an `ActorCritic`'s distribution, and also records "log_prob".

        Returns:
            A dict of what to store with each step, including "action", and the next recurrent state.
        """
        if not hasattr(self.model, "distribution"):
            raise NotImplementedError
        outputs, state = self.outputs(observation, memory)
        action, log_prob = self.model.distribution.sample(outputs, acting.rng)
        return {"action": action, "log_prob": log_prob}, state

    def random_actions(self, observation: Tensors, rng: np.random.Generator) -> np.ndarray:
        """Returns uniformly random actions among those that the env's action mask allows.

        Override it to change the built-in algorithms' warm-up and epsilon's random actions.
        """
        allowed = self.spec.allowed(observation, torch)
        mask = None if allowed is None else allowed.numpy(force=True)
        return self.spec.actions.random(rng, len(next(iter(observation.values()))), mask)

    @abstractmethod
    def prepare(self, trainer: Trainer) -> None:
        """Creates optimisers, target networks, extra modules and replays, all of which are checkpointed.

        It runs only on learner ranks, so `explore` and `outputs` cannot use what it makes. In a subclass of a
        built-in algorithm, call `super().prepare(trainer)` first.
        """

    def transform_rewards(self, unrolls: Unrolls, trainer: Trainer) -> np.ndarray | Tensor:
        """Returns the rewards to learn from, `[unrolls, steps, channels]`. Reported returns stay the env's.

        It sees each new unroll once, before `learn` does. A replay therefore holds its result, which is not
        computed again. With `algo.n_step` above 1, an unroll's last steps are also the first of the next one.
        """
        return unrolls.steps["reward"]

    @abstractmethod
    def learn(self, unrolls: Unrolls, trainer: Trainer) -> Iterator[Metrics]:
        """Learns from this rank's share of an iteration, and yields a dict of scalars after each update.

        Each yield counts as one update. All ranks must make equally many, or they wait for each other until
        they are reported as stuck.

        In an offline run, the first iteration's unrolls are the rank's whole share of `algo.dataset`, and
        later iterations have none.
        """

    def extra_modules(self) -> dict[str, nn.Module]:
        """Returns modules that a built-in algorithm trains with its policy. `self.extra` then holds them.

        The policy's optimiser steps them, and checkpoints save them. Collectors do not get them.
        """
        return {}

    def extra_losses(self, batch: LossBatch, trainer: Trainer) -> Metrics:
        """Returns scalars that a built-in algorithm adds to its policy's loss, and logs under their names.

        Each is added as it is, so include its weight. In SAC, TD3 and IQL, the policy's loss is the actor's.
        A loss that has no gradient, or that depends on a module which no optimiser trains, fails the run at
        its first update.
        """
        return {}

    @cached_property
    def feature_size(self) -> int:
        """The width of the policy's last hidden layer, and so of `LossBatch.features`."""
        if not (trunk := policy_trunk(self.model)):
            raise RunError(NO_TRUNK)
        return trunk.size
