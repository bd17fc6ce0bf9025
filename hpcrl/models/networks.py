"""Defines the complete networks, as set by the config's `model` section. Outputs are always float32."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import MASK, Spec
from hpcrl.models.distributions import FORBIDDEN, Distribution
from hpcrl.models.encoder import Encoder, Tensors, make_encoder
from hpcrl.models.layers import Linear, OutputLinear, Tanh, Trunk, WideLinear, has_hooks
from hpcrl.models.memory import Memory
from hpcrl.models.normalizer import Normalizer, SumOverRanks

_DENSE = (nn.Linear, Linear, WideLinear, OutputLinear)
CRITIC_PREFIXES = ("critic", "value_")  # of the names of the weights that a policy does not need


def masked(outputs: Tensor, observation: Tensors) -> Tensor:
    """Sets the options that the action mask forbids to FORBIDDEN. Options are the first output columns."""
    if MASK not in observation:
        return outputs
    forbidden = observation[MASK] == 0
    if numbers := outputs.shape[1] - forbidden.shape[1]:
        forbidden = nn.functional.pad(forbidden, (0, numbers))
    return outputs.masked_fill(forbidden, FORBIDDEN)


class Network(nn.Module):
    """A network of an encoder, a trunk and one head.

    It maps N observations to outputs, [N, outputs], and the next recurrent state. It does not read the fields
    of model.critic_only.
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
        self.trunk = Trunk(encoder.size, default, "relu", config)
        self.head = self.trunk.head(outputs)
        self.state_size = self.trunk.state_size

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        features, state = self.trunk(self.encoder(observation), memory)
        return self.head(features), state


class QNetwork(Network):
    """A network whose outputs are action values, optionally from dueling heads."""

    def __init__(self, spec: Spec, config: ModelConfig, *, dueling: bool) -> None:
        super().__init__(spec, config, spec.actions.outputs)
        self.value_head = self.trunk.head(1, of_value=True) if dueling else None

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        features, state = self.trunk(self.encoder(observation), memory)
        q = self.head(features)
        if self.value_head:
            q = self.value_head(features) + q - q.mean(1, keepdim=True)
        return masked(q, observation), state


class DistributionalQNetwork(Network):
    """A network that predicts each action's return as a distribution. Its outputs are the means.

    With a `support`, the atoms are the logits of those values. Without one, they are quantiles.
    """

    support: Tensor | None

    def __init__(
        self, spec: Spec, config: ModelConfig, atoms: int, support: Tensor | None, *, dueling: bool
    ) -> None:
        super().__init__(spec, config, spec.actions.outputs * atoms)
        self.value_head = self.trunk.head(atoms, of_value=True) if dueling else None
        self.register_buffer("support", support, persistent=False)  # so that init_from cannot replace it
        self._shape = spec.actions.outputs, atoms

    def atoms(self, observation: Tensors) -> Tensor:
        """Returns [N, actions, atoms]."""
        features, _ = self.trunk(self.encoder(observation))
        atoms = self.head(features).unflatten(1, self._shape)
        if self.value_head:
            return self.value_head(features)[:, None] + atoms - atoms.mean(1, keepdim=True)
        return atoms

    def means(self, atoms: Tensor, observation: Tensors) -> Tensor:
        q = atoms.mean(2) if self.support is None else (atoms.softmax(2) * self.support).sum(2)
        return masked(q, observation)

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        return self.means(self.atoms(observation), observation), None if memory is None else memory.state


class Critics(nn.Module):
    """An ensemble of Q-functions for continuous actions, with one shared encoder. It returns [count, N].

    Without `takes_action`, they are value functions of the observation alone.
    """

    def __init__(
        self,
        spec: Spec,
        config: ModelConfig,
        count: int,
        hidden: list[int],
        *,
        normalize_observations: bool = False,
        takes_action: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = make_encoder(spec, config, normalize=normalize_observations)
        inputs = self.encoder.size + spec.actions.numbers * takes_action
        trunks = [Trunk(inputs, hidden, "relu", config) for _ in range(count)]
        self.each = nn.ModuleList(
            nn.Sequential(*trunk.layers, *trunk.head(1, of_value=True)) for trunk in trunks
        )

    def forward(self, observation: Tensors, action: Tensor | None = None, count: int | None = None) -> Tensor:
        """Runs all critics, or the first `count`."""
        critics: list[Any] = list(self.each)[:count]
        features = self.encoder(observation)
        features = features if action is None else torch.cat([features, action], 1)
        if _are_plain_and_alike(critics):
            return _run_together(critics, features)
        return torch.stack([critic(features)[:, 0] for critic in critics])


def _are_plain_and_alike(critics: list[Any]) -> bool:
    """Returns whether the critics have the same dense layers and activations, and nothing else."""
    if any(type(critic) is not nn.Sequential or has_hooks(critic) for critic in critics):
        return False
    if any(len(critic) != len(critics[0]) for critic in critics) or type(critics[0][-1]) not in _DENSE:
        return False
    for layers in zip(*critics, strict=True):
        kind = type(layers[0])
        if kind not in (*_DENSE, Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU):
            return False
        if kind in (nn.ELU, nn.GELU) and any(_setting(layer) != _setting(layers[0]) for layer in layers):
            return False
        for layer in layers:
            if type(layer) is not kind or has_hooks(layer):
                return False
            if kind in _DENSE and (layer.bias is None or layer.out_features != layers[0].out_features):
                return False
    return True


def _setting(activation: nn.Module) -> tuple[object, object]:
    return getattr(activation, "alpha", None), getattr(activation, "approximate", None)


def _run_together(critics: list[Any], features: Tensor) -> Tensor:
    """Returns the critics' values, [count, N], with one batched product for each of their layers."""
    features = features.expand(len(critics), -1, -1)
    *hidden, output = zip(*critics, strict=True)
    for layers in hidden:
        if isinstance(layers[0], nn.Linear):
            weight, bias = _stacked(layers)
            is_thin = isinstance(layers[0], Linear) and layers[0].is_thin
            transposed = weight.mT.contiguous() if is_thin else weight.mT
            features = torch.bmm(features, transposed).add_(bias)
        else:
            features = layers[0](features)
    weight, bias = _stacked(output)
    return (features * weight).sum(2) + bias[:, 0]  # float32 even under autocast, as in `OutputLinear`


def _stacked(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    """Returns the layers' weights, [count, outputs, inputs], and their biases, [count, 1, outputs]."""
    return torch.stack([one.weight for one in layers]), torch.stack([one.bias for one in layers])[:, None]


class Prediction(NamedTuple):
    """The result of an `ActorCritic`'s forward pass."""

    outputs: Tensor  # [N, outputs]: for the distribution
    value: Tensor  # [N, values]
    state: Tensor | None


def _trunk(encoder: Encoder, config: ModelConfig, more_inputs: int = 0) -> Trunk:
    activation = "relu" if encoder.is_learned else "tanh"
    return Trunk(encoder.size + more_inputs, encoder.default_hidden, activation, config)


def init_weight(weight: Tensor, gain: float) -> None:
    """Makes a layer's weights orthogonal or, if that would take long, normal with the same variance."""
    short, long = sorted([len(weight), weight[0].numel()])
    if short**2 * long <= 2048**3:
        nn.init.orthogonal_(weight, gain)
    else:
        nn.init.normal_(weight, std=gain / math.sqrt(long))


def init_orthogonally(
    model: nn.Module, config: ModelConfig, policy_heads: Iterable[Any], value_heads: Iterable[Any]
) -> None:
    """Initialises an actor-critic's layers, so that its first policy is almost uniform."""
    if config.initial_weights == "torch":
        return
    gains = {head[-1]: 0.01 for head in policy_heads} | {head[-1]: 1.0 for head in value_heads}
    # With a gain of sqrt(2), a ResNet's activations would grow with each residual block.
    has_own_init = config.factory or config.encoder == "impala"
    encoders = [one for one in model.modules() if isinstance(one, Encoder) and has_own_init]
    left_alone = {layer for one in encoders for layer in one.modules()}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None and layer not in left_alone:
            init_weight(layer.weight, gains.get(layer, math.sqrt(2)))
            nn.init.zeros_(layer.bias)


def critic_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns those of an actor-critic's parameters that its policy does not use."""
    return [parameter for name, parameter in model.named_parameters() if name.startswith(CRITIC_PREFIXES)]


class ActorCritic(nn.Module):
    """A policy and a value function on one encoder, with a shared trunk or one each.

    Unless `model.shared` is set, the trunk is shared if the encoder is learned or the model is recurrent.
    With `model.critic_only`, the critic has an encoder of its own too, and in a recurrent model it also reads
    the output of the actor's LSTM.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, *, normalize_observations: bool = True, values: int = 1
    ) -> None:
        super().__init__()
        seen = spec.for_actor(config.critic_only)
        self.encoder = encoder = make_encoder(seen, config, normalize=normalize_observations)
        shared = encoder.is_learned or config.recurrent if config.shared is None else config.shared
        self.actor = _trunk(encoder, config)
        self.critic_encoder: Encoder | None = None
        self.critic: Trunk | None = None
        if config.critic_only:
            self.critic_encoder = make_encoder(spec, config, normalize=normalize_observations)
            feed_forward = config.model_copy(update={"recurrent": False})
            self.critic = _trunk(self.critic_encoder, feed_forward, self.actor.size * config.recurrent)
        elif not shared:
            self.critic = _trunk(encoder, config)
        self.policy_head = self.actor.head(spec.actions.outputs)
        self.value_head = (self.critic or self.actor).head(values, of_value=True)
        self.distribution = Distribution(spec.actions, config.initial_std)
        self.value_scale = Normalizer(values)  # for algorithms whose critic predicts standardised returns
        self.state_size = self.actor.state_size
        init_orthogonally(self, config, [self.policy_head], [self.value_head])

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds a batch to the statistics that normalise observations. All ranks call it together."""
        for encoder in filter(None, [self.encoder, self.critic_encoder]):
            encoder.observe(observation, sum_over_ranks)

    def policy(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the masked policy outputs and the next recurrent state, without running the critic."""
        hidden, state = self.actor(self.encoder(observation), memory)
        return masked(self.policy_head(hidden), observation), state

    def forward(
        self, observation: Tensors, memory: Memory | None = None, hold_policy: bool = False
    ) -> Prediction:
        """Runs the policy and the critic. With `hold_policy`, only the critic's own layers get gradients."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not hold_policy):
            features = self.encoder(observation)
            hidden, state = self.actor(features, memory)
            outputs = masked(self.policy_head(hidden), observation)
        if self.critic_encoder:
            features = self.critic_encoder(observation)
            features = torch.cat([features, hidden], 1) if self.state_size else features
        value = self.value_head(hidden if self.critic is None else self.critic(features)[0])
        return Prediction(outputs, value, state)
