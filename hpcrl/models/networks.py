"""The networks of PPO and DQN."""

import itertools
import math

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import Spec
from hpcrl.models.distributions import Categorical, Gaussian
from hpcrl.models.encoder import Encoder, Tensors
from hpcrl.models.normalizer import Normalizer

_WIDE = 500_000  # weights
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


class WideLinear(nn.Linear):
    """On an x86 CPU in float32 it uses oneDNN, which on AMD's is twice as fast as torch's default, MKL."""

    def forward(self, features: Tensor) -> Tensor:
        is_plain = (
            features.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
        )
        if _HAS_ONEDNN and is_plain:
            return super().forward(features.to_mkldnn()).to_dense()
        return super().forward(features)


class Dense(nn.Sequential):
    """The hidden layers after an encoder."""

    def __init__(self, encoder: Encoder, config: ModelConfig, vector_activation: str) -> None:
        super().__init__()
        default = [512] if encoder.has_images else [64, 64]
        widths = [encoder.size, *(default if config.hidden is None else config.hidden)]
        activation = config.activation or ("relu" if encoder.has_images else vector_activation)
        for inputs, outputs in itertools.pairwise(widths):
            layer = WideLinear if inputs * outputs >= _WIDE else nn.Linear
            self.extend([layer(inputs, outputs), nn.Tanh() if activation == "tanh" else nn.ReLU()])
        self.size = widths[-1]


class ActorCritic(nn.Module):
    """On images the actor and the critic share all hidden layers; on vectors, none."""

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize_observations: bool) -> None:
        super().__init__()
        self.encoder = Encoder(spec, normalize=normalize_observations)
        self.actor = Dense(self.encoder, config, "tanh")
        self.critic = None if self.encoder.has_images else Dense(self.encoder, config, "tanh")
        self.policy_head = nn.Linear(self.actor.size, spec.actions.size)
        self.value_head = nn.Linear(self.actor.size, 1)
        self.distribution = Categorical() if spec.actions.choices else Gaussian(spec.actions.size)
        self.returns = Normalizer(1)  # values are in its units
        gains: dict[nn.Module, float] = {self.policy_head: 0.01, self.value_head: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.bias)

    def policy(self, observation: Tensors) -> Tensor:
        return self.policy_head(self.actor(self.encoder(observation)))

    def forward(self, observation: Tensors) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, actions] and the values [N], in float32."""
        features = self.encoder(observation)
        hidden = self.actor(features)
        value = self.value_head(hidden if self.critic is None else self.critic(features))
        return self.policy_head(hidden).float(), value.squeeze(1).float()


class QNetwork(nn.Module):
    def __init__(self, spec: Spec, config: ModelConfig, *, dueling: bool) -> None:
        super().__init__()
        self.encoder = Encoder(spec)
        self.hidden = Dense(self.encoder, config, "relu")
        self.head = nn.Linear(self.hidden.size, spec.actions.choices + dueling)
        self._dueling = dueling

    def forward(self, observation: Tensors) -> Tensor:
        """Action values [N, actions], in float32."""
        outputs = self.head(self.hidden(self.encoder(observation))).float()
        if not self._dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)
