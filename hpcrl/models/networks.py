"""Defines the complete networks, as set by the config's `model` section. Outputs are always float32."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import Actions, Spec
from hpcrl.models.distributions import FORBIDDEN, Distribution
from hpcrl.models.encoder import Encoder, Tensors, encoded, make_encoder
from hpcrl.models.entities import EntityAttention
from hpcrl.models.linked_head import LinkedHead, head_outputs, policy_head
from hpcrl.models.memory import Memory
from hpcrl.models.normalizer import Normalizer, SumOverRanks
from hpcrl.models.norms import held
from hpcrl.models.trunk import Trunk
from hpcrl.spaces.last_step import LastStep
from hpcrl.spaces.masks import MASK, allowed_options

CRITIC_PREFIXES = ("critic", "value_")  # of the names of the weights that a policy does not need


def masked(outputs: Tensor, observation: Tensors, actions: Actions | None = None) -> Tensor:
    """Applies the env's action mask: the options that it forbids get a very low score, FORBIDDEN.

    Options are the first output columns. Given `spec.actions`, it also forbids absent entities and all
    options of unused parts.
    """
    allowed = observation.get(MASK) if actions is None else allowed_options(actions, observation, torch)
    if allowed is None:
        return outputs
    forbidden = allowed.logical_not()
    if numbers := outputs.shape[1] - forbidden.shape[1]:
        forbidden = nn.functional.pad(forbidden, (0, numbers))
    return outputs.masked_fill(forbidden, FORBIDDEN)


class Network(nn.Module):
    """A network of an encoder, a trunk and one head, as the config's `model` section describes them.

    It does not read the fields of `model.critic_only`.
    """

    def __init__(
        self,
        spec: Spec,
        config: ModelConfig,
        outputs: int,
        hidden: list[int] | None = None,
        *,
        normalize_observations: bool = False,
    ) -> None:
        """Builds the network. `hidden` replaces the default dense widths unless the encoder is learned."""
        super().__init__()
        seen = spec.for_actor(config.critic_only)
        self.encoder = encoder = make_encoder(seen, config, normalize=normalize_observations)
        default = hidden if hidden and not encoder.is_learned else encoder.default_hidden
        self.trunk = Trunk(encoder.size, default, "relu", config, LastStep.of(spec, config.memory_inputs))
        self._actions = spec.actions
        self.head = self._make_head(seen, config, outputs)
        self.state_size = self.trunk.state_size

    def _make_head(self, seen: Spec, config: ModelConfig, outputs: int) -> Any:
        return self.trunk.head(outputs)

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        """Maps N observations to outputs, `[N, outputs]`, and the next recurrent state."""
        features, state = self.trunk(self.encoder(observation), memory)
        return self.head(features), state


class _ActionValues(Network):
    """A network with equally many outputs for each option of the action, which may be a pointer."""

    def _make_head(self, seen: Spec, config: ModelConfig, outputs: int) -> Any:
        if not seen.actions.links:
            return self.trunk.head(outputs)
        return LinkedHead(self.trunk, seen, config, outputs // seen.actions.outputs)

    def _mean(self, values: Tensor, observation: Tensors) -> Tensor:
        """Returns the mean over the options on axis 1, which for a pointer must leave out the padding."""
        if not self._actions.links:
            return values.mean(1, keepdim=True)
        weights = allowed_options(self._actions, observation, torch).float()
        weights = weights if values.dim() == 2 else weights[..., None]
        return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


class QNetwork(_ActionValues):
    """A network whose outputs are action values, optionally from dueling heads."""

    def __init__(
        self,
        spec: Spec,
        config: ModelConfig,
        *,
        dueling: bool,
        hidden: list[int] | None = None,
        normalize_observations: bool = False,
    ) -> None:
        super().__init__(
            spec, config, spec.actions.outputs, hidden, normalize_observations=normalize_observations
        )
        self.value_head = self.trunk.head(1, of_value=True) if dueling else None

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the masked action values, `[N, actions]`, and the next recurrent state."""
        features, entities = encoded(self.encoder, observation)
        features, state = self.trunk(features, memory)
        q = head_outputs(self.head, features, entities)
        if self.value_head:
            q = self.value_head(features) + q - self._mean(q, observation)
        return masked(q, observation, self._actions), state


class DistributionalQNetwork(_ActionValues):
    """A network that predicts each action's return as a distribution. Its outputs are the means.

    With a `support`, the atoms are the logits of those values. Without one, they are quantiles.
    """

    support: Tensor | None

    def __init__(
        self,
        spec: Spec,
        config: ModelConfig,
        atoms: int,
        support: Tensor | None,
        *,
        dueling: bool,
        normalize_observations: bool = False,
    ) -> None:
        super().__init__(
            spec, config, spec.actions.outputs * atoms, normalize_observations=normalize_observations
        )
        self.value_head = self.trunk.head(atoms, of_value=True) if dueling else None
        self.register_buffer("support", support, persistent=False)  # so that init_from cannot replace it
        self._shape = spec.actions.outputs, atoms

    def atoms(self, observation: Tensors) -> Tensor:
        """Returns each action's distribution, `[N, actions, atoms]`."""
        features, entities = encoded(self.encoder, observation)
        features, _ = self.trunk(features)
        atoms = head_outputs(self.head, features, entities).unflatten(1, self._shape)
        if self.value_head:
            return self.value_head(features)[:, None] + atoms - self._mean(atoms, observation)
        return atoms

    def means(self, atoms: Tensor, observation: Tensors) -> Tensor:
        """Returns the masked action values, `[N, actions]`, that the atoms stand for."""
        q = atoms.mean(2) if self.support is None else (atoms.softmax(2) * self.support).sum(2)
        return masked(q, observation, self._actions)

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        return self.means(self.atoms(observation), observation), None if memory is None else memory.state


class Prediction(NamedTuple):
    """The result of an `ActorCritic`'s forward pass."""

    outputs: Tensor  # [N, outputs]: for the distribution
    value: Tensor  # [N, values]
    state: Tensor | None


def _activation(encoder: Encoder) -> str:
    return "relu" if encoder.is_learned else "tanh"


def init_weight(weight: Tensor, gain: float) -> None:
    """Makes a layer's weights orthogonal or, if that would take long, normal with the same variance."""
    short, long = sorted([len(weight), weight[0].numel()])
    if short**2 * long <= 2048**3:
        nn.init.orthogonal_(weight, gain)
    else:
        nn.init.normal_(weight, std=gain / math.sqrt(long))


def init_orthogonally(
    model: nn.Module,
    config: ModelConfig,
    policy_heads: Iterable[Any],
    value_heads: Iterable[Any],
    users_parts: Iterable[nn.Module] = (),
) -> None:
    """Initialises an actor-critic's layers, so that its first policy is almost uniform."""
    if config.initial_weights == "torch":
        return
    last = [head.last if isinstance(head, LinkedHead) else [head[-1]] for head in policy_heads]
    gains = {layer: 0.01 for layers in last for layer in layers} | {head[-1]: 1.0 for head in value_heads}
    # With a gain of sqrt(2), a ResNet's activations would grow with each residual block.
    has_own_init = config.factory or config.encoder == "impala"
    parts: list[nn.Module] = [*users_parts]
    for module in model.modules():
        if isinstance(module, EntityAttention) or (isinstance(module, Encoder) and has_own_init):
            parts.append(module)
        elif isinstance(module, Trunk) and module.memory_module is not None:
            parts.append(module.memory_module)
    left_alone = {layer for part in parts for layer in part.modules()}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in left_alone:
            init_weight(layer.weight, gains.get(layer, math.sqrt(2)))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def critic_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns those of an actor-critic's parameters that its policy does not use."""
    return [parameter for name, parameter in model.named_parameters() if name.startswith(CRITIC_PREFIXES)]


def observe_for_critic(model: nn.Module, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
    """Adds a batch to the statistics of the encoders that an actor-critic's policy does not use."""
    for name, part in model.named_children():
        if name.startswith(CRITIC_PREFIXES) and callable(observe := getattr(part, "observe", None)):
            observe(observation, sum_over_ranks)


class ActorCritic(nn.Module):
    """A policy and a value function on one encoder, with a shared trunk or one each.

    Unless `model.shared` is set, the trunk is shared if the encoder is learned or the model is recurrent.
    Keys for the critic give it a trunk of its own, and `model.critic_only` an encoder too. In a recurrent
    model, such a critic also reads the output of the actor's memory.

    Attributes:
        distribution (Distribution): `distribution(outputs, action)` returns the actions' log-probabilities
            and the entropies, each `[N]`. `distribution.sample(outputs, rng)` returns actions and their
            log-probabilities.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, *, normalize_observations: bool = True, values: int = 1
    ) -> None:
        super().__init__()
        seen = spec.for_actor(config.critic_only)
        self.encoder = encoder = make_encoder(seen, config, normalize=normalize_observations)
        shared = encoder.is_learned or config.recurrent if config.shared is None else config.shared
        last_step = LastStep.of(spec, config.memory_inputs)
        self.actor = Trunk(encoder.size, encoder.default_hidden, _activation(encoder), config, last_step)
        self.critic_encoder: Encoder | None = None
        self.critic: Trunk | None = None
        if config.critic_only:
            self.critic_encoder = make_encoder(spec, config, normalize=normalize_observations)
        if config.critic_only or config.critic_keys or not shared:
            own = self.critic_encoder or encoder
            inputs = own.size + (self.actor.size if config.recurrent else 0)
            self.critic = Trunk(inputs, own.default_hidden, _activation(own), config, of_critic=True)
        self._actions = spec.actions
        self.policy_head: Any = policy_head(self.actor, seen, config)
        self.value_head = (self.critic or self.actor).head(values, of_value=True)
        self.distribution = Distribution(spec.actions, config.initial_std)
        self.value_scale = Normalizer(values)  # for algorithms whose critic predicts standardised returns
        self.state_size = self.actor.state_size
        init_orthogonally(
            self, config, [self.policy_head], [self.value_head], (self.critic or self.actor).users_parts
        )

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds a batch to the statistics that normalise observations. All ranks call it together."""
        for encoder in filter(None, [self.encoder, self.critic_encoder]):
            encoder.observe(observation, sum_over_ranks)

    def policy(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the masked policy outputs and the next recurrent state, without running the critic."""
        features, entities = encoded(self.encoder, observation)
        hidden, state = self.actor(features, memory)
        return masked(head_outputs(self.policy_head, hidden, entities), observation, self._actions), state

    def forward(
        self, observation: Tensors, memory: Memory | None = None, hold_policy: bool = False
    ) -> Prediction:
        """Runs the policy and the critic. With `hold_policy`, only the critic's own layers change.

        Returns:
            The policy's outputs, `[N, outputs]`, the values, `[N, values]`, and the next recurrent state.
        """
        with held(self.encoder, self.actor, self.policy_head) if hold_policy else contextlib.nullcontext():
            features, entities = encoded(self.encoder, observation)
            hidden, state = self.actor(features, memory)
            outputs = masked(head_outputs(self.policy_head, hidden, entities), observation, self._actions)
        if self.critic_encoder:
            features = self.critic_encoder(observation)
        if self.critic and self.state_size:
            features = torch.cat([features, hidden], 1)
        value = self.value_head(hidden if self.critic is None else self.critic(features)[0])
        return Prediction(outputs, value, state)
