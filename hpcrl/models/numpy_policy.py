"""Runs a small policy in NumPy, whose calls cost a fraction of torch's at a collector's batch sizes."""

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.models.encoder import CLIP, FieldEncoder, Tensors
from hpcrl.models.layers import Memory, OutputLinear, Tanh, has_hooks
from hpcrl.models.networks import ActorCritic, masked

_MAX_WEIGHTS = 100_000  # above this, the products take most of the time


def with_numpy_policy(model: nn.Module) -> None:
    """Replaces the `policy` of a small, unchanged `ActorCritic` on vectors. Other models stay as they are."""
    if type(model) is not ActorCritic or model.state_size or type(model.encoder) is not FieldEncoder:
        return
    layers = [*model.actor.layers, *model.policy_head]
    is_plain = all(type(one) in (nn.Linear, OutputLinear, Tanh, nn.ReLU) for one in layers) and not any(
        map(has_hooks, model.modules())
    )
    size = sum(one.numel() for layer in layers for one in layer.parameters())
    if is_plain and size <= _MAX_WEIGHTS and model.encoder.has_only_vectors:
        model.policy = _NumpyPolicy(model.encoder, layers)  # type: ignore[method-assign]


class _NumpyPolicy:
    """Does what `ActorCritic.policy` does. Its arrays share the model's memory, and so its weights."""

    def __init__(self, encoder: FieldEncoder, layers: list[nn.Module]) -> None:
        self._names, normalizer = encoder.vectors, encoder.normalizer
        self._scale = normalizer and (normalizer.mean.numpy(), normalizer.std.numpy())
        self._layers = [
            (one.weight.detach().numpy().T, one.bias.detach().numpy())
            if isinstance(one, nn.Linear)
            else type(one)
            for one in layers
        ]

    def __call__(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        fields = [observation[name].numpy() for name in self._names]
        values = np.concatenate([one.reshape(len(one), -1) for one in fields], 1, dtype=np.float32)
        if self._scale:
            values = np.minimum(np.maximum((values - self._scale[0]) / self._scale[1], -CLIP), CLIP)
        for layer in self._layers:
            if isinstance(layer, tuple):
                values = values.dot(layer[0]) + layer[1]
            else:
                values = np.tanh(values) if layer is Tanh else np.maximum(values, 0)
        return masked(torch.from_numpy(values), observation), memory.state if memory else None
