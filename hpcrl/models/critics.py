"""`Critics`, the ensemble of value functions for continuous actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import Spec
from hpcrl.models.encoder import Tensors, make_encoder
from hpcrl.models.layers import Linear, OutputLinear, Tanh, WideLinear, has_hooks
from hpcrl.models.memory import Memory
from hpcrl.models.trunk import Trunk
from hpcrl.spaces.last_step import LastStep

_DENSE = (nn.Linear, Linear, WideLinear, OutputLinear)


class Critics(nn.Module):
    """An ensemble of `count` Q-functions for continuous actions, with one shared encoder.

    `hidden` has the default widths of their dense layers. Without `takes_action`, they are value functions of
    the observation alone. With a `support`, each predicts the logits of those values. If they `remember`,
    they also share a memory of their own.
    """

    support: Tensor | None

    def __init__(
        self,
        spec: Spec,
        config: ModelConfig,
        count: int,
        hidden: list[int],
        *,
        normalize_observations: bool = False,
        takes_action: bool = True,
        support: Tensor | None = None,
        remember: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = make_encoder(spec, config, normalize=normalize_observations)
        self.history = self._history(spec, config, hidden) if remember else None
        inputs = self.encoder.size + (self.history.size if self.history else 0)
        inputs += spec.actions.numbers if takes_action else 0
        trunks = [Trunk(inputs, hidden, "relu", config, of_critic=True) for _ in range(count)]
        outputs = 1 if support is None else len(support)
        self.each = nn.ModuleList(
            nn.Sequential(*trunk.layers, *trunk.head(outputs, of_value=True)) for trunk in trunks
        )
        self.register_buffer("support", support, persistent=False)  # so that init_from cannot replace it

    def _history(self, spec: Spec, config: ModelConfig, hidden: list[int]) -> Trunk:
        """Returns one dense layer and a memory, of the actor's kind and width."""
        width = (config.hidden or hidden)[-1]
        plain = config.model_copy(update={"hidden": [width], "norm": None, "blocks": 0})
        return Trunk(self.encoder.size, [], "relu", plain, LastStep.of(spec, config.memory_inputs))

    def features(self, observation: Tensors, memory: Memory | None = None) -> Tensor:
        """Returns what all critics know before the action. Their memory starts each sequence empty."""
        features = self.encoder(observation)
        if not self.history:
            return features
        assert memory is not None and memory.starts is not None, "critics with a memory take sequences"
        empty = torch.zeros(len(memory.starts), self.history.state_size, device=features.device)
        return torch.cat([features, self.history(features, memory._replace(state=empty))[0]], 1)

    def outputs(self, features: Tensor, action: Tensor | None = None, count: int | None = None) -> Tensor:
        """Runs all critics, or the first `count`. With a support, it returns [count, N, atoms]."""
        critics: list[Any] = list(self.each)[:count]
        features = features if action is None else torch.cat([features, action], 1)
        if self.support is not None:
            return torch.stack([critic(features) for critic in critics])
        if _are_plain_and_alike(critics):
            return _run_together(critics, features)
        return torch.stack([critic(features)[:, 0] for critic in critics])

    def means(self, outputs: Tensor) -> Tensor:
        return outputs if self.support is None else (outputs.softmax(-1) * self.support).sum(-1)

    def forward(self, observation: Tensors, action: Tensor | None = None, count: int | None = None) -> Tensor:
        """Returns the values, `[count, N]`, of all critics or of the first `count`."""
        return self.means(self.outputs(self.features(observation), action, count))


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
