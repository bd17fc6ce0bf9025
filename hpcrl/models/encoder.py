"""From observations, as the env gives them, to features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpcrl.envs import Field, Spec
from hpcrl.models.normalizer import Normalizer, SumOverRanks

Tensors = dict[str, Tensor]

_CLIP = 10.0  # deviations; bounds the effect of a feature that was constant so far


class NatureCNN(nn.Module):
    """The convolutions of Mnih et al. (2015), on uint8 images in either layout."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        shape = field.shape if len(field.shape) == 3 else (1, *field.shape)
        self._channels_first = shape[0] <= shape[2]
        channels, *sides = shape if self._channels_first else (shape[2], shape[0], shape[1])
        self.layers = nn.ModuleList()
        for width, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            self.layers.append(nn.Conv2d(channels, width, kernel, stride))
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def arrange(self, images: Tensor) -> Tensor:
        """The same images, with each pixel's channels side by side in memory: twice as fast to convolve."""
        if not self._channels_first or images.dim() < 4 or images.stride(1) == 1:
            return images
        return torch.stack(images.unbind(1), 3).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        images = self.arrange(images) if images.dim() == 4 else images[:, None]
        if not self._channels_first:
            images = images.permute(0, 3, 1, 2)
        device = images.device.type
        features = images.to(
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        )
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Conv2d)
            weight = layer.weight if depth else layer.weight / 255  # far fewer numbers than the pixels
            features = nn.functional.conv2d(features, weight, layer.bias, layer.stride).relu_()
        return features.permute(0, 2, 3, 1).flatten(1)  # in this order, nothing is copied


class Encoder(nn.Module):
    """Joins a CNN's features for each image with the other fields, flattened or one-hot."""

    def __init__(self, spec: Spec, *, normalize: bool = False) -> None:
        super().__init__()
        self._images = [name for name, field in spec.fields.items() if field.is_image]
        self._categories = {name: field for name, field in spec.fields.items() if field.categories}
        self._vectors = [name for name in spec.fields if name not in (*self._images, *self._categories)]
        cnns = [NatureCNN(spec.fields[name]) for name in self._images]
        self.cnns = nn.ModuleList(cnns)
        numbers = sum(math.prod(spec.fields[name].shape) for name in self._vectors)
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        self.has_images = bool(cnns)
        self.size = numbers + sum(c.size for c in cnns) + sum(f.categories for f in self._categories.values())

    def forward(self, observation: Tensors) -> Tensor:
        parts = []
        if self._vectors:
            numbers = self._numbers(observation)
            parts.append(self.normalizer(numbers).clamp_(-_CLIP, _CLIP) if self.normalizer else numbers)
        for name, field in self._categories.items():
            parts.append(nn.functional.one_hot(observation[name] - field.start, field.categories).float())
        if self.has_images:
            parts += [cnn(observation[name]) for name, cnn in zip(self._images, self.cnns, strict=True)]
        return _joined(parts)

    def arrange(self, observation: Tensors) -> Tensors:
        """Lays images out as `forward` would, for those that pass through it many times."""
        cnns = zip(self._images, self.cnns, strict=True)
        return observation | {
            name: cnn.arrange(observation[name]) for name, cnn in cnns if isinstance(cnn, NatureCNN)
        }

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds a batch to the normaliser's statistics."""
        if self.normalizer:
            self.normalizer.update(self._numbers(observation), sum_over_ranks)

    def _numbers(self, observation: Tensors) -> Tensor:
        return _joined([observation[name][:, None].flatten(1).float() for name in self._vectors])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
