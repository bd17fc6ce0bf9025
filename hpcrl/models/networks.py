"""Defines the complete networks, as set by the config's `model` section. Outputs are always float32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import MASK, Spec
from hpcrl.models.distributions import FORBIDDEN, Distribution
from hpcrl.models.encoder import Tensors, UsersEncoder, make_encoder
from hpcrl.models.layers import Memory, Trunk
from hpcrl.models.normalizer import Normalizer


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

    It maps N observations to outputs, [N, outputs], and the next recurrent state.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, outputs: int, hidden: list[int] | None = None
    ) -> None:
        """Builds the network. `hidden` replaces the default dense widths unless the encoder is learned."""
        super().__init__()
        self.encoder = encoder = make_encoder(spec, config)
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


class Critics(nn.Module):
    """An ensemble of Q-functions for continuous actions, with one shared encoder. It returns [count, N]."""

    def __init__(self, spec: Spec, config: ModelConfig, count: int, hidden: list[int]) -> None:
        super().__init__()
        self.encoder = make_encoder(spec, config)
        trunks = [
            Trunk(self.encoder.size + spec.actions.numbers, hidden, "relu", config) for _ in range(count)
        ]
        self.each = nn.ModuleList(
            nn.Sequential(*trunk.layers, *trunk.head(1, of_value=True)) for trunk in trunks
        )

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        inputs = torch.cat([self.encoder(observation), action], 1)
        return torch.stack([critic(inputs).squeeze(1) for critic in self.each])


class Prediction(NamedTuple):
    """The result of an `ActorCritic`'s forward pass."""

    outputs: Tensor  # [N, outputs]: for the distribution
    value: Tensor  # [N, values]
    state: Tensor | None


class ActorCritic(nn.Module):
    """A policy and a value function on one encoder, with a shared trunk or one each.

    Unless `model.shared` is set, the trunk is shared if the encoder is learned or the model is recurrent.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, *, normalize_observations: bool = True, values: int = 1
    ) -> None:
        super().__init__()
        self.encoder = encoder = make_encoder(spec, config, normalize=normalize_observations)
        shape = (encoder.size, encoder.default_hidden, "relu" if encoder.is_learned else "tanh", config)
        shared = encoder.is_learned or config.recurrent if config.shared is None else config.shared
        self.actor = Trunk(*shape)
        self.critic = None if shared else Trunk(*shape)
        self.policy_head = self.actor.head(spec.actions.outputs)
        self.value_head = self.actor.head(values, of_value=True)
        self.distribution = Distribution(spec.actions)
        self.value_scale = Normalizer(values)  # for algorithms whose critic predicts standardised returns
        self.state_size = self.actor.state_size
        gains = {self.policy_head[-1]: 0.01, self.value_head[-1]: 1.0}
        left_alone = set(encoder.modules() if isinstance(encoder, UsersEncoder) else ())
        # With a gain of sqrt(2), a ResNet's activations would grow with each residual block.
        left_alone |= set(encoder.modules() if config.encoder == "impala" else ())
        for layer in self.modules():
            if (
                isinstance(layer, nn.Linear | nn.Conv2d)
                and layer.bias is not None
                and layer not in left_alone
            ):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.bias)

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
        value = self.value_head(hidden if self.critic is None else self.critic(features)[0])
        return Prediction(outputs, value, state)
